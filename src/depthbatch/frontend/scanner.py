"""Lets a reader be written as if it had the whole reply, though that arrives in pieces.

A reader is a generator, which yields wherever the text so far can't decide its next step. So
however the text is cut, it takes the same steps.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from depthbatch.frontend.formats.description import pieces

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_WORDS = {"$name": re.compile(r"[A-Za-z0-9_.:/-]*"), "$id": re.compile(r"[\w-]*")}
_MAX_ANY = 64  # characters


class Mismatch(Exception):
    """The text is not what the reader took it for."""


class Scanner:
    def __init__(self) -> None:
        self.ran_out = False  # the reply ended where a reader would have waited
        self._text, self._at, self._has_ended = "", 0, False
        self._past: list[str] = []  # kept apart, so that adding text copies little
        self._past_length = 0

    def add(self, text: str, last: bool) -> None:
        self._set_aside()
        self._text += text
        self._has_ended, self.ran_out = last, False

    @property
    def position(self) -> int:
        return self._past_length + self._at

    def rewind(self, position: int) -> None:
        texts = [self._text]
        while position < self._past_length:
            texts.append(self._past.pop())
            self._past_length -= len(texts[-1])
        self._text, self._at = "".join(reversed(texts)), position - self._past_length
        if len(texts) > 1:  # or the piece that holds the position would grow with each rewind
            self._set_aside()

    def take(self, count: int | None = None) -> str:
        """Of the text that has come: by default, all."""
        taken = self._text[self._at : None if count is None else self._at + count]
        self._at += len(taken)
        return taken

    def next(self, count: int = 1) -> Reading[str]:
        while len(self._text) - self._at < count:
            if not (yield from self._wait()):
                raise Mismatch
        return self.take(count)

    def peek(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, or "" if none does."""
        for option in filter(None, options):
            while option.startswith(ahead := self._text[self._at : self._at + len(option)]):
                if ahead == option:
                    return option
                if not (yield from self._wait()):
                    break
        return ""

    def accept(self, *options: str) -> Reading[str]:
        return self.take(len((yield from self.peek(*options))))

    def run(self, characters: re.Pattern[str], write: Write | None = None) -> Reading[str]:
        """As many of these characters as come. With `write`, they go there as they come."""
        taken: list[str] = []
        while True:
            found = characters.match(self._text, self._at)
            if found and found[0]:
                (write or taken.append)(self.take(len(found[0])))
            if self._at < len(self._text) or not (yield from self._wait()):
                return "".join(taken)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def copy(self, stops: Iterable[str], write: Write) -> Reading[str]:
        """Write the text up to a stop, which is returned but not taken. "" is the reply's end."""
        stops = tuple(filter(None, stops))
        while True:
            yield from self.run(_all_but_the_starts_of(stops), write)
            if self._at == len(self._text):
                return ""
            if stop := (yield from self.peek(*stops)):
                return stop
            write(self.take(1))

    def expect(self, pattern: str) -> Reading[str]:
        """Take a pattern, and return what stood for its `$name` or `$key`."""
        parts, named = pieces(pattern), ""
        for index, part in enumerate(parts):
            yield from self.space()
            if part in _WORDS:
                word = yield from self.run(_WORDS[part])
                named = word if part == "$name" else named
            elif part == "$key":
                key: list[str] = []
                yield from self.copy((parts[index + 1], "\n"), key.append)
                named = "".join(key).strip()
            elif part == "$any":
                yield from self._pass_over_words(parts[index + 1])
            elif not (yield from self.accept(part)):
                raise Mismatch
        return named

    def attempt(self, pattern: str) -> Reading[str | None]:
        """As `expect`, but if the pattern does not come, nothing is taken and this is None."""
        start = self.position
        try:
            return (yield from self.expect(pattern))
        except Mismatch:
            self.rewind(start)
            return None

    def skip(self, pattern: str) -> Reading[None]:
        """Take whichever pieces of a pattern come, even one that the reply's end cuts short."""
        for part in pieces(pattern):
            yield from self.space()
            if not (yield from self.accept(part)) and self.ran_out:
                self.take()

    def _set_aside(self) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._past_length += self._at
            self._text, self._at = self._text[self._at :], 0

    def _pass_over_words(self, end: str) -> Reading[None]:
        for _ in range(_MAX_ANY):
            if (yield from self.peek(end, "\n")):
                return
            yield from self.next()

    def _wait(self) -> Reading[bool]:
        if self._has_ended:
            self.ran_out = True
            return False
        yield
        return True


class Trimmed:
    """Writes text on, but holds back whitespace, which is dropped if a tag follows it."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        if shown := text.rstrip():
            self.flush()
            self._write(shown)
        self._held.append(text[len(shown) :])

    def flush(self) -> None:
        self._write("".join(self._held))
        self.drop()

    def drop(self) -> None:
        self._held.clear()


@functools.cache
def _all_but_the_starts_of(stops: tuple[str, ...]) -> re.Pattern[str]:
    starts = re.escape("".join(stop[0] for stop in stops))
    return re.compile(f"[^{starts}]*" if stops else "(?s:.*)")
