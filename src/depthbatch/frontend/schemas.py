"""Rewrites a client's JSON schema into the one that its reply is held to.

By the standard, an object may have keys that its schema does not list, and a model then invents
keys until max_tokens. So such objects are closed. A schema that is not strict also loses the
keywords that llguidance fails on. Both can be slow, so `grammar_check` runs them.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

Schema = dict[str, Any]
_T = TypeVar("_T")

# Where a schema holds others: by name, or else alone or in a list.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ITEMS = ("items", "prefixItems", "additionalItems")
_BRANCHES = ("anyOf", "oneOf", "then", "else", "dependentSchemas")
_NESTED = (*_BY_NAME, *_ITEMS, *_BRANCHES, "allOf", "additionalProperties")
# Each allows keys beyond `properties` in so many words, unless it is false.
_OPENING = ("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames")
BOUNDS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# llguidance can enforce only some values of these, and fails on the others even when lenient.
_PARTLY_SUPPORTED: dict[str, Any] = {"pattern": str, "patternProperties": dict} | dict.fromkeys(
    BOUNDS, int | float
)
_NO_REGEX_AT_ALL = re.compile(r"error: un(closed|opened) group")


def drop_unsupported(root: Schema, problem_of: Callable[[Schema], str]) -> None:
    for schema in _Tree(root).schemas:
        for keyword, kind in _PARTLY_SUPPORTED.items():
            value = schema.get(keyword)
            if not isinstance(value, kind) or (keyword in BOUNDS and _is_small_whole(value)):
                continue
            alone = dict.fromkeys(value, True) if kind is dict else value
            problem = problem_of({keyword: alone})
            if problem and not _NO_REGEX_AT_ALL.search(problem):
                del schema[keyword]
                if kind is dict:  # or the keys that it allowed would be barred
                    schema["additionalProperties"] = True


def _is_small_whole(number: float) -> bool:
    """Such a bound always compiles, and a schema may have thousands."""
    return abs(number) < 1 << 31 and number % 1 == 0


def close_objects(root: Schema) -> None:
    """Give each object that lists properties, and says nothing of others, only those.

    Several schemas may describe one object, as with allOf. Each is given the others' keys first,
    or together they would allow none.
    """
    tree = _Tree(root)
    try:
        partners = tree.partners()
    except LookupError:  # a reference that we can't follow may list more keys
        return
    changes = []
    for schema in tree.schemas:
        if isinstance(schema.get("properties"), dict) and "additionalProperties" not in schema:
            together = [schema, *partners[id(schema)].values()]
            keys = {key: True for each in together for key in _keys(each)}
            if not any(_needs_more(each, len(keys)) for each in together):
                changes.append((schema, keys | schema["properties"]))
    for schema, properties in changes:
        schema.update(properties=properties, additionalProperties=False)


def _keys(schema: Schema) -> Iterator[str]:
    yield from _field(schema, "properties", dict)
    for keys in schema.get("required"), *_field(schema, "dependentRequired", dict).values():
        if isinstance(keys, list):
            yield from map(str, keys)


def _needs_more(schema: Schema, keys: int) -> bool:
    is_open = any(schema.get(keyword, False) is not False for keyword in _OPENING)
    is_spelled_out = "const" in schema or "enum" in schema
    return is_open or is_spelled_out or _field(schema, "minProperties", int) > keys


def _field(schema: Schema, keyword: str, kind: type[_T]) -> _T:
    """A value of the wrong type counts as empty here. llguidance names it later."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _under(schema: Schema, *keywords: str) -> list[Schema]:
    found: list[Any] = []
    for keyword in dict.fromkeys(keywords):
        if keyword in _BY_NAME:
            found += _field(schema, keyword, dict).values()
        else:
            found += _field(schema, keyword, list) or [schema.get(keyword)]
    return [each for each in found if isinstance(each, dict)]


class _Tree:
    """All the schemas in one. Dictionaries can't be hashed, so they are known by their `id`."""

    def __init__(self, root: Schema) -> None:
        self.schemas: list[Schema] = []
        self._targets: dict[int, Schema] = {}  # of references
        seen, stack = set(), [(root, root)]
        while stack:
            schema, base = stack.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            self.schemas.append(schema)
            base = schema if "$id" in schema else base
            stack += [(each, base) for each in _under(schema, *_NESTED)]
            if (target := follow(_field(schema, "$ref", str), base)) is not None:
                self._targets[id(schema)] = target
                stack.append((target, base))

    def partners(self) -> dict[int, dict[int, Schema]]:
        """For each schema, the others that may describe the same value at the same time."""
        found: dict[int, dict[int, Schema]] = {id(schema): {} for schema in self.schemas}
        pairs: list[tuple[Schema, Schema]] = []
        for schema in self.schemas:
            # All of these groups hold at once, but only one branch within a group need hold.
            groups = [[each] for each in _under(schema, "allOf")]
            groups += filter(None, (_under(schema, keyword) for keyword in _BRANCHES))
            own_keywords = "properties", "required", "minProperties", *_OPENING, *_ITEMS
            has_own = schema.keys() & own_keywords
            if len(groups) + bool(has_own) + ("$ref" in schema) > 1:
                groups += [[self._targets[id(schema)]]] if "$ref" in schema else []
                for two in itertools.combinations([[schema], *map(self._spread, groups)], 2):
                    pairs += itertools.product(*two)
        for one, other in pairs:  # it grows: two objects' values for one key are partners too
            if one is not other and id(other) not in found[id(one)]:
                found[id(one)][id(other)], found[id(other)][id(one)] = other, one
                for ours, theirs in _same_values(one, other):
                    pairs += itertools.product(self._spread(ours), self._spread(theirs))
        return found

    def _spread(self, schemas: list[Any]) -> list[Schema]:
        """With all that they refer to or branch into."""
        found, queue = {}, [*schemas]
        for schema in queue:
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                queue += _under(schema, "allOf", *_BRANCHES)
                queue += [self._targets[id(schema)]] if "$ref" in schema else []
        return [*found.values()]


def _same_values(one: Schema, other: Schema) -> Iterator[tuple[list[Any], list[Any]]]:
    """What each of two schemas says of the same part of a value."""
    ours, theirs = _field(one, "properties", dict), _field(other, "properties", dict)
    our_rest, their_rest = (
        _under(each, "additionalProperties", "patternProperties") for each in (one, other)
    )
    for key in ours | theirs:
        yield (
            [ours[key]] if key in ours else our_rest,
            [theirs[key]] if key in theirs else their_rest,
        )
    yield our_rest, their_rest
    yield _under(one, *_ITEMS), _under(other, *_ITEMS)


def follow(reference: str, base: Schema) -> Schema | None:
    """The target of a JSON pointer, such as `#/$defs/City`."""
    start, *steps = unquote(reference).split("/")
    target: Any = base if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
