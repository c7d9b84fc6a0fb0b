"""Ways to say the same conversation to a chat template that cannot take it as it was sent.

None drops any text. Each leaves alone what lacks its problem, and reads no later turn, so a
conversation's prompt stays a prefix of its next turn's.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from depthbatch.frontend.conversation import Conversation, Message
from depthbatch.frontend.formats.description import CallFormat, to_json
from depthbatch.frontend.formats.known import HERMES

Rewrite = Callable[[Conversation], Conversation]
Messages = Sequence[Message]

_INSTRUCTIONS = "These functions are available to you:\n<tools>\n{}\n</tools>\n\n{}\n{}"
_HOW_IN_HERMES = (
    "To use one, write its name and arguments as JSON between tool_call tags:",
    '<tool_call>\n{"name": <function name>, "arguments": <JSON object>}\n</tool_call>',
)


def _of_messages(rewrite: Callable[[Messages], Iterable[Message]]) -> Rewrite:
    @functools.wraps(rewrite)
    def rewritten(chat: Conversation) -> Conversation:
        return replace(chat, messages=tuple(rewrite(chat.messages)))

    return rewritten


@_of_messages
def join_first_systems(messages: Messages) -> Iterator[Message]:
    count = _first_systems(messages)
    if count:
        yield _joined(messages[:count])
    yield from messages[count:]


@_of_messages
def late_systems_as_user(messages: Messages) -> Iterator[Message]:
    count = _first_systems(messages)
    yield from messages[:count]
    yield from (replace(m, role="user") if m.role == "system" else m for m in messages[count:])


@_of_messages
def first_systems_as_user(messages: Messages) -> Iterator[Message]:
    if count := _first_systems(messages):
        count += count < len(messages) and messages[count].role == "user"
        yield replace(_joined(messages[:count]), role="user")
    yield from messages[count:]


@_of_messages
def take_turns(messages: Messages) -> Iterator[Message]:
    for role, run in itertools.groupby(messages, lambda message: message.role):
        turns = [*run]
        yield from [_joined(turns)] if role in ("user", "assistant") else turns


@_of_messages
def user_first(messages: Messages) -> Iterator[Message]:
    count = _first_systems(messages)
    yield from messages[:count]
    if count == len(messages) or messages[count].role != "user":
        yield Message("user")
    yield from messages[count:]


@_of_messages
def fill_empty_messages(messages: Messages) -> Iterator[Message]:
    return (m if m.content.strip() or m.calls else replace(m, content="...") for m in messages)


@_of_messages
def fill_reasoning(messages: Messages) -> Iterator[Message]:
    for m in messages:
        yield replace(m, sent={"reasoning_content": "", **m.sent}) if m.role == "assistant" else m


@_of_messages
def link_results(messages: Messages) -> Iterator[Message]:
    """Gives each result its call's id and name. One that answers no call becomes a user's turn."""
    for number, (turn, results) in enumerate(_exchanges(messages)):
        calls = turn.calls if turn else ()
        has_ids = len({call.id for call in calls if call.id}) == len(calls)
        if not has_ids:
            calls = tuple(replace(call, id=f"call_{number}_{i}") for i, call in enumerate(calls))
        if turn:
            yield replace(turn, calls=calls)
        waiting, strays = {call.id: call for call in calls}, []
        for index, result in enumerate(results):
            by_order = not (has_ids and result.call_id) and index < len(calls)
            if call := waiting.pop(calls[index].id if by_order else result.call_id, None):
                yield replace(result, call_id=call.id, sent={"name": call.name, **result.sent})
            else:
                strays.append(result)
        if strays:
            yield _results_as_text(strays)


@_of_messages
def nine_character_ids(messages: Messages) -> Iterator[Message]:
    """Mistral's form."""

    def short(id: str | None) -> str | None:
        if id is None or re.fullmatch("[A-Za-z0-9]{9}", id):
            return id
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    for message in messages:
        calls = tuple(replace(call, id=short(call.id)) for call in message.calls)
        yield replace(message, calls=calls, call_id=short(message.call_id))


