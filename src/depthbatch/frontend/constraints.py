"""Reads what a request holds its reply to: a JSON schema, a regex, a choice or a grammar."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from depthbatch.core.errors import RequestError
from depthbatch.frontend.bounded_json import JsonReader

# The keys of vLLM's structured_outputs, with what each takes. The older guided_* are the same.
_KINDS = {
    "choice": "a list of one or more strings",
    "grammar": "a string",
    "json": "a JSON schema, as an object or as its text",
    "json_object": "true",
    "regex": "a string",
}
_OLDER = {f"guided_{key}": key for key in (*_KINDS, "whitespace_pattern")}
# Always so here: objects get only the keys that they list, and there is no second back end.
_ALREADY_TRUE = ("disable_additional_properties", "disable_fallback")
_ANY_OBJECT = {"type": "object"}

CONSTRAINT_FIELDS = ("response_format", "structured_outputs", "structural_tag", *_OLDER)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json", "regex", "choice", "grammar"]
    content: Any
    param: str  # the field that it came in, for errors
    strict: bool = True  # otherwise, what can't be enforced of a schema is passed over
    whitespace: str | None = None  # a regex for the gaps in JSON, in place of the usual one


def read_constraint(fields: Mapping[str, Any]) -> Constraint | None:
    """From the `CONSTRAINT_FIELDS` of a request. None if its reply is free."""
    found = [_response_format(fields.get("response_format"))]
    whitespace = None
    for param, key, value in _vllm_settings(fields):
        match key, value:
            case (_, None) | ("json_object" | "disable_any_whitespace", False):
                pass
            case "disable_any_whitespace", True:
                whitespace = whitespace or ""
            case "whitespace_pattern", str():
                whitespace = value
            case "whitespace_pattern" | "disable_any_whitespace", _:
                raise RequestError(f"{param} cannot be {reprlib.repr(value)}", param)
            case _ if key in _KINDS:
                found.append(_vllm_constraint(param, key, value))
            case _ if key not in _ALREADY_TRUE:
                raise RequestError(f"{param} is not implemented", param, "unsupported_parameter")
    match [constraint for constraint in found if constraint]:
        case [only]:
            return replace(only, whitespace=whitespace)
        case [first, second, *_]:
            message = f"{first.param} and {second.param} cannot be used together: give one"
            raise RequestError(message, second.param)
    return None


def _response_format(given: Any) -> Constraint | None:
    param = "response_format"
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            strict = rest.get("strict")
        case {"type": "json_schema", "json_schema": _}:
            raise RequestError(f"{param} needs json_schema.schema, which must be an object", param)
        case {"type": "json_object" | "json_schema", **rest}:  # llama.cpp takes a schema here
            beside, strict = rest.get("schema"), rest.get("strict")
            if beside is None and given["type"] == "json_object":
                if rest.get("json_schema") is not None:
                    return _response_format({**given, "type": "json_schema"})
                beside = _ANY_OBJECT
            if not isinstance(beside, dict):
                raise RequestError(f"{param} needs a schema, which must be an object", param)
            schema = beside
        case _:
            problem = f"must have the type text, json_object or json_schema: {reprlib.repr(given)}"
            raise RequestError(f"{param} {problem}", param)
    if not isinstance(strict, bool | None):
        raise RequestError(f"{param} has a strict that is not true or false", param)
    return Constraint("json", schema, param, bool(strict))


def _vllm_settings(fields: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each as its full name, its key in structured_outputs, and its value."""
    newer = fields.get("structured_outputs")
    if not isinstance(newer, Mapping | None):
        raise RequestError("structured_outputs must be an object", "structured_outputs")
    return [
        *((f"structured_outputs.{key!s:.80}", key, value) for key, value in (newer or {}).items()),
        *((name, key, fields.get(name)) for name, key in _OLDER.items()),
        ("structural_tag", "structural_tag", fields.get("structural_tag")),
    ]


def _vllm_constraint(param: str, key: str, value: Any) -> Constraint:
    if key == "json" and isinstance(value, str):
        value = JsonReader().read(value, param, param)
    match key, value:
        case "json", dict():
            return Constraint("json", value, param)
        case "json_object", True:
            return Constraint("json", _ANY_OBJECT, param)
        case "regex", str():
            return Constraint("regex", value, param)
        case "grammar", str():
            return Constraint("grammar", value, param)
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return Constraint("choice", value, param)
    raise RequestError(f"{param} must be {_KINDS[key]}, not {reprlib.repr(value)}", param)
