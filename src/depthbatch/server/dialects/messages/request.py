"""Puts a Messages request in the terms of Chat Completions."""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from depthbatch.frontend.conversation import MAX_MESSAGES, THINKING_VARIABLES
from depthbatch.server.bodies import Strict, checked
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.chat import read_chat
from depthbatch.server.dialects.fields import (
    ONLY_WITH_CHOICES,
    entry_error,
    function_call,
    function_tool,
    refuse,
    text_part,
    with_format_named,
    without_nulls,
)
from depthbatch.server.unsupported import not_implemented, refuse_fields
from depthbatch.server.wire import Json

_SIGNATURE = "depthbatch."
# Claude Code opens its system prompt with this line, which changes and says nothing to a model.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*", re.IGNORECASE)
_REFUSED = ONLY_WITH_CHOICES | {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": (),
    "thread": (),
    "top_logprobs": (0,),
}
_OTHER_SWITCHES = "enable_thinking", "think", "reasoning", "reasoning_effort"
_TEXTS = {"text": "text, a string", "document": "a source of the type text, and no citations"}
_BLOCKS = {
    "user": _TEXTS | {"tool_result": "tool_use_id, a string"},
    "assistant": {
        "text": _TEXTS["text"],
        "thinking": "thinking, a string",
        "redacted_thinking": "data",
        "tool_use": "id and name, strings, and input, an object",
    },
}


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class Format(Strict):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Strict):
    model_config = ConfigDict(extra="forbid")  # such as a budget for the whole task

    effort: str | None = None
    format: Format | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesBody(Strict):
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Any = None
    stop_sequences: list[str] | None = None
    tools: list[Any] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # its older name
    context_management: Json | None = None
    chat_template_kwargs: Json | None = None


def read_messages_request(fields: Json) -> Query:
    refuse_fields(fields, _REFUSED)
    body = checked(MessagesBody, fields)
    _check_context_edits(body.context_management)
    chat = {name: value for name, value in fields.items() if name not in MessagesBody.model_fields}
    config = body.output_config or OutputConfig()
    chat |= without_nulls(stop=body.stop_sequences, reasoning_effort=config.effort)
    if format := config.format or body.output_format:
        chat["response_format"] = {"type": "json_schema", "schema": format.schema_, "strict": True}
    chat |= _thinking(body, chat) | _tools(body)
    messages = [m for i, raw in enumerate(body.messages) for m in _turn(raw, f"messages[{i}]")]
    if messages[-1] == {"role": "assistant", "content": []} and len(messages) > 1:
        messages.pop()
    elif messages[-1]["role"] == "assistant":
        chat.setdefault("continue_final_message", True)
    if chat.get("prompt_cache_key") is None and _has_cache_control(fields):
        chat["prompt_cache_key"] = "cache_control"  # the engine asks only whether there is one
    chat["messages"] = [*_system(body.system), *messages]
    return with_format_named(read_chat(chat)[1], "output_config.format")


def without_billing_line(system: str) -> str:
    return _BILLING_LINE.sub("", system)


def signature(hidden_thinking: str = "") -> str:
    """It proves nothing. Clients send it back, so it carries any thinking that was omitted."""
    return _SIGNATURE + base64.b64encode(hidden_thinking.encode()).decode()


