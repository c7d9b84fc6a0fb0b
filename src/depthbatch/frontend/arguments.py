"""Reads a call's arguments in the model's syntax, and writes them on as JSON as they come."""

import re

from depthbatch.frontend.formats.description import Literals, Tagged, pieces, to_json
from depthbatch.frontend.formats.known import PYTHON
from depthbatch.frontend.parameters import TYPES, Parameters, types
from depthbatch.frontend.scanner import Mismatch, Reading, Scanner, Write

_MAX_DEPTH = 100
_JSON_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY, _BARE_VALUE = re.compile(r"""[^:=,(){}[\]<'"\n]*"""), re.compile(r"[^,)}\]<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = dict(zip("\\'\"/bfnrt\n", [*"\\'\"/\b\f\n\r\t", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_STARTS = {
    "integer": (*"-0123456789",),
    "boolean": ("true", "false", "True", "False"),
    "null": ("null", "None"),
    "array": ("[",),
    "object": ("{",),
}
_STARTS["number"] = _STARTS["integer"]


def copy_json(scanner: Scanner, write: Write) -> Reading[None]:
    """One value, as the model wrote it. It also ends at a `<`, which only a string may hold."""
    if not (yield from scanner.peek(*'{["')):
        yield from scanner.run(_JSON_SCALAR, write)
        return
    depth, in_string = 0, False
    while (mark := (yield from scanner.copy('"\\' if in_string else '"{}[]<', write))) != "<":
        write((yield from scanner.next(2 if mark == "\\" else 1)))
        in_string ^= mark == '"'
        depth += (mark in "{[") - (mark in "}]")
        if not (depth or in_string):
            return


def read_literals(scanner: Scanner, syntax: Literals, write: Write) -> Reading[None]:
    yield from scanner.expect(syntax.brackets[0])
    yield from _LiteralReader(scanner, syntax.quote, write).items(syntax.brackets[1], "{}", 0)


def read_tagged(
    scanner: Scanner, syntax: Tagged, parameters: Parameters, end: str, write: Write
) -> Reading[None]:
    """Up to `end`, which is not taken."""
    before = "{"
    while True:
        yield from scanner.space()
        if (yield from scanner.peek(end)):
            write("{}" if before == "{" else "}")
            return
        for pattern in filter(None, (syntax.argument, syntax.not_a_string)):
            head, _, tail = pattern.partition("$value")
            if (key := (yield from scanner.attempt(head))) is not None:
                break
        else:
            if (yield from scanner.attempt("</$id>")) is None:
                raise Mismatch
            continue  # a stray closing tag, or one that a response template does not mention
        write(f"{before}{to_json(key)}: ")
        before = ", "
        if not syntax.not_a_string:
            branches = parameters.of_argument(key)
            allowed = {name for branch in branches for name in types(branch)}
            is_quoted = parameters.quotes_strings(branches)
        else:
            allowed = {"string"} if pattern == syntax.argument else {*TYPES} - {"string"}
            is_quoted = pattern != syntax.argument
        yield from scanner.accept(head[len(head.rstrip()) :])
        if not (yield from _typed_value(scanner, allowed, is_quoted, tail, write)):
            closing = pieces(tail)[0]
            yield from _raw_string(scanner, (tail[: tail.index(closing)] + closing, closing), write)
            yield from scanner.skip(tail.partition(closing)[2])


def _typed_value(
    scanner: Scanner, allowed: set[str], is_quoted: bool, tail: str, write: Write
) -> Reading[bool]:
    """False, with nothing taken, if the text is no value of an allowed type but a bare string."""
    start, may_be_text = scanner.position, "string" in allowed
    starts = [text for name in allowed for text in _STARTS.get(name, ())] + ['"'] * is_quoted
    if not may_be_text:
        yield from scanner.space()
    first = yield from scanner.peek(*starts)
    if first in ("[", "{") and not may_be_text:  # nothing else to take it for, so it can stream
        yield from _LiteralReader(scanner, "", write).value(0)
        yield from scanner.expect(tail)
        return True
    if first and (value := (yield from _whole_value(scanner, tail))):
        is_fraction = first in _STARTS["number"] and not value.lstrip("-").isdigit()
        is_text = may_be_text and is_fraction and "number" not in allowed
        if first == '"' or not (is_text or value.startswith('"')):
            write(value)
            return True
    if scanner.ran_out and first not in ("[", "{"):  # an unclosed bracket reads on past its tag
        raise Mismatch
    scanner.rewind(start)
    scanner.ran_out = False
    return False


def _whole_value(scanner: Scanner, tail: str) -> Reading[str]:
    """As JSON, or "" if no value stands alone before the tail."""
    held: list[str] = []
    try:
        # A tag in a quote is more likely the end of a bare string than a part of a value.
        yield from _LiteralReader(scanner, "", held.append, barred=pieces(tail)[0]).value(0)
        yield from scanner.expect(tail)
    except Mismatch:
        return ""
    return "".join(held)


def _raw_string(scanner: Scanner, ends: tuple[str, ...], write: Write) -> Reading[None]:
    write('"')
    # What the reply's end cuts short may be the closing tag, so it is no part of the value.
    end = yield from scanner.copy(ends, lambda text: scanner.ran_out or write(_escaped(text)))
    if not end:
        raise Mismatch
    scanner.take(len(end))
    write('"')


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


class _LiteralReader:
    """Takes JSON, Python's literals and Gemma's alike, since models mix them."""

    def __init__(self, scanner: Scanner, quote: str, write: Write, barred: str = "") -> None:
        """No string in apostrophes may hold `barred`."""
        self._scanner, self._quote, self._write, self._barred = scanner, quote, write, barred

    def value(self, depth: int) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.space()
        if opening := (yield from scanner.accept(*_CLOSING)):
            yield from self.items(_CLOSING[opening], "{}" if opening == "{" else "[]", depth + 1)
        elif not (yield from self._string(self._write)):
            word = (yield from scanner.run(_BARE_VALUE)).strip()
            if not word or scanner.ran_out:
                raise Mismatch
            word = _CONSTANTS.get(word, word)
            is_json = word in _CONSTANTS.values() or _NUMBER.fullmatch(word)
            self._write(word if is_json else to_json(word))

    def items(self, closing: str, brackets: str, depth: int) -> Reading[None]:
        """Of a list or an object, whose opening is taken. Nothing is written before a whole key."""
        if depth > _MAX_DEPTH:
            raise Mismatch
        scanner, before = self._scanner, brackets[0]
        while (yield from scanner.attempt(closing)) is None:
            if scanner.ran_out:
                raise Mismatch
            self._write(before + ((yield from self._key()) if brackets == "{}" else ""))
            before = ", "
            yield from self.value(depth)
            yield from scanner.space()
            if not ((yield from scanner.accept(",")) or (yield from scanner.peek(closing))):
                raise Mismatch
        self._write(brackets if before == brackets[0] else brackets[1])

    def _key(self) -> Reading[str]:
        scanner = self._scanner
        key: list[str] = []
        yield from scanner.space()
        if not (yield from self._string(key.append)):
            key.append(to_json((yield from scanner.run(_BARE_KEY)).strip()))
        yield from scanner.space()
        if not (yield from scanner.accept(":", PYTHON.equals)):
            raise Mismatch
        return "".join(key) + ": "

    def _string(self, write: Write) -> Reading[bool]:
        scanner = self._scanner
        if not (quote := (yield from scanner.accept(self._quote, '"""', "'''", '"', "'"))):
            return False
        if quote == self._quote:
            yield from _raw_string(scanner, (quote,), write)
            return True
        write('"')
        marks = quote, "\\", self._barred if quote == "'" else ""
        while True:
            mark = yield from scanner.copy(marks, lambda text: write(_escaped(text)))
            if mark not in (quote, "\\"):
                raise Mismatch
            yield from scanner.next(len(mark))
            if mark == "\\":
                write((yield from self._escape()))
                continue
            # Some templates escape no apostrophe, so one ends a string only where a value can end.
            space = yield from scanner.space()
            if quote != "'" or (yield from scanner.peek(*",:=)]}")) or scanner.ran_out:
                write('"')
                return True
            write(_escaped(quote + space))

    def _escape(self) -> Reading[str]:
        """What follows a backslash, as JSON spells it. As in Python, an unknown one is kept."""
        scanner = self._scanner
        letter = yield from scanner.next()
        start, digits = scanner.position, ""
        while len(digits) < _HEX_DIGITS.get(letter, 0):
            if not (digit := (yield from scanner.accept(*"0123456789abcdefABCDEF"))):
                break
            digits += digit
        if len(digits) == _HEX_DIGITS.get(letter) and (code := int(digits, 16)) <= 0x10FFFF:
            return _escaped(chr(code)) if code > 0xFFFF else f"\\u{code:04x}"
        if scanner.ran_out:
            raise Mismatch
        scanner.rewind(start)
        return _escaped(_ESCAPES.get(letter, "\\" + letter))
