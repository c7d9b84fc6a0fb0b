"""Finds tool calls in a reply as it arrives. What turns out to be no call stays text."""

import json
import re
import uuid
from collections.abc import Callable, Collection
from typing import Any

from depthbatch.core.results import ToolCall
from depthbatch.frontend.events import Event, Text
from depthbatch.frontend.stops import TagFinder
from depthbatch.frontend.tools import CallFormat

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_IN_STRING, _OUTSIDE = re.compile(r'["\\]'), re.compile(r'["{}<]')


class _Braces:
    """Follows a JSON object's depth."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def next(self, text: str) -> int | None:
        """Where the next brace outside a string is, or a `<`, which JSON never has there."""
        position = 0
        while position < len(text):
            if self._escaped:
                self._escaped, position = False, position + 1
            found = (_IN_STRING if self._in_string else _OUTSIDE).search(text, position)
            if not found:
                break
            position = found.end()
            if found[0] == "\\":
                self._escaped = True
            elif found[0] == '"':
                self._in_string = not self._in_string
            else:
                self.depth += {"{": 1, "}": -1, "<": 0}[found[0]]
                return found.start()
        return None


class CallReader:
    """Each state is a method that takes text and returns what it leaves to the next state."""

    def __init__(self, format: CallFormat, names: Collection[str]) -> None:
        self.count = 0
        self._format, self._names = format, names
        self._opening = TagFinder(format.opening)
        self._state: Callable[[str], str] = self._text if format.opening else self._before_object
        self._held = ""  # text, unless a call comes of it
        self._head = ""  # of the object, until it is known to be a call
        self._braces, self._tried = _Braces(), False
        self._events: list[Event] = []

    @property
    def is_mid_call(self) -> bool:
        return self._state == self._arguments

    def feed(self, text: str, last: bool = False) -> list[Event]:
        while text:
            text = self._state(text)
        if last and self._state != self._after_call:
            self._say(self._opening.flush() + self._held + self._head)
        events, self._events = self._events, []
        return events

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _text(self, text: str) -> str:
        if not self._format.opening:
            self._say(text)
            return ""
        before, after = self._opening.feed(text)
        self._say(before)
        if after is not None:
            self._held, self._state = self._opening.flush(), self._before_object
        return after or ""

    def _before_object(self, text: str) -> str:
        rest = text.lstrip()
        self._held += text[: len(text) - len(rest)]
        if rest.startswith("{"):
            self._braces, self._tried, self._state = _Braces(), False, self._object
        elif rest:
            self._give_up()
        return rest

    def _object(self, text: str) -> str:
        read, rest, mark = self._to_brace(text)
        self._head += read
        if mark == "<":
            self._give_up()
        elif mark == "{" and self._braces.depth == 2 and not self._tried:
            self._tried = True  # the usual order, name first, lets the arguments stream
            call = _loaded(self._head + "}}")
            if call and list(call)[-1] in _ARGUMENT_KEYS and self._begin(call, "{"):
                self._state = self._arguments
        elif mark == "}" and self._braces.depth == 0:
            call = _loaded(self._head)
            given = [call[key] for key in _ARGUMENT_KEYS if key in call]
            arguments = given[0] if given else {} if self._format.opening else None
            if isinstance(arguments, dict):
                arguments = json.dumps(arguments, ensure_ascii=False)
            if isinstance(arguments, str) and self._begin(call, arguments):
                self._state = self._after_call
            else:
                self._give_up()
        return rest

    def _arguments(self, text: str) -> str:
        read, rest, mark = self._to_brace(text)
        self._events.append(ToolCall(self.count - 1, "", "", read))
        if mark == "<" or self._braces.depth == 1:
            self._state = self._rest_of_object
        return rest

    def _rest_of_object(self, text: str) -> str:
        _, rest, mark = self._to_brace(text)
        if mark == "<" or self._braces.depth == 0:
            self._state = self._after_call
        return rest

    def _after_call(self, text: str) -> str:
        closing = self._format.closing or ";"
        text, self._held = (self._held + text).lstrip(), ""
        if text.startswith(closing):
            return text[len(closing) :]
        if closing.startswith(text):
            self._held = text
            return ""
        self._state = self._text if self._format.opening else self._before_object
        return text

    def _to_brace(self, text: str) -> tuple[str, str, str]:
        """The text through the next brace or up to a `<`, the rest, and which it was."""
        position = self._braces.next(text)
        if position is None:
            return text, "", ""
        end = position + (text[position] != "<")
        return text[:end], text[end:], text[position]

    def _begin(self, call: dict[str, Any], arguments: str) -> bool:
        name = call.get("name")
        if not isinstance(name, str) or name not in self._names:
            return False
        self._events.append(ToolCall(self.count, f"call_{uuid.uuid4().hex[:24]}", name, arguments))
        self.count += 1
        self._held = self._head = ""
        return True

    def _give_up(self) -> None:
        self._say(self._held + self._head)
        self._held, self._head, self._state = "", "", self._text


def _loaded(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}
