"""A conversation becomes a prompt that holds all of it, whatever the chat template.

Templates refuse some histories, and silently leave out parts of others. So a conversation is first
rendered with a numbered placeholder for each text. If one goes missing, plainer forms are tried.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from depthbatch.core.errors import RequestError
from depthbatch.frontend import rewrites
from depthbatch.frontend.control_tokens import ControlTokens, new_mark, unmarked
from depthbatch.frontend.conversation import Call, Conversation, Message
from depthbatch.frontend.formats.detection import PROBE_CALL, find_formats
from depthbatch.frontend.rewrites import Rewrite
from depthbatch.frontend.template import ChatTemplate, Style
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools

Form = Sequence[Rewrite]  # applied in order

_END = new_mark()  # of a message that is to be continued
_PLACEHOLDER = re.compile(r"text(\d+)here", re.IGNORECASE)
_ASK_FOR_JSON = {"tool_call_format": "json"}  # or Nanbeige's template asks for XML
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"


def _probe_tools(**function: Any) -> Any:
    return read_tools([{"type": "function", "function": function}], None, None)


_SCHEMA = {"type": "object", "properties": {}, "required": []}
_TOOLS = _probe_tools(name="probe_tool", description="?", parameters=_SCHEMA)
_SPARSE_TOOLS = (
    _probe_tools(name="probe_tool"),
    _probe_tools(name="probe_tool", parameters={"properties": {"x": {"type": "string"}}}),
)


def _exchange(*ids: str | None, content: str = "") -> tuple[Message, ...]:
    calls = tuple(Call(*PROBE_CALL, id) for id in ids)
    results = (Message("tool", "probe_result", call_id=id) for id in ids)
    return Message("assistant", content, calls=calls), *results


_SYSTEM, _USER, _REPLY = Message("system", "?"), Message("user", "?"), Message("assistant", "?")
_WITH_A_CALL = rewrites.link_results(Conversation((_USER, *_exchange("123456789")))).messages
# Each history shows whether a template needs one of the rewrites.
_PROBES = (
    (_SYSTEM, _USER),
    (_SYSTEM, _USER, _REPLY),
    (_SYSTEM, _SYSTEM, _USER),
    (_SYSTEM, _USER, _REPLY, _SYSTEM, _USER),
    (_USER, _USER, _REPLY, _REPLY, _USER),
    (_REPLY, _USER),
    (_SYSTEM,),
    (_USER, Message("assistant"), Message("user")),
    (_USER, *_exchange("call_1")),
    (_USER, *_exchange(None)),
    (_USER, _REPLY, _WITH_A_CALL[-1]),
    (_USER, *_exchange("123456789", "987654321")),
    (_USER, *_exchange("123456789", content="?"), _REPLY, _USER),
)


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    # A step of its own, so that a text that is too long is refused first.
    _encode: Callable[[bool], list[int]]

    def tokens(self, add_special_tokens: bool = False) -> list[int]:
        """A template writes its own opening token, so none is added unless asked for."""
        return self._encode(add_special_tokens)


class PromptWriter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._control = ControlTokens(tokenizer, template)
        self._style = _find_style(template)
        sample = _try(template, self._style, _WITH_A_CALL, _TOOLS)
        self._shows_tools = "probe_tool" in sample
        self.formats = find_formats(template, tokenizer, sample, self._shows_tools)
        self._takes_results = "probe_result" in sample and not self.formats.is_fallback
        self._takes_calls_alone = "probe_call" in _try(template, self._style, _WITH_A_CALL)
        self._stand_ins = self._find_stand_ins()
        self._needed = functools.cache(self._find_needed)

    def write(self, conversation: Conversation) -> ChatPrompt:
        last = conversation.messages[-1]
        if conversation.ending == "open" and (last.calls or last.role == "tool"):
            raise RequestError("a tool call or its result cannot be continued", "messages")
        marked, refusal = self._control.mark_tokens(conversation), None
        outline = _Outline(marked)
        for form in self._forms(has_tools=conversation.tools is not None):
            try:
                if outline.is_whole_in(self._render(outline.chat, form)):
                    text = self._render(marked, form)
                    encode = functools.partial(self._encode, conversation, marked, form, text)
                    return ChatPrompt(unmarked(text), encode)
            except RequestError as error:
                refusal = refusal or RequestError(unmarked(str(error)), error.param)
        problem = "the model's chat template leaves out the text of these messages"
        raise refusal or RequestError(problem, "messages")

    def _forms(self, has_tools: bool) -> Iterator[Form]:
        """From the conversation as it is, to a single message."""
        as_text = functools.partial(rewrites.tools_as_text, self.formats.calls)
        if self._takes_results:
            yield self._stand_ins
            yield (*self._stand_ins, *self._needed(rewrites.FOR_TURNS_AND_TOOLS, has_tools, True))
        elif self._takes_calls_alone and not has_tools:
            yield ()
            yield self._needed(rewrites.FOR_TURNS_AND_TOOLS, has_tools)
        yield (as_text,)
        yield (as_text, *self._needed(rewrites.FOR_TURNS, False))
        yield (as_text, *rewrites.FOR_TURNS)
        yield (as_text, rewrites.transcript)

    def _find_stand_ins(self) -> Form:
        """For a model that has a format, what its template leaves to its caller."""
        lacking = {
            rewrites.describe_tools: not self._shows_tools,
            rewrites.calls_as_text: not self.formats.writes_calls,
        }
        return [functools.partial(f, self.formats.calls) for f, lacks in lacking.items() if lacks]

    def _find_needed(self, form: Form, has_tools: bool, with_stand_ins: bool = False) -> Form:
        """The rewrites without which the template would pass fewer of the probes."""
        chats = [Conversation(messages, _TOOLS if has_tools else None) for messages in _PROBES]
        chats += [Conversation([_USER], tools) for tools in _SPARSE_TOOLS if has_tools]
        outlines = [_Outline(chat) for chat in chats]
        first = self._stand_ins if with_stand_ins else ()

        def passes(outline: _Outline, form: Form) -> bool:
            try:
                return outline.is_whole_in(self._render(outline.chat, (*first, *form)))
            except RequestError:
                return False

        best = sum(passes(outline, form) for outline in outlines)
        for rewrite in reversed(form):
            shorter = tuple(other for other in form if other is not rewrite)
            if (passed := sum(passes(outline, shorter) for outline in outlines)) >= best:
                form, best = shorter, passed
        return form

    def _render(self, chat: Conversation, form: Form) -> str:
        return (self._render_open if chat.ending == "open" else self._render_whole)(chat, form)

    def _render_whole(self, chat: Conversation, form: Form) -> str:
        for rewrite in form:
            chat = rewrite(chat)
        if chat.tools:
            chat = replace(chat, variables={**chat.variables, **_ASK_FOR_JSON})
        return self._template.render(chat, self._style)

    def _render_open(self, chat: Conversation, form: Form) -> str:
        """Up to the end of the last message's text."""
        *earlier, last = chat.messages
        # The space after the mark shows whether the template trims its messages.
        messages = [*earlier, replace(last, content=f"{last.content}{_END} ")]
        text = self._render_whole(replace(chat, messages=messages), form)
        text, found, rest = text.rpartition(_END)
        if not found:
            raise RequestError("the model's chat template leaves out the last message", "messages")
        text = text.replace(_END, "")
        return text.rstrip() if last.content.strip() and not rest.startswith(" ") else text

    def _encode(
        self, chat: Conversation, marked: Conversation, form: Form, text: str, add_special: bool
    ) -> list[int]:
        """With the most cautious marks that leave the text as it is."""
        for cautious in self._control.mark_parts_of_tokens(chat):
            if cautious == marked:
                break
            try:
                cautious_text = self._render(cautious, form)
            except RequestError:
                continue
            if unmarked(cautious_text) == unmarked(text):
                return self._control.encode(cautious_text, add_special)
        return self._control.encode(text, add_special)


