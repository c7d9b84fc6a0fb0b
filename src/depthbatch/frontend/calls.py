"""Finds tool calls in a reply as it arrives. What turns out to be no call stays text."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from depthbatch.core.results import ToolCall
from depthbatch.frontend.arguments import copy_json, read_literals, read_tagged
from depthbatch.frontend.events import Event, Text
from depthbatch.frontend.formats.description import (
    CallFormat,
    JsonCall,
    Literals,
    Spelling,
    Tagged,
    pieces,
    to_json,
)
from depthbatch.frontend.parameters import Parameters
from depthbatch.frontend.scanner import Mismatch, Reading, Scanner, Trimmed
from depthbatch.frontend.tools import Function

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


class CallReader:
    """A call is announced with the first piece of its arguments, and can't be taken back then."""

    def __init__(self, format: CallFormat, functions: Iterable[Function]) -> None:
        self.count = 0
        self.is_mid_call = False
        self._format, self._scanner = format, Scanner()
        self._functions = {function.name: function for function in functions}
        self._unannounced = ""  # the name of the call that is being read
        self._text = Trimmed(self._say)
        self._new: list[tuple[ToolCall | None, list[str]]] = []  # calls' arguments, or else text
        self._reading = self._read()

    def feed(self, text: str, last: bool = False) -> list[Event]:
        self._scanner.add(text, last)
        next(self._reading, None)
        new, self._new = [(call, "".join(texts)) for call, texts in self._new], []
        return [replace(call, arguments=text) if call else Text(text) for call, text in new]

    def _say(self, text: str) -> None:
        if text and (not self._new or self._new[-1][0]):
            self._new.append((None, []))
        if text:
            self._new[-1][1].append(text)

    def _write(self, arguments: str) -> None:
        if name := self._unannounced:
            self._new.append((ToolCall(self.count, f"call_{uuid.uuid4().hex[:24]}", name, ""), []))
            self._text.drop()
            self._unannounced, self.is_mid_call, self.count = "", True, self.count + 1
        elif not self._new:
            self._new.append((ToolCall(self.count - 1, "", "", ""), []))
        self._new[-1][1].append(arguments)

    def _read(self) -> Reading[None]:
        scanner, spellings = self._scanner, self._format.spellings
        triggers = [spelling.trigger for spelling in spellings]
        if not triggers[0]:
            self._text((yield from scanner.space()))
            yield from self._calls_or_text(spellings, 0)
        while trigger := (yield from scanner.copy(triggers, self._text)):
            announced = [spelling for spelling in spellings if spelling.trigger == trigger]
            yield from self._calls_or_text(announced, len(trigger))
        self._text.flush()

    def _calls_or_text(self, spellings: Iterable[Spelling], least: int) -> Reading[None]:
        """If no call comes, all that was tried is text, so that no text is tried twice."""
        scanner, start = self._scanner, self._scanner.position
        for spelling in spellings:
            count = self.count
            try:
                yield from scanner.expect(spelling.opening)
                yield from self._call(spelling)
                yield from self._more_calls(spelling)
                return
            except Mismatch:
                if self.count > count:  # it broke off, and what follows it is text
                    if scanner.ran_out:
                        scanner.take()
                    return
            least = max(least, scanner.position - start)
            scanner.rewind(start)
        self._text(scanner.take(least))

    def _more_calls(self, spelling: Spelling) -> Reading[None]:
        scanner = self._scanner
        while True:
            yield from scanner.skip(spelling.separator)
            yield from scanner.space()
            start, count = scanner.position, self.count
            try:
                yield from self._call(spelling)
            except Mismatch:
                if self.count > count:
                    raise
                scanner.rewind(start)
                break
        yield from scanner.skip(spelling.closing)
        yield from scanner.space()

    def _call(self, spelling: Spelling) -> Reading[None]:
        scanner, syntax = self._scanner, self._format.syntax
        head, _, tail = spelling.call.partition("$arguments")
        name = yield from scanner.expect(head)
        yield from scanner.space()
        if isinstance(syntax, JsonCall):
            yield from self._json_call(syntax, is_announced=bool(spelling.trigger))
        elif isinstance(syntax, Tagged):
            function = self._choose(name)
            parameters = Parameters(dict(function.parameters), function.strict)
            yield from read_tagged(scanner, syntax, parameters, pieces(tail)[0], self._write)
        elif isinstance(syntax, Literals):
            self._choose(name)
            yield from read_literals(scanner, syntax, self._write)
        elif (yield from scanner.peek("{")):
            self._choose(name)
            yield from copy_json(scanner, self._write)
        else:
            raise Mismatch
        self.is_mid_call = False
        yield from scanner.skip(tail)

    def _choose(self, name: Any) -> Function:
        if not isinstance(name, str) or name not in self._functions:
            raise Mismatch
        self._unannounced = name
        return self._functions[name]

    def _json_call(self, syntax: JsonCall, is_announced: bool) -> Reading[None]:
        scanner, keys = self._scanner, (syntax.arguments_key, *_ARGUMENT_KEYS)
        fields: dict[str, Any] = {}
        yield from scanner.expect("{")
        while True:
            key = yield from self._json()
            yield from scanner.expect(":")
            yield from scanner.space()
            # The usual order, name first, lets the arguments stream.
            if key in keys and syntax.name_key in fields and (yield from scanner.peek("{")):
                self._choose(fields[syntax.name_key])
                yield from copy_json(scanner, self._write)
                self.is_mid_call = False
                while (yield from scanner.attempt(",")) is not None:  # such as an id
                    yield from self._json(is_needed=False)
                    yield from scanner.skip(":")
                    yield from self._json(is_needed=False)
                yield from scanner.skip("}")
                return
            fields[str(key)] = yield from self._json()
            if (yield from scanner.attempt(",")) is None:
                break
        yield from scanner.expect("}")
        arguments: Any = next((fields[key] for key in keys if key in fields), is_announced and {})
        if not isinstance(arguments, dict | str):
            raise Mismatch
        self._choose(fields.get(syntax.name_key))
        self._write(arguments if isinstance(arguments, str) else to_json(arguments))

    def _json(self, is_needed: bool = True) -> Reading[Any]:
        texts: list[str] = []
        yield from self._scanner.space()
        yield from copy_json(self._scanner, texts.append)
        try:
            value = json.loads("".join(texts))
            to_json(value).encode()  # half a surrogate pair could not be sent
        except (ValueError, RecursionError):
            if is_needed:
                raise Mismatch from None
            return None
        return value
