"""The terms in which a format is described, and how a call is written by them.

A pattern is text with placeholders. A grammar demands its whitespace exactly, and a reader takes
any or none.

    $name       the function's name        $id    a call's id, which is not kept
    $arguments  as its `Syntax` has them   $any   a few words, which a grammar leaves out
    $key        one argument's name        $gap   whitespace that a grammar leaves to the model
    $value      one argument's value
"""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

PLACEHOLDER = re.compile(r"(\$(?:name|arguments|key|value|id|any|gap))")
BARE_KEY = re.compile(r"[A-Za-z_][\w-]*")
_BORDER = re.compile(rf"{PLACEHOLDER.pattern}|\s+|(?<=[>\]])|(?=<)")
_TAGS = [re.compile(p) for p in (r"<[^<>\s]+>", r"\[/?\w+\]", r"｜\w+｜", r"^[^\w\s]\S+[^\w\s]$")]
_ID = "123456789"


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@functools.cache
def pieces(pattern: str) -> tuple[str, ...]:
    """Its placeholders, and the runs of text between which whitespace may stand."""
    return tuple(piece for piece in _BORDER.split(pattern) if piece and piece != "$gap")


@functools.cache
def tags_in(*patterns: str) -> tuple[str, ...]:
    """The parts that a tokenizer may have as tokens of their own, longest first."""
    runs = [piece for pattern in patterns for piece in pieces(pattern)]
    found = {tag for run in runs for shape in _TAGS for tag in shape.findall(run)}
    return tuple(sorted(found, key=lambda tag: (-len(tag), tag)))


def _filled(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[0][1:], ""), pattern)


@dataclass(frozen=True)
class Json:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class JsonCall:
    """One JSON object holds the name and the arguments, so the pattern has no `$name`."""

    arguments_key: str = "arguments"
    name_key: str = "name"
    id_key: str = ""


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags. A string has no quotes, and other values are JSON."""

    argument: str
    not_a_string: str = ""  # the pattern for other values, if the tags tell them apart

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            _filled(self.argument, key=key, value=value)
            if isinstance(value, str)
            else _filled(self.not_a_string or self.argument, key=key, value=to_json(value))
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class Literals:
    """The arguments are in a notation like JSON. JSON itself may stand for any value in it."""

    brackets: tuple[str, str] = ("{", "}")
    equals: str = ":"
    comma: str = ","
    quote: str = ""  # around a string that has no escapes. Without it, strings are Python's
    constants: tuple[str, str, str] = ("true", "false", "null")
    bare_keys: bool = True  # in the values too
    sorts_keys: bool = False

    def write(self, arguments: dict[str, Any]) -> str:
        return self._pairs(arguments, is_top=True).join(self.brackets)

    def key(self, key: str, is_top: bool) -> str:
        is_bare = (is_top or self.bare_keys) and BARE_KEY.fullmatch(key)
        return (key if is_bare else to_json(key)) + self.after_key(is_top)

    def after_key(self, is_top: bool) -> str:
        return self.equals if is_top else ":" if self.bare_keys else ": "

    def in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else [*keys]

    def value(self, value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{self._pairs(value, is_top=False)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        if isinstance(value, bool) or value is None:
            return self.constants[(True, False, None).index(value)]
        if isinstance(value, str) and self.quote and self.quote not in value:
            return self.quote + value + self.quote
        return to_json(value)

    def _pairs(self, pairs: dict[str, Any], is_top: bool) -> str:
        keys = self.in_order(pairs)
        return self.comma.join(self.key(key, is_top) + self.value(pairs[key]) for key in keys)


Syntax = Json | JsonCall | Tagged | Literals


@dataclass(frozen=True)
class Spelling:
    """The patterns of one call, and of what stands before, between and after a turn's calls."""

    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""

    @property
    def trigger(self) -> str:
        """What announces a call in the midst of text. Without one, calls must open the answer."""
        first = pieces(self.opening + self.call)[0]
        return "" if first in ("[", "$name", "$arguments") else first


@dataclass(frozen=True)
class CallFormat:
    name: str
    syntax: Syntax
    spelling: Spelling
    variants: tuple[Spelling, ...] = ()  # that models write too
    parallel: bool = True  # the model is trained to make several calls in a turn
    lead: str = ""  # a special token that may come first
    turn_ends: tuple[str, ...] = ()  # tokens after which the model waits for a result
    signs: tuple[str, ...] = ()  # in a template or tokenizer, where the template writes no calls

    @property
    def spellings(self) -> tuple[Spelling, ...]:
        return self.spelling, *self.variants

    @property
    def tags(self) -> tuple[str, ...]:
        patterns = [pattern for each in self.spellings for pattern in vars(each).values()]
        if isinstance(self.syntax, Tagged):
            patterns += vars(self.syntax).values()
        elif isinstance(self.syntax, Literals):
            patterns.append(self.syntax.quote)
        return tags_in(*patterns)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """From the name and the arguments of each call of a turn."""
        call, opening, separator, closing = vars(self.spelling).values()
        written = (
            _filled(call, name=name, id=_ID, arguments=self._arguments(name, arguments))
            for name, arguments in calls
        )
        return _filled(opening) + _filled(separator).join(written) + _filled(closing)

    def _arguments(self, name: str, arguments: Any) -> str:
        match self.syntax:
            case Json():
                return to_json(arguments)
            case JsonCall(arguments_key, name_key):
                return to_json({name_key: name, arguments_key: arguments})
        # A history may hold arguments that are no object, and they must not be dropped.
        return self.syntax.write(arguments if isinstance(arguments, dict) else {"input": arguments})


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    lead: str = ""  # whitespace that the model may write before `opening`
    # Where a reply is a series of messages, each with a header:
    answer: str = ""  # the answer's header
    preamble: str = ""  # the header of text that comes before a call
    between: str = ""  # what follows `closing` when another message comes
    wrappers: tuple[str, ...] = ()  # other patterns that are no part of the answer
    sign: str = ""  # in a template, if `closing` does not tell the format

    @property
    def markup(self) -> tuple[str, ...]:
        """What is left out of the answer."""
        headers = (self.answer, self.preamble, self.between, self.closing) if self.answer else ()
        return tuple(filter(None, headers + self.wrappers))

    @property
    def tags(self) -> tuple[str, ...]:
        return tags_in(self.opening, self.closing, *self.markup)
