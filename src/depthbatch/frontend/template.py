"""Chat templates, run in Jinja's sandbox with the helpers that publishers expect."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.frontend.conversation import Call, Conversation, Message

_NAMES = "default", "tool_use"  # no request can choose another of a checkpoint's templates
_WITH_TOOLS = "You are a helpful assistant with some tools."


@dataclass(frozen=True)
class Style:
    """How a template wants its input."""

    parts: bool = False  # content is a list of text parts, not a string
    tools_list: bool = False  # no tools is an empty list, not None
    reasoning_key: str = "reasoning_content"
    arguments_as_text: bool = False  # a call's arguments are JSON text, not an object
    tools_key: str = "tools"  # the variable that holds them
    tools_in_system: bool = False  # they are JSON text in a field of the system message (Phi)

    def variables(self, chat: Conversation) -> dict[str, Any]:
        messages = [self.fields(message) for message in chat.messages]
        tools = chat.tools.definitions if chat.tools else [] if self.tools_list else None
        if self.tools_in_system:
            # Such a template makes a token of each role, and that of "tool" opens the definitions.
            messages = [
                m | {"role": "tool_response"} if m["role"] == "tool" else m for m in messages
            ]
        if self.tools_in_system and tools:
            if messages[0]["role"] != "system":
                messages.insert(0, self.fields(Message("system", _WITH_TOOLS)))
            messages[0]["tools"] = _to_json([tool["function"] for tool in tools])
        ours = {"messages": messages, "add_generation_prompt": chat.ending == "reply"}
        return ours | {"tools": tools} | ({self.tools_key: tools} if tools else {})

    def fields(self, message: Message) -> dict[str, Any]:
        content = [{"type": "text", "text": message.content}] if self.parts else message.content
        fields = {**message.sent, "role": message.role, "content": content}
        # Templates test `'tool_calls' in message`, so what is empty is left out.
        if message.reasoning:
            fields["reasoning_content"] = fields[self.reasoning_key] = message.reasoning
        if message.call_id is not None:
            fields["tool_call_id"] = message.call_id
        if message.calls:
            fields["tool_calls"] = [self._call_fields(call) for call in message.calls]
        return fields

    def _call_fields(self, call: Call) -> dict[str, Any]:
        arguments = call.arguments
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = _to_json(arguments)
        function = {**call.sent.get("function", {}), "name": call.name, "arguments": arguments}
        id = {} if call.id is None else {"id": call.id}
        return {**call.sent, **id, "type": "function", "function": function}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, override: Path | None = None) -> None:
        settings = checkpoint.tokenizer_settings()
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token")
        }
        self.special_tokens = {name: text for name, text in tokens.items() if isinstance(text, str)}
        self.response_template, self.is_overridden = (
            settings.get("response_template"),
            bool(override),
        )
        found = _sources(checkpoint, settings, override)
        sources = {name: found[name] for name in _NAMES if found.get(name)}
        self.source, self.all_sources = sources.get("default"), "\n".join(sources.values())

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._templates = {name: environment.from_string(s) for name, s in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            message = f"line {error.lineno} of the chat template is not valid: {error.message}"
            raise ConfigError(message) from None
        except (SyntaxError, RecursionError, ValueError) as error:  # Python's, of Jinja's output
            raise ConfigError(f"the chat template cannot be compiled: {error}") from None

    def render(self, chat: Conversation, style: Style) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if (template := self._templates.get(name)) is None:
            raise RequestError(
                "this model has no chat template: send a plain prompt, or set --chat-template",
                "messages",
            )
        ours = style.variables(chat)
        if taken := sorted(ours.keys() & chat.variables.keys()):
            message = f"chat_template_kwargs cannot set {taken[0]}"
            raise RequestError(message, "chat_template_kwargs")
        try:
            return template.render(
                {**self.special_tokens, "documents": None, **chat.variables, **ours}
            )
        except Exception as error:  # a template is a program, and fails in any way
            message = f"the model's chat template refused these messages: {error}"
            raise RequestError(message, "messages") from None


def _sources(
    checkpoint: Checkpoint, settings: dict[str, Any], override: Path | None
) -> dict[str, str]:
    def read(name: str) -> str | None:
        data = checkpoint.read(name)
        return None if data is None else _text(checkpoint.describe(name), lambda: data)

    if override:
        return {"default": _text(str(override), override.read_bytes)}
    if (source := read("chat_template.jinja")) is None:
        source = settings.get("chat_template") or ""
    named = source if isinstance(source, list) else [{"name": "default", "template": source}]
    found = {}
    for entry in named:
        match entry:
            case {"name": str(name), "template": str(template)}:
                found[name] = template
            case _:
                problem = "must be a string, or a list of objects with a name and a template"
                raise ConfigError(f"chat_template in tokenizer_config.json {problem}")
    others = {name: read(f"additional_chat_templates/{name}.jinja") for name in _NAMES}
    return found | {name: text for name, text in others.items() if text is not None}


def _text(path: str, read: Callable[[], bytes]) -> str:
    try:
        data = read()
        return data.decode(json.detect_encoding(data))  # as editors save it: BOM, UTF-16
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"the chat template {path} cannot be read: {error}") from None
