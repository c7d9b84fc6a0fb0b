"""Holds arguments that are not written as JSON to their schema, which llguidance has accepted.

Keys, strings and brackets are spelled here. Numbers, and whatever else only llguidance can enforce,
are left to it as JSON, which the readers take for any value.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from depthbatch.frontend.formats.description import BARE_KEY, Literals, Tagged, pieces, to_json
from depthbatch.frontend.lark import Rules
from depthbatch.frontend.parameters import ANYTHING, Parameters, choices, types
from depthbatch.frontend.schemas import BOUNDS, Schema

_MAX_WORK = 4 << 20  # characters; what a reference names is written again for each use
_WORK_OF_A_BRANCH = 20
_NEW_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_IN_APOSTROPHES = r"""/'([^'\\\n]|\\[\\'"nrt])*'/"""

Pair = Callable[[str | None, Any, Sequence[str]], str]  # of a key, or any but those listed


class Unspellable(Exception):
    """The format has no way to write what the schema asks for."""


def arguments_rule(
    rules: Rules, syntax: Tagged | Literals, schema: Schema, strict: bool, name: str
) -> str:
    """`name` is this schema's own, and begins those of its rules."""
    if isinstance(syntax, Tagged):
        return _TaggedWriter(rules, schema, strict, syntax).arguments()
    return _LiteralWriter(rules, schema, strict, syntax, name).arguments()


class _Writer:
    def __init__(self, rules: Rules, schema: Schema, strict: bool) -> None:
        self._rules, self._options = rules, {"x-guidance": schema["x-guidance"]}
        root = {key: value for key, value in schema.items() if key not in ("x-guidance", "$id")}
        self._parameters = Parameters(root, strict)

    def _tops(self) -> list[Schema]:
        tops = self._branches(self._parameters.root)
        is_loose = any(self._parameters.needs_json(t) or choices(t) is not None for t in tops)
        if is_loose and self._parameters.strict:
            raise Unspellable("at its top, only properties, required and anyOf can be enforced")
        return tops

    def _branches(self, schema: Any) -> list[Schema]:
        branches = self._parameters.branches(schema)
        self._spend(_WORK_OF_A_BRANCH * len(branches))
        return branches

    def _spend(self, work: int) -> None:
        self._rules.work += work
        if self._rules.work > _MAX_WORK:
            raise Unspellable("it is too complex for the model's format")

    def _json(self, schema: Any) -> str:
        self._spend(0)
        text = _compact({"allOf": [schema], **self._options})
        if '"$ref":' in text:
            whole = {"allOf": [schema], "$defs": {"root": self._parameters.root}, **self._options}
            text = _compact(whole).replace('"$ref":"#', '"$ref":"#/$defs/root')
        return self._rules.rule(f"%json {text}")

    def _pairs(self, schema: Schema, keys: list[str], pair: Pair, comma: str) -> str:
        """The listed keys in order, and then others if the schema allows them."""
        rules, listed = self._rules, schema.get("properties", {})
        others, required = schema.get("additionalProperties", True), {*schema.get("required", ())}
        # From the last key back: what may follow if a pair has been written, and if none has.
        after_one = after_none = ""
        if others is not False:
            after_one = rules.rule(f"({comma} {(other := pair(None, others, keys))})*")
            after_none = rules.rule(f"({other} {after_one})?")
        for key in reversed(keys):
            if not self._branches(value := listed.get(key, others)):
                continue
            this = pair(key, value, ())
            first, later = [f"{this} {after_one}"], f"({comma} {this})"
            after_none = rules.rule(*first, *([] if key in required else [after_none]))
            after_one = rules.rule(f"{later}{'' if key in required else '?'} {after_one}")
        return after_none

    def _new_key(self, listed: Sequence[str]) -> str:
        barred = f" & ~({' | '.join(map(to_json, listed))})" if listed else ""
        return self._rules.terminal(_NEW_KEY + barred)

    def _raw_string(self, schema: Schema, closing: str, pad: str = "") -> str:
        """With its closing tag."""
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if not least and most is None:
            return self._rules.through(closing)
        pad = f"{to_json(pad)}?" if pad else ""
        text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/ {pad}"
        too_soon = f"/(?s:.{{0,{least - 1}}})/ {pad} {to_json(closing)} TEXT?" if least else ""
        return self._rules.through(closing, text, too_soon)


class _TaggedWriter(_Writer):
    def __init__(self, rules: Rules, schema: Schema, strict: bool, syntax: Tagged) -> None:
        super().__init__(rules, schema, strict)
        self._syntax = syntax

    def arguments(self) -> str:
        return self._rules.rule(*(self._pairs(t, _keys(t), self._pair, "") for t in self._tops()))

    def _pair(self, key: str | None, schema: Any, listed: Sequence[str]) -> str:
        rules, syntax = self._rules, self._syntax
        head, _, tail = syntax.argument.partition("$value")
        after_key = pieces(head.partition("$key")[2])[0]
        if key is not None and (after_key in key or "\n" in key or key != key.strip() or not key):
            raise Unspellable(f"the model's format cannot write the key {key[:50]!r}")
        key_rule = self._new_key(listed) if key is None else to_json(key)
        branches = self._branches(schema)
        other = syntax.not_a_string or syntax.argument
        if self._parameters.quotes_strings(branches):
            return rules.rule(rules.pattern(other, key=key_rule, value=self._json(schema)))

        pad, closing, rest = tail.partition(pieces(tail)[0])
        strings, values = [], []
        for branch in branches:
            if "string" in (allowed := types(branch)):
                strings.append(self._string(branch, closing, pad))
            if allowed := [name for name in allowed if name != "string"]:
                values.append(self._json(branch | {"type": allowed}))
            if choices(branch) is None:  # templates that print a value as Python does teach these
                values += ['"True"', '"False"'] if "boolean" in allowed else []
                values += ['"None"'] if "null" in allowed else []
        forms = []
        if strings:
            start = rules.pattern(head, key=key_rule)
            forms.append(f"{start} {rules.rule(*strings)} {rules.pattern(rest)}")
        if values:
            forms.append(rules.pattern(other, key=key_rule, value=rules.rule(*values)))
        return rules.rule(*forms)

    def _string(self, schema: Schema, closing: str, pad: str) -> str:
        if (listed := choices(schema)) is None:
            return self._raw_string(schema, closing, pad)
        if not (texts := [v for v in listed if isinstance(v, str) and closing not in v]):
            raise Unspellable(f"the model's format cannot write a value that holds {closing}")
        one = self._rules.terminal(" | ".join(map(to_json, texts)))
        return f"{one} {self._rules.markup(pad + closing)}"


class _LiteralWriter(_Writer):
    def __init__(
        self, rules: Rules, schema: Schema, strict: bool, syntax: Literals, name: str
    ) -> None:
        super().__init__(rules, schema, strict)
        self._syntax, self._name, self._comma = syntax, name, rules.markup(syntax.comma)
        self._met: dict[int, str] = {}  # by `id`, so that a schema may refer to itself
        self._queue: list[Any] = []

    def arguments(self) -> str:
        rules, tops = self._rules, [self._object(top, is_top=True) for top in self._tops()]
        for schema in self._queue:  # it grows
            rules.define(self._met[id(schema)], *self._all_forms(self._branches(schema)))
        return rules.rule(*tops)

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._met:
            branches = self._branches(schema)
            if not any({"array", "object"}.intersection(types(branch)) for branch in branches):
                return self._rules.rule(*self._all_forms(branches))  # which others may share
            self._met[id(schema)] = f"{self._name}_{len(self._met)}"
            self._queue.append(schema)
        return self._met[id(schema)]

    def _all_forms(self, branches: list[Schema]) -> list[str]:
        return [form for branch in branches for form in self._forms(branch)]

    def _forms(self, schema: Schema) -> list[str]:
        if self._parameters.needs_json(schema):
            return [self._json(schema)]
        if (listed := choices(schema)) is not None:
            return self._choices(listed)
        allowed, forms = types(schema), []
        if "string" in allowed:
            forms += self._strings(schema)
        if "integer" in allowed:
            bounds = {keyword: schema[keyword] for keyword in BOUNDS if keyword in schema}
            kind = "number" if "number" in allowed else "integer"
            forms.append(self._json({"type": kind, **bounds}))
        for value in [True, False] * ("boolean" in allowed) + [None] * ("null" in allowed):
            forms += map(to_json, (str(value), to_json(value)))
        if "array" in allowed:
            forms.append(self._array(schema))
        if "object" in allowed:
            forms.append(self._object(schema, is_top=False))
        return forms

    def _choices(self, listed: list[Any]) -> list[str]:
        rules, quote = self._rules, self._syntax.quote
        raw = [v for v in listed if isinstance(v, str) and quote and quote not in v]
        others = [v for v in listed if not (isinstance(v, str) and quote and quote not in v)]
        forms = []
        if raw:
            one = rules.terminal(" | ".join(map(to_json, raw)))
            forms.append(f"{rules.markup(quote)} {one} {rules.markup(quote)}")
        if others:
            forms.append(self._json({"enum": others}))
        if words := [f"'{v}'" for v in others if isinstance(v, str) and BARE_KEY.fullmatch(v)]:
            forms.append(rules.terminal(" | ".join(map(to_json, words))))
        return forms

    def _strings(self, schema: Schema) -> list[str]:
        if quote := self._syntax.quote:
            return [f"{self._rules.markup(quote)} {self._raw_string(schema, quote)}"]
        lengths = {key: schema[key] for key in ("minLength", "maxLength") if key in schema}
        return [self._json({"type": "string", **lengths}), *([] if lengths else [_IN_APOSTROPHES])]

    def _array(self, schema: Schema) -> str:
        items = schema.get("items", ANYTHING)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if isinstance(items, list):  # an older draft's prefixItems
            return self._json(schema | {"type": "array"})
        if most == 0 or not self._branches(items):
            return '"[" "]"'
        item, limit = self._value(items), "" if most is None else int(most) - 1
        more = f"({self._comma} {item}){{{max(least - 1, 0)},{limit}}}" if limit != 0 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, is_top: bool) -> str:
        rules, syntax = self._rules, self._syntax

        def pair(key: str | None, value: Any, listed: Sequence[str]) -> str:
            is_bare, after = is_top or syntax.bare_keys, to_json(syntax.after_key(is_top))
            if key is not None and not BARE_KEY.fullmatch(key):
                return f"{to_json(syntax.key(key, is_top))} {self._value(value)}"
            word = self._new_key(listed) if key is None else to_json(key)
            # One lexeme with what follows it, or the lexer could not tell a key from a longer one.
            keys = rules.terminal(f"({word if is_bare else _in_quotes(word)}) {after}")
            return f"{keys} {self._value(value)}"

        opening, closing = map(to_json, syntax.brackets if is_top else "{}")
        pairs = self._pairs(schema, syntax.in_order(_keys(schema)), pair, self._comma)
        return f"{opening} {pairs} {closing}"


def _in_quotes(terminal: str) -> str:
    """Either of Python's."""
    return " | ".join(f"{quote} {terminal} {quote}" for quote in map(to_json, "\"'"))


def _keys(schema: Schema) -> list[str]:
    return [*dict.fromkeys([*schema.get("properties", ()), *schema.get("required", ())])]


def _compact(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
