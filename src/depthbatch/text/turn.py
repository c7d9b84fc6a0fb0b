"""The parts of an assistant's turn: reasoning, then text and tool calls."""

from dataclasses import dataclass
from typing import NamedTuple

from depthbatch.text.calls import CallPiece, CallReader
from depthbatch.text.reasoning import END_THINK, THINK, ReasoningReader, Thinking
from depthbatch.text.tools import HERMES, CallFormat, Tools


@dataclass(frozen=True)
class TurnShape:
    """What a reply may hold besides text. Its grammar and its reader both follow this."""

    thinking: Thinking = Thinking.OFF
    tools: Tools | None = None
    format: CallFormat = HERMES

    @property
    def tags(self) -> list[str]:
        tags = [] if self.thinking is Thinking.OFF else [THINK, END_THINK]
        if self.tools and self.format.opening:
            tags += [self.format.opening, self.format.closing]
        return tags


class TurnPiece(NamedTuple):
    reasoning: str
    content: str
    calls: list[CallPiece]
    finish_reason: str | None


class TurnReader:
    """However the text is cut, its pieces add up to the same turn."""

    def __init__(self, shape: TurnShape) -> None:
        self._reasoning = ReasoningReader(shape.thinking)
        self._calls = None
        if shape.tools:
            self._calls = CallReader(shape.format, {f.name for f in shape.tools.functions})

    def feed(self, text: str, finish_reason: str | None = None) -> TurnPiece:
        last = finish_reason is not None
        reasoning, content = self._reasoning.feed(text, last)
        if self._calls is None:
            return TurnPiece(reasoning, content, [], finish_reason)
        content, calls = self._calls.feed(content, last)
        if finish_reason == "stop" and self._calls.count and not self._calls.is_mid_call:
            finish_reason = "tool_calls"
        return TurnPiece(reasoning, content, calls, finish_reason)
