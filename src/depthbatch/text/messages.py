"""OpenAI's message shapes, reduced to the one that chat templates are written for."""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from depthbatch.errors import RequestError
from depthbatch.text.bounded_json import JsonReader, NotJson

MAX_MESSAGES = 10_000
_ROLES = ("system", "developer", "user", "assistant", "tool")


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        _refuse("messages", "must be a list of at least one message")
    if len(messages) > MAX_MESSAGES:
        _refuse("messages", f"has {len(messages):,} entries, and the limit is {MAX_MESSAGES:,}")
    reader = JsonReader()
    return [_plain(message, f"messages[{i}]", reader) for i, message in enumerate(messages)]


def _plain(message: Any, where: str, reader: JsonReader) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        _refuse(where, "must be an object with a role and content")
    # Templates test `'tool_calls' in message`, and clients send unused fields as null.
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if role not in _ROLES:
        _refuse(f"{where}.role", f"must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}")
    plain["role"] = "system" if role == "developer" else role
    plain["content"] = _text(plain.get("content", "" if role == "assistant" else None), where)
    if reasoning := plain.get("reasoning_content") or plain.get("reasoning"):
        plain["reasoning_content"] = reasoning  # the name that templates know
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list):
            _refuse(f"{where}.tool_calls", "must be a list")
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls", reader) for call in calls]
    return plain


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        _refuse(f"{where}.content", "must be a string or a list of text parts")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text":
            _refuse(f"{where}.content", f"has a part of type {reprlib.repr(kind)}; only text works")
        if not isinstance(part.get("text"), str):
            _refuse(f"{where}.content", "has a text part whose text is not a string")
    return "\n".join(part["text"] for part in content)


def _plain_call(call: Any, where: str, reader: JsonReader) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        _refuse(where, "must hold objects with a function")
    function = dict(call["function"])
    if not isinstance(function.get("name"), str):
        _refuse(where, "has a function with no name")
    arguments = function["arguments"] = function.get("arguments") or {}
    # On the wire arguments are a JSON string, and templates expect the object.
    if isinstance(arguments, str):
        with contextlib.suppress(NotJson):
            function["arguments"] = reader.read(arguments, f"the JSON in {where}", where)
    return {**call, "function": function}


def _refuse(where: str, problem: str) -> NoReturn:
    raise RequestError(f"{where} {problem}", where)
