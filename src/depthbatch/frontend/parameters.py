"""What a function's schema says of one value, for formats that are not JSON.

The reader needs it to tell `42` from "42", and the grammar to know how the value is written.
"""

from typing import Any

from depthbatch.frontend.schemas import BOUNDS, Schema, follow

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
ANYTHING: Schema = {}
_TYPE_OF = dict(zip((str, float, int, bool, type(None), list, dict), TYPES, strict=True))
# Of the keywords that llguidance enforces, these are the ones that only it can.
_JSON_ONLY = {"$ref", "allOf", "anyOf", "oneOf", "prefixItems", "additionalItems"}
_JSON_ONLY |= {"patternProperties", "minProperties", "maxProperties"}
_KEYWORDS = {*_JSON_ONLY, *BOUNDS, "enum", "const", "pattern", "format", "minLength", "maxLength"}
_KEYWORDS |= {"items", "minItems", "maxItems", "properties", "required", "additionalProperties"}


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "array")


def choices(schema: Schema) -> list[Any] | None:
    """The values that it lists, if it does."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return None
    allowed = _declared(schema)
    return [value for value in listed if type_of(value) in allowed]


def types(schema: Schema) -> list[str]:
    if (listed := choices(schema)) is None:
        return _declared(schema)
    return [*dict.fromkeys(map(type_of, listed))]


def _declared(schema: Schema) -> list[str]:
    given = schema.get("type")
    names = given if isinstance(given, list) else [given]
    names = [*names, "integer"] if "number" in names else names
    return [name for name in TYPES if name in names] or [*TYPES]


class Parameters:
    def __init__(self, root: Schema, strict: bool) -> None:
        self.root, self.strict = root, strict

    def branches(self, schema: Any) -> list[Schema]:
        """The schemas of which a value must fit one, with references and unions followed."""
        found, seen, queue = [], set(), [(schema, ANYTHING)]
        for each, inherited in queue:
            if each is False or id(each) in seen:
                continue
            seen.add(id(each))
            each = each if isinstance(each, dict) else ANYTHING
            if (inner := self._inner(each)) is None:
                found += [inherited | each] if types(inherited | each) else []
            else:
                given = {"type": each["type"]} if "type" in each else inherited
                queue += [(branch, given) for branch in inner]
        return found

    def of_argument(self, key: str) -> list[Schema]:
        """The branches of one argument's schema."""
        found = []
        for branch in self.branches(self.root):
            listed = branch.get("properties")
            is_listed = isinstance(listed, dict) and key in listed
            schema = branch["properties"][key] if is_listed else branch.get("additionalProperties")
            found += self.branches(schema) if schema else []
        return found or [ANYTHING]

    def needs_json(self, branch: Schema) -> bool:
        """Whether a grammar can hold a value to this only if the value is written as JSON."""
        keywords = branch.keys() & _KEYWORDS
        if keywords & {"enum", "const"}:
            return self.strict and len(keywords) > 1
        return bool(keywords & _JSON_ONLY or (self.strict and keywords & {"pattern", "format"}))

    def quotes_strings(self, branches: list[Schema]) -> bool:
        return any(self.needs_json(branch) and "string" in types(branch) for branch in branches)

    def _inner(self, schema: Schema) -> list[Any] | None:
        """What it stands for, if it says nothing of its own."""
        match [(keyword, schema[keyword]) for keyword in schema.keys() & _KEYWORDS]:
            case [("$ref", str(reference))]:
                target = follow(reference, self.root)
                return None if target is None else [target]
            case [("anyOf", list(inner))] | [("allOf", [_] as inner)]:
                return [*inner]
            case [("oneOf", list(inner))] if not self.strict:
                return inner
        return None