@_of_messages
def one_call_a_turn(messages: Messages) -> Iterator[Message]:
    for turn, results in _exchanges(messages):
        if turn and len(turn.calls) > 1:
            place = {result.call_id: index for index, result in enumerate(results)}
            left = dict(enumerate(results))
            for index, call in enumerate(turn.calls):
                yield replace(Message(turn.role) if index else turn, calls=(call,))
                if result := left.pop(place.get(call.id, -1), None):
                    yield result
            yield from left.values()
        else:
            yield from filter(None, [turn, *results])


@_of_messages
def content_before_calls(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.content and message.calls:
            yield Message(message.role, message.content)
        yield replace(message, content="") if message.calls else message


def fill_tool_definitions(chat: Conversation) -> Conversation:
    """Adds the optional keys that templates take for granted."""

    def filled(tool: Any) -> Any:
        function = _with_defaults(tool["function"], description="", parameters={})
        schema = _with_defaults(function["parameters"], type="object", properties={}, required=[])
        if isinstance(properties := schema["properties"], dict):
            schema["properties"] = {
                name: _with_defaults(value, description="") if isinstance(value, dict) else value
                for name, value in properties.items()
            }
        return {**tool, "function": function | {"parameters": schema}}

    if not chat.tools:
        return chat
    definitions = [filled(tool) for tool in chat.tools.definitions]
    return replace(chat, tools=replace(chat.tools, definitions=definitions))


def describe_tools(format: CallFormat, chat: Conversation) -> Conversation:
    """The tools, and how to call them, become part of the system message."""
    if not chat.tools:
        return chat
    example = format.write([("function_name", {"parameter_name": "value"})])
    how = _HOW_IN_HERMES if format is HERMES else ("To use one, reply in this form:", example)
    instructions = _INSTRUCTIONS.format("\n".join(map(to_json, chat.tools.definitions)), *how)
    first, *others = chat.messages
    if first.role == "system":
        messages = [replace(first, content=f"{first.content}\n\n{instructions}"), *others]
    else:
        messages = [Message("system", instructions), first, *others]
    return replace(chat, messages=messages, tools=None)


def calls_as_text(format: CallFormat, chat: Conversation) -> Conversation:
    def written(turn: Message) -> Message:
        calls = format.write([(call.name, call.arguments) for call in turn.calls])
        return replace(turn, content="\n".join(filter(None, [turn.content, calls])), calls=())

    return replace(chat, messages=[written(m) if m.calls else m for m in chat.messages])


def tools_as_text(format: CallFormat, chat: Conversation) -> Conversation:
    """Tools, calls and results become the text of ordinary messages."""
    messages: list[Message] = []
    for turn, results in _exchanges(calls_as_text(format, chat).messages):
        messages += filter(None, [turn, _results_as_text(results) if results else None])
    return describe_tools(format, replace(chat, messages=messages))


@_of_messages
def transcript(messages: Messages) -> Iterator[Message]:
    yield Message("user", "\n\n".join(f"{m.role}: {m.content}" for m in messages))


# In the order in which they are applied.
FOR_TURNS = (
    join_first_systems,
    late_systems_as_user,
    first_systems_as_user,
    take_turns,
    user_first,
    fill_empty_messages,
    fill_reasoning,
)
FOR_TURNS_AND_TOOLS = (
    fill_tool_definitions,
    link_results,
    nine_character_ids,
    *FOR_TURNS,
    one_call_a_turn,
    content_before_calls,
)


def _first_systems(messages: Messages) -> int:
    return next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))


def _joined(messages: Messages) -> Message:
    return replace(
        messages[0],
        content="\n\n".join(m.content for m in messages if m.content),
        reasoning="\n\n".join(m.reasoning for m in messages if m.reasoning),
        calls=tuple(call for m in messages for call in m.calls),
    )


def _exchanges(messages: Messages) -> list[tuple[Message | None, list[Message]]]:
    """Each message with the tool results that follow it. Results that open a chat follow None."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message.role == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _results_as_text(results: Messages) -> Message:
    texts = (f"<tool_response>\n{result.content}\n</tool_response>" for result in results)
    return Message("user", "\n".join(texts))


def _with_defaults(given: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}
