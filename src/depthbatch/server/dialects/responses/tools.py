"""Responses' tools as functions, which are all that a model knows."""

import json
import re
from dataclasses import dataclass
from typing import Any

from depthbatch.server.dialects.fields import entry_error, function_tool, refuse
from depthbatch.server.unsupported import not_implemented
from depthbatch.server.wire import Json

_CALLABLE = {"function": "name, a string", "custom": "name, a string"}
_KINDS = _CALLABLE | {"namespace": "name, a string, and tools, a list"}
_INPUT_OPENS = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Of a JSON string: whole characters and escapes. Half a surrogate pair waits for what follows it.
_WHOLE = re.compile(
    r"""(?: [^"\\] | \\["\\/bfnrt] | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u[0-9a-fA-F]{4} (?: \\u[0-9a-fA-F]{4} | (?=[^\\]|\\[^u]) ) )*+""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Tool:
    """As the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    def __init__(self, tools: list[Any]) -> None:
        self.functions: list[Json] = []
        self.by_function: dict[str, Tool] = {}
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(), "tools": list(members)}:
                    for number, member in enumerate(members):
                        self._add(member, f"tools[{index}].tools[{number}]", tool)
                case _:
                    self._add(tool, f"tools[{index}]", {})

    def _add(self, tool: Any, where: str, group: Json) -> None:
        match tool:
            case {"type": "function", "name": str(name)}:
                schema, strict = tool.get("parameters"), tool.get("strict")
            case {"type": "custom", "name": str(name)}:
                schema, strict = _input_schema(tool.get("format"), f"{where}.format"), True
            case _:
                raise entry_error(where, tool, _CALLABLE if group else _KINDS)
        full_name, description = function_name(name, group.get("name")), tool.get("description")
        if about := group.get("description"):
            description = f"{about}\n{description or ''}".rstrip()
        self.functions.append(function_tool(full_name, description, schema, strict))
        self.by_function[full_name] = Tool(name, group.get("name"), tool["type"] == "custom")


def function_name(name: str, namespace: Any) -> str:
    return f"{namespace}.{name}" if namespace else name


def read_tool_choice(choice: Any) -> Any:
    match choice:
        case None | "none" | "auto" | "required":
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_named(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": "allowed_tools"}:
            refuse("tool_choice", "has the type allowed_tools, which needs mode and tools")
        case str():
            refuse("tool_choice", 'must be "none", "auto", "required" or an object')
    return _named(choice)


def _named(entry: Any) -> Json:
    match entry:
        case {"type": "function" | "custom", "name": str(name)}:
            name = function_name(name, entry.get("namespace"))
            return {"type": "function", "function": {"name": name}}
    raise entry_error("tool_choice", entry, _CALLABLE)


def _input_schema(format: Any, where: str) -> Json:
    """A custom tool takes free text, so it is a function of one string."""
    text = {"type": "string"}
    match format:
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"type": "grammar", "syntax": "lark"}:
            raise not_implemented(where, " with the syntax lark: use regex, or the type text")
        case _:
            raise entry_error(
                where, format, {"text": "nothing", "grammar": "syntax and definition"}
            )
    required = {"required": ["input"], "additionalProperties": False}
    return {"type": "object", "properties": {"input": text}, **required}


class InputReader:
    """Reads a custom tool's text out of its function's arguments, as they arrive."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._held, self._is_inside = "", False

    def feed(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_inside:
            if not (opening := _INPUT_OPENS.match(self._held)):
                return ""
            self._held, self._is_inside = self._held[opening.end() :], True
        whole = _WHOLE.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        self.pieces.append(text := json.loads(f'"{whole[0]}"', strict=False))
        return str(text)
