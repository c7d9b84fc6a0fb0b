"""Shows a model its tools and past calls: through its template if that can, otherwise as text."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from depthbatch.errors import RequestError
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tools import HERMES, LLAMA, CallFormat, Tools

Message = dict[str, Any]

_ASK_FOR_JSON = {"tool_call_format": "json"}  # or Nanbeige's template asks for XML
_INSTRUCTIONS = """\
These functions are available to you:
<tools>
{tools}
</tools>

To use one, write its name and arguments as JSON between tool_call tags:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""

_USER = {"role": "user", "content": "?"}
_PROBE_FUNCTION = {
    "name": "probe_tool",
    "description": "?",
    "parameters": {"type": "object", "properties": {}, "required": []},
}
_PROBE_CALL = {"name": "probe_call", "arguments": {"probe_argument": 1}}
_PROBE_CHAT: list[Message] = [
    _USER,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "123456789", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "tool_call_id": "123456789", "content": "probe_result"},
]
_SIGNS = {
    HERMES: re.compile(r'<tool_call>\s*\{[^<]*"probe_argument"'),
    LLAMA: re.compile(r'\{"name": "probe_call", "parameters": \{'),
}


class ToolPrompt:
    """What a template does with tools is found by trying it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        text = self._try(_PROBE_CHAT, [{"type": "function", "function": _PROBE_FUNCTION}])
        shown = "probe_tool" in text and "probe_result" in text
        own = [format for format, sign in _SIGNS.items() if shown and sign.search(text)]
        self.format: CallFormat = own[0] if own else HERMES
        self._takes_tools = bool(own)
        self._takes_calls_alone = "probe_call" in self._try(_PROBE_CHAT)
        system = {"role": "system", "content": "probe_system"}
        self._takes_system = "probe_system" in self._try([system, _USER])

    def render(
        self,
        messages: list[Message],
        tools: Tools | None,
        variables: Mapping[str, Any],
        reply: bool = True,
    ) -> str:
        if tools and self._takes_tools:
            return self._template.render(
                messages, {**variables, **_ASK_FOR_JSON}, tools.definitions, reply
            )
        if tools or not self._takes_calls_alone:
            messages = _calls_as_text(messages)
        if tools:
            lines = "\n".join(map(_json, tools.definitions))
            messages = self._instructed(messages, _INSTRUCTIONS.format(tools=lines))
        return self._template.render(messages, variables, None, reply)

    def _instructed(self, messages: list[Message], instructions: str) -> list[Message]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._takes_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _try(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return self._template.render(messages, _ASK_FOR_JSON, tools)
        except RequestError:
            return ""


def _calls_as_text(messages: list[Message]) -> list[Message]:
    turns: list[tuple[Message, list[str]]] = []
    for before, message in itertools.pairwise([_USER, *messages]):
        if message["role"] == "tool":
            if before["role"] != "tool":  # results in a row share a turn
                turns.append(({"role": "user"}, []))
            turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        lines = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            written = _json({key: call["function"][key] for key in ("name", "arguments")})
            lines.append(f"{HERMES.opening}\n{written}\n{HERMES.closing}")
        turns.append(({k: v for k, v in message.items() if k != "tool_calls"}, lines))
    return [turn | {"content": "\n".join(lines)} for turn, lines in turns]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
