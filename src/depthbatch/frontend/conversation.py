"""A chat as the frontend holds it, and how it is read from OpenAI's messages."""

import contextlib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from depthbatch.core.errors import RequestError
from depthbatch.frontend.bounded_json import JsonReader, NotJson
from depthbatch.frontend.tools import Tools

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool")
THINKING_VARIABLES = "enable_thinking", "thinking"  # templates read one or the other

Role = Literal["system", "user", "assistant", "tool"]
# A new assistant turn follows; nothing follows; or the last message is left to be continued.
Ending = Literal["reply", "closed", "open"]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # parsed, or the text if that is not JSON
    id: str | None = None
    sent: Mapping[str, Any] = field(default_factory=dict)  # as in Message


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's result answers
    # The client's fields in its own order, since a template may read any, such as `name`.
    sent: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Tools | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    ending: Ending = "reply"


def with_effort(variables: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
    """An effort also turns thinking on or off, unless the variables do."""
    hints: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if effort and variables.keys().isdisjoint(THINKING_VARIABLES):
        hints |= dict.fromkeys(THINKING_VARIABLES, effort != "none")
    return {**hints, **variables}


def read_messages(raw: Any) -> tuple[Message, ...]:
    if not isinstance(raw, list | tuple) or not raw:
        _refuse("messages", "must be a list of at least one message")
    if len(raw) > MAX_MESSAGES:
        _refuse("messages", f"has {len(raw):,} entries, and the limit is {MAX_MESSAGES:,}")
    reader = JsonReader()
    return tuple(_message(message, f"messages[{i}]", reader) for i, message in enumerate(raw))


def _message(raw: Any, where: str, reader: JsonReader) -> Message:
    if not isinstance(raw, Mapping):
        _refuse(where, "must be an object with a role and content")
    # Clients send unused fields as null.
    fields = {key: value for key, value in raw.items() if value is not None}
    role = fields.get("role")
    if role not in _ROLES:
        _refuse(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}")
    for key in ("reasoning_content", "reasoning", "refusal"):
        if not isinstance(fields.get(key) or "", str):
            _refuse(f"{where}.{key}", "must be a string")
    content = fields.get("content", "" if role == "assistant" else None)
    texts, thoughts = _parts(content, role, f"{where}.content")
    if (refusal := fields.pop("refusal", "")) and refusal not in texts:
        texts.append(refusal)
    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or "\n".join(thoughts)
    if not isinstance(calls := fields.pop("tool_calls", None) or [], list):
        _refuse(f"{where}.tool_calls", "must be a list")
    return Message(
        "system" if role == "developer" else role,
        "\n".join(texts),
        reasoning,
        tuple(_call(call, f"{where}.tool_calls", reader) for call in calls),
        _id(fields.get("tool_call_id")),
        fields | {"content": ""},
    )


def _parts(content: Any, role: str, where: str) -> tuple[list[str], list[str]]:
    """What was said, and what was thought."""
    if isinstance(content, str):
        return [content] if content else [], []
    if not isinstance(content, list):
        _refuse(where, "must be a string or a list of text parts")
    kinds = ("text", "refusal", "thinking") if role == "assistant" else ("text",)
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in kinds:
            _refuse(where, f"has a part of type {reprlib.repr(kind)}; only text works")
        if not isinstance(part.get(kind), str):
            _refuse(where, f"has a {kind} part whose {kind} is not a string")
        (thoughts if kind == "thinking" else texts).append(part[kind])
    return texts, thoughts


def _call(raw: Any, where: str, reader: JsonReader) -> Call:
    if not isinstance(raw, Mapping) or not isinstance(function := raw.get("function"), Mapping):
        _refuse(where, "must hold objects with a function")
    if not isinstance(function.get("name"), str):
        _refuse(where, "has a function with no name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(NotJson):
            arguments = reader.read(arguments, f"the JSON in {where}", where)
    sent = {**raw, "function": {**function, "arguments": None}}
    return Call(function["name"], arguments, _id(raw.get("id")), sent)


def _id(value: Any) -> str | None:
    return None if value is None else str(value)


def _refuse(where: str, problem: str) -> NoReturn:
    raise RequestError(f"{where} {problem}", where)
