"""Random JSON that follows a type, such as the openai package's own, but for a share of slips."""

import collections.abc
import types
import typing

import typing_extensions

ODD = [None, True, -1, 2**31, 10**40, 1e-320, float("nan"), "", "\ud83d", "\0", [], [[]], [None]]
ODD += [{}, {"\ud83d": {}}, "a" * 5000, "../lock", {"type": "function"}, {"type": []}]
_WORDS = ["a", "5", "tiny", "background", "gate-cdf", "é😀", "<|im_end|>", "{{ 1 / 0 }}", "{}"]
_SCHEMAS = [{"type": "object"}, {"type": "integer"}, {"$ref": "#"}, {"enum": []}]
_PLAIN = {str: _WORDS, int: [0, 1, 1, 2, 3], float: [0, 0.5, 1], bool: [False, True]}
_WRAPPERS = typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired


def draw(kind, rng, slips):
    if rng.random() < slips:
        return rng.choice(ODD)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _WRAPPERS:
        return draw(arguments[0], rng, slips)
    if origin in (typing.Union, types.UnionType):
        return draw(rng.choice(arguments), rng, slips)
    if origin is typing.Literal:
        return rng.choice(arguments)
    if origin in (dict, collections.abc.Mapping):
        if arguments[1] is object:
            return rng.choice(_SCHEMAS)
        return {rng.choice(_WORDS[:2]): draw(arguments[1], rng, slips)}
    if origin:
        return [draw(arguments[0], rng, slips) for _ in range(rng.randint(1, 2))]
    if typing_extensions.is_typeddict(kind):
        return draw_fields(fields_of(kind), rng, slips)
    return None if kind is type(None) else rng.choice(_PLAIN.get(kind, ODD))


def fields_of(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def draw_fields(fields, rng, slips):
    """Those that are required, and about three more."""
    return {
        name: draw(kind, rng, slips)
        for name, kind in fields.items()
        if typing.get_origin(kind) is typing_extensions.Required or rng.random() < 3 / len(fields)
    }
