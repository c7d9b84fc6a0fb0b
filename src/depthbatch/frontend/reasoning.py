"""Separates a thinking model's reasoning from its answer."""

import enum

from depthbatch.frontend.formats.description import ReasoningFormat, pieces
from depthbatch.frontend.formats.known import THINK
from depthbatch.frontend.scanner import Reading, Scanner, Trimmed


class Thinking(enum.Enum):
    OFF = enum.auto()
    POSSIBLE = enum.auto()  # the reply may open with the tag
    BEGUN = enum.auto()  # the prompt has opened it

    @classmethod
    def after(cls, prompt: str, format: ReasoningFormat | None, continued: str = "") -> "Thinking":
        """`continued` is the start of the reply, if the prompt ends with that."""
        if begun := continued.strip():
            is_open = format and begun.startswith(format.opening) and format.closing not in begun
            return cls.BEGUN if is_open else cls.OFF
        end = prompt.rstrip()
        if end.endswith((format or THINK).opening):
            return cls.BEGUN
        if not format or end.endswith((format.closing, format.answer or format.closing)):
            return cls.OFF
        return cls.POSSIBLE


class ReasoningReader:
    """The tags and the whitespace around them belong to neither part."""

    def __init__(self, format: ReasoningFormat, thinking: Thinking, continues: bool) -> None:
        self.thinking = thinking
        self.has_thought = thinking is Thinking.BEGUN
        self._format, self._scanner = format, Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read(continues)

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """What is new of the reasoning and of the answer."""
        if self.thinking is Thinking.OFF and not (self.has_thought or self._format.answer):
            return "", text
        self._scanner.add(text, last)
        next(self._reading)
        new = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return new

    def _read(self, continues: bool) -> Reading[None]:
        scanner, format = self._scanner, self._format
        if self.thinking is Thinking.POSSIBLE and (yield from self._takes(format.opening)):
            self.thinking, continues = Thinking.BEGUN, False
        if self.thinking is Thinking.BEGUN:
            yield from self._thought(continues)
        self.thinking = Thinking.OFF
        markup = format.markup if self.has_thought or format.answer else ()
        # Where messages have headers, one with reasoning may come at any time.
        patterns = (format.opening, *markup) if format.answer else markup
        starts = dict.fromkeys(pieces(pattern)[0] for pattern in patterns)
        while True:
            if not (start := (yield from scanner.copy(starts, self._answer.append))):
                yield
            elif not (found := (yield from self._takes(*patterns))):
                self._answer.append(scanner.take(len(start)))
            elif found == format.opening:
                yield from self._thought(continues=False)

    def _takes(self, *patterns: str) -> Reading[str]:
        """The pattern that comes next. A header that the reply's end cuts short counts too."""
        scanner, start = self._scanner, self._scanner.position
        for pattern in patterns:
            if (yield from scanner.attempt(pattern)) is not None:
                return pattern
            if scanner.ran_out and pattern.startswith("<"):
                if scanner.take().lstrip().startswith(pieces(pattern)[0]):
                    return pattern
                scanner.rewind(start)
        return ""

    def _thought(self, continues: bool) -> Reading[None]:
        scanner, write = self._scanner, Trimmed(self._reasoning.append)
        self.thinking, self.has_thought = Thinking.BEGUN, True
        if not continues:
            yield from scanner.space()
        while not (yield from scanner.copy([self._format.closing], write)):
            write.flush()
            yield
        scanner.take(len(self._format.closing))
        self.thinking = Thinking.OFF
        yield from scanner.space()