class _Outline:
    """A conversation with a placeholder for each text that its prompt must hold.

    Reasoning has none, since templates leave out that of past turns on purpose.
    """

    def __init__(self, chat: Conversation) -> None:
        self._numbers: list[str] = []
        tools = chat.tools
        if tools:
            tools = replace(tools, definitions=[self._tool(tool) for tool in tools.definitions])
        messages = [
            replace(m, content=m.content and self._new(), calls=tuple(map(self._call, m.calls)))
            for m in chat.messages
        ]
        self.chat = replace(chat, messages=messages, tools=tools)

    def is_whole_in(self, text: str) -> bool:
        return set(_PLACEHOLDER.findall(text)).issuperset(self._numbers)

    def _new(self) -> str:
        self._numbers.append(number := str(len(self._numbers)))
        return f"text{number}here"

    def _call(self, call: Call) -> Call:
        arguments = call.arguments
        if isinstance(arguments, dict):
            arguments = arguments and {"argument": self._new()}
        else:
            arguments = self._new() if isinstance(arguments, str) else [self._new()]
        return replace(call, name=self._new(), arguments=arguments)

    def _tool(self, tool: Any) -> Any:
        function = tool["function"]
        texts = {key: self._new() for key in ("name", "description") if function.get(key)}
        match function:
            case {"parameters": {"properties": dict(properties)} as schema} if properties:
                extra = {self._new(): {"type": "string", "description": "?"}}
                function = function | {"parameters": schema | {"properties": properties | extra}}
        return tool | {"function": function | texts}


def _find_style(template: ChatTemplate) -> Style:
    """The first that shows a user's text, then also tools, arguments and reasoning."""

    def showing(text: str, messages: Sequence[Message], tools: Any, *styles: Style) -> Style:
        return next((s for s in styles if text in _try(template, s, messages, tools)), styles[0])

    styles = [Style(), Style(parts=True), Style(tools_list=True)]
    style = showing("probe_content", [Message("user", "probe_content")], None, *styles)
    in_system = replace(style, tools_in_system="<|tool|>" in template.all_sources)
    styles = [style, replace(style, tools_key="xml_tools"), in_system]
    style = showing("probe_tool", [_USER], _TOOLS, *styles)
    styles = [style, replace(style, arguments_as_text=True)]
    style = showing("probe_argument", _WITH_A_CALL, _TOOLS, *styles)
    chat = [_USER, replace(_WITH_A_CALL[1], reasoning="probe_reasoning"), _WITH_A_CALL[2]]
    styles = [replace(style, reasoning_key=key) for key in _REASONING_KEYS]
    return showing("probe_reasoning", chat, _TOOLS, *styles)


def _try(
    template: ChatTemplate, style: Style, messages: Sequence[Message], tools: Any = None
) -> str:
    try:
        return template.render(Conversation(messages, tools, _ASK_FOR_JSON), style)
    except RequestError:
        return ""
