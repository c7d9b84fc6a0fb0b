"""The functions that a chat offers, and how the model may call them."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from depthbatch.core.errors import RequestError

MAX_TOOLS = 512
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NAMED = '{"type": "function", "function": {"name": ...}}'
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class Tools:
    definitions: list[Any]  # all of them, for the prompt
    functions: list[Function]  # those that may be called
    forced: bool
    parallel: bool

    @property
    def need_a_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions)
        some_are_barred = len(self.functions) < len(self.definitions)
        return self.forced or not self.parallel or strict or some_are_barred


def read_tools(tools: Any, choice: Any, parallel: bool | None) -> Tools | None:
    """From a request's `tools`, `tool_choice` and `parallel_tool_calls`."""
    tools = [] if tools is None else tools
    if not isinstance(tools, list):
        raise RequestError("tools must be a list", "tools")
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}", "tools")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, where := f"tools[{index}]")
        if functions.setdefault(function.name, function) is not function:
            raise RequestError(f"{where} repeats the name {function.name}", where)

    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    if not tools:
        raise RequestError('without tools, tool_choice must be "none" or "auto"', "tool_choice")
    match choice:
        case None | "auto" | "required":
            mode, allowed = choice, functions
        case {"type": "function"}:
            return Tools(tools, [_named(choice, functions)], forced=True, parallel=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as named},
        }:
            allowed = {f.name: f for f in (_named(entry, functions) for entry in named)}
        case {"type": "allowed_tools"}:
            problem = 'needs allowed_tools with a mode, "auto" or "required", and one or more tools'
            raise RequestError(f"tool_choice {problem}", "tool_choice")
        case _:
            problem = f'must be "none", "auto", "required", allowed_tools or {_NAMED}'
            raise RequestError(f"tool_choice {problem}, not {reprlib.repr(choice)}", "tool_choice")
    return Tools(tools, [*allowed.values()], mode == "required", parallel is not False)


def _named(entry: Any, functions: Mapping[str, Function]) -> Function:
    match entry:
        case {"type": "function", "function": {"name": str(name)}}:
            if name in functions:
                return functions[name]
            problem = f"names {reprlib.repr(name)}, which is not in tools"
        case _:
            problem = f"must name a function as {_NAMED}, not {reprlib.repr(entry)}"
    raise RequestError(f"tool_choice {problem}", "tool_choice")


def _function(tool: Any, where: str) -> Function:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            parameters, strict = rest.get("parameters"), rest.get("strict")
            parameters = _NO_ARGUMENTS if parameters is None else parameters
            if not _NAME.fullmatch(name):
                problem = "needs a name of 1 to 128 letters, digits and _.:/-"
            elif not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
                problem = "has parameters that are not the JSON schema of an object"
            elif not isinstance(strict, bool | None):
                problem = "has a strict that is not true or false"
            else:
                return Function(name, {**parameters, "type": "object"}, bool(strict))
        case _:
            problem = f"must be {_NAMED}"
    raise RequestError(f"{where} {problem}", where)
