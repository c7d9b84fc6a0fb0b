"""Chat templates, run in Jinja's sandbox with the helpers that publishers expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from depthbatch.checkpoint import Checkpoint
from depthbatch.errors import ConfigError, RequestError

_SET_BY_US = ("messages", "add_generation_prompt", "tools")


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
        settings = checkpoint.read_json("special_tokens_map.json")
        settings |= checkpoint.read_json("tokenizer_config.json")
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token")
        }
        self.special_tokens = {name: text for name, text in tokens.items() if isinstance(text, str)}
        sources = _sources(checkpoint, settings, override)
        self.source = sources.get("default")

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

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Any] | None = None,
        reply: bool = True,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if (template := self._templates.get(name)) is None:
            raise RequestError(
                "this model has no chat template: send a plain prompt, or set --chat-template",
                "messages",
            )
        for name in _SET_BY_US:
            if name in variables:
                raise RequestError(
                    f"chat_template_kwargs cannot set {name}", "chat_template_kwargs"
                )
        given = {**self.special_tokens, "documents": None, **variables}
        try:
            return template.render(
                given | {"messages": messages, "add_generation_prompt": reply, "tools": tools}
            )
        except Exception as error:  # a template is a program, and fails in any way
            message = f"the model's chat template refused these messages: {error}"
            raise RequestError(message, "messages") from None


def _sources(
    checkpoint: Checkpoint, settings: dict[str, Any], override: Path | None
) -> dict[str, str]:
    path = override or checkpoint.folder / "chat_template.jinja"
    if override or path.is_file():
        try:
            data = path.read_bytes()
            source = data.decode(json.detect_encoding(data))  # as editors save it: BOM, UTF-16
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"the chat template {path} cannot be read: {error}") from None
    else:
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
    return {name: found[name] for name in ("default", "tool_use") if found.get(name)}
