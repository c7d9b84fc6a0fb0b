"""Responses' items as the messages of Chat Completions."""

from collections.abc import Iterable
from typing import Any

from depthbatch.server.dialects.fields import entry_error, function_call, refuse, text_part
from depthbatch.server.dialects.responses.tools import function_name
from depthbatch.server.wire import Json

_PARTS = {"input_text": "text, a string", "output_text": "text, a string", "refusal": "refusal"}
_ITEMS = {
    "message": "content, and the role user, assistant, system or developer",
    "reasoning": "content or summary, lists of text",
    "function_call": "call_id, name and arguments, all strings",
    "function_call_output": "call_id, a string, and output",
    "custom_tool_call": "call_id, name and input, all strings",
    "custom_tool_call_output": "call_id, a string, and output",
    "item_reference": "the id of an item in a stored response",
}


def input_items(given: Any) -> list[Any]:
    """`input` as a list, with the types that a client may leave out."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list | None):
        refuse("input", "must be a string or a list of items")
    return [_typed(item) for item in given or ()]


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    is_reference = item.keys() - {"type"} == {"id"}
    return item | {"type": "item_reference" if is_reference else "message"}


def as_messages(items: Iterable[tuple[Any, str]]) -> list[Json]:
    """From each item with its place. A turn's reasoning, text and calls make one message."""
    messages: list[Json] = []

    def turn(is_reasoning: bool = False) -> Json:
        last = messages[-1] if messages else {}
        has_spoken = last.get("content") or "tool_calls" in last
        if last.get("role") != "assistant" or (is_reasoning and has_spoken):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def call(item: Json, arguments: Any) -> None:
        name = function_name(item["name"], item.get("namespace"))
        turn().setdefault("tool_calls", []).append(function_call(item["call_id"], name, arguments))

    for item, where in items:
        match item:
            case {"type": "message", "role": "assistant", "content": content}:
                turn()["content"] += _texts(content, f"{where}.content")
            case {"type": "message", "role": "user" | "system" | "developer", "content": content}:
                texts = _texts(content, f"{where}.content")
                messages.append({"role": item["role"], "content": texts})
            case {"type": "reasoning"}:
                if thoughts := _thoughts(item, where):
                    turn(is_reasoning=True).setdefault("reasoning_content", []).extend(thoughts)
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str()}:
                call(item, item["arguments"])
            case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str()}:
                call(item, {"input": item["input"]})
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(id),
                "output": output,
            }:
                texts = _texts(output, f"{where}.output")
                messages.append({"role": "tool", "tool_call_id": id, "content": texts})
            case _:
                raise entry_error(where, item, _ITEMS)
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning_content"] = "\n".join(message["reasoning_content"])
    return messages


def _texts(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    if not isinstance(content, list):
        refuse(where, "must be a string or a list of parts")
    return [text_part(_text(part, f"{where}[{index}]")) for index, part in enumerate(content)]


def _text(part: Any, where: str) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise entry_error(where, part, _PARTS)


def _thoughts(item: Json, where: str) -> list[str]:
    """Only its maker can read `encrypted_content`."""
    parts = item.get("content") or item.get("summary") or []
    is_list = isinstance(parts, list) and all(isinstance(part, dict) for part in parts)
    if not is_list or not all(isinstance(part.get("text"), str) for part in parts):
        raise entry_error(where, item, _ITEMS)
    return [part["text"] for part in parts]