def _hidden_thinking(given: Any, where: str) -> str:
    if not (isinstance(given, str) and given.startswith(_SIGNATURE)):
        return ""
    try:
        return base64.b64decode(given.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        refuse(where, "has a signature that was changed")


def _has_cache_control(value: Any) -> bool:
    if isinstance(value, dict):
        inner = [value.get(name) for name in ("system", "tools", "messages", "content")]
        return bool(value.get("cache_control")) or _has_cache_control(inner)
    return isinstance(value, list) and any(map(_has_cache_control, value))


def _check_context_edits(management: Json | None) -> None:
    edits = (management or {}).get("edits") or []
    for edit in edits if isinstance(edits, list) else [edits]:
        match edit:
            case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                pass
            case _:
                raise not_implemented("context_management", ": shorten the history in the client")


def _thinking(body: MessagesBody, chat: Json) -> Json:
    variables = body.chat_template_kwargs or {}
    if body.thinking:
        variables = without_nulls(thinking_budget=body.thinking.budget_tokens) | variables
        return {"thinking": {"type": body.thinking.type}, "chat_template_kwargs": variables}
    is_chosen = any(chat.get(name) is not None for name in _OTHER_SWITCHES)
    if is_chosen or not variables.keys().isdisjoint(THINKING_VARIABLES):
        return {"chat_template_kwargs": variables}
    # As at Anthropic, whose clients take a reply's first block for its text.
    return {"thinking": {"type": "disabled"}, "chat_template_kwargs": variables}


def _tools(body: MessagesBody) -> Json:
    fields: Json = {"tools": [_tool(t, f"tools[{i}]") for i, t in enumerate(body.tools or ())]}
    if choice := body.tool_choice:
        if choice.type == "tool" and not choice.name:
            refuse("tool_choice", "has the type tool, which needs a name")
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return fields


def _tool(tool: Any, where: str) -> Json:
    if isinstance(tool, dict) and tool.get("type") is None:
        tool = tool | {"type": "custom"}
    match tool:
        case {"type": "custom", "name": str(name), "input_schema": dict(schema)}:
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
                description = f"{description}\n\n{shown}" if description else shown
            return function_tool(name, description, schema, tool.get("strict"))
    raise entry_error(where, tool, {"custom": "name, a string, and input_schema, an object"})


def _system(system: Any) -> Iterator[Json]:
    texts = [without_billing_line(part["text"]) for part in _texts(system or [], "system")]
    if any(texts):
        yield {"role": "system", "content": [text_part(text) for text in texts if text]}


def _turn(raw: Any, where: str) -> Iterator[Json]:
    match raw:
        case {"role": "assistant", "content": content}:
            yield _assistant(content, f"{where}.content")
        case {"role": "user", "content": content}:
            blocks = [_user_block(*each) for each in _blocks(content, f"{where}.content")]
            for is_result, run in itertools.groupby(blocks, lambda block: "role" in block):
                parts = list(run)
                yield from parts if is_result else [{"role": "user", "content": parts}]
            if not blocks:
                yield {"role": "user", "content": []}
        case {"role": "system", "content": content}:
            for name in ("clear_at", "output_config"):
                if raw.get(name) not in (None, "never"):
                    raise not_implemented(f"{where}.{name}")
            yield {"role": "system", "content": _texts(content, f"{where}.content")}
        case _:
            refuse(where, "must have content, and the role user, assistant or system")


def _blocks(content: Any, where: str) -> Iterator[tuple[Any, str]]:
    if isinstance(content, str):
        content = [text_part(content)] if content else []
    if not isinstance(content, list):
        refuse(where, "must be a string or a list of blocks")
    return ((block, f"{where}[{index}]") for index, block in enumerate(content))


def _texts(content: Any, where: str) -> list[Json]:
    return [_text(block, place, _TEXTS) for block, place in _blocks(content, where)]


def _text(block: Any, where: str, needs: dict[str, str]) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "document", "citations": {"enabled": True}}:
            pass
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            heads = (str(block[key]) for key in ("title", "context") if block.get(key))
            return text_part("\n".join([*heads, text]))
    raise entry_error(where, block, needs)


def _user_block(block: Any, where: str) -> Json:
    """A part of the user's message, or a tool's whole message."""
    match block:
        case {"type": "tool_result", "tool_use_id": str(id)}:
            content = _texts(block.get("content") or [], f"{where}.content")
            failure = [text_part("Error:")] if block.get("is_error") else []
            return {"role": "tool", "tool_call_id": id, "content": failure + content}
    return _text(block, where, _BLOCKS["user"])


def _assistant(content: Any, where: str) -> Json:
    texts, thoughts, calls = [], [], []
    for block, place in _blocks(content, where):
        match block:
            case {"type": "text", "text": str(text)}:
                texts += [text_part(text)] if text else []
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text or _hidden_thinking(block.get("signature"), place))
            case {"type": "redacted_thinking"}:
                pass  # only its maker can read it
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append(function_call(id, name, arguments))
            case _:
                raise entry_error(place, block, _BLOCKS["assistant"])
    others = without_nulls(reasoning_content="\n".join(thoughts) or None, tool_calls=calls or None)
    return {"role": "assistant", "content": texts} | others
