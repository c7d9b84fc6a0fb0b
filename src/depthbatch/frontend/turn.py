"""Splits a reply's text into reasoning, text and tool calls, and ends it at a stop string."""

from dataclasses import dataclass

from depthbatch.core.params import SamplingParams
from depthbatch.frontend.calls import CallReader
from depthbatch.frontend.events import Event, Reasoning, Text
from depthbatch.frontend.formats.description import CallFormat, ReasoningFormat
from depthbatch.frontend.formats.known import HERMES, THINK
from depthbatch.frontend.reasoning import ReasoningReader, Thinking
from depthbatch.frontend.stops import StopFilter
from depthbatch.frontend.tools import Tools


@dataclass(frozen=True)
class TurnShape:
    """What a reply may hold besides text. Its grammar and its reader both follow this."""

    thinking: Thinking = Thinking.OFF
    tools: Tools | None = None
    format: CallFormat = HERMES
    continues: bool = False  # the prompt ends in text, so a space that opens the reply counts
    reasoning: ReasoningFormat = THINK

    @property
    def tags(self) -> list[str]:
        """What the reader must see, even if it is a special token."""
        thinks = self.thinking is not Thinking.OFF or self.reasoning.answer
        return [*(self.reasoning.tags if thinks else ()), *(self.format.tags if self.tools else ())]


class TurnReader:
    """However the text is cut, its events add up to the same turn."""

    def __init__(self, shape: TurnShape, params: SamplingParams) -> None:
        self.reasoning = ReasoningReader(shape.reasoning, shape.thinking, shape.continues)
        self._calls = None
        if shape.tools:
            self._calls = CallReader(shape.format, shape.tools.functions)
        # Stops apply to the answer alone, except those that name a tag of the reasoning.
        tags = () if shape.thinking is Thinking.OFF else shape.reasoning.tags
        at_tags = [stop for stop in params.stop_strings if any(tag in stop for tag in tags)]
        others = [stop for stop in params.stop_strings if stop not in at_tags]
        self._tag_stops = StopFilter(at_tags, params.include_stop_str_in_output)
        self._stops = StopFilter(others, params.include_stop_str_in_output)
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        """The reply so far as the model wrote it, tags included."""
        return "".join(self._pieces).removesuffix(self._stops.held)

    @property
    def stopped(self) -> bool:
        return self._stops.matched or self._tag_stops.matched

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.count and not self._calls.is_mid_call)

    def feed(self, text: str, may_stop: bool = True) -> list[Event]:
        return self._read(self._tag_stops.feed(text, may_stop), may_stop)

    def feed_hidden(self, token: str, may_stop: bool = True) -> list[Event]:
        """A token that is left out of the text may still be part of a stop string."""
        if self.reasoning.thinking is Thinking.BEGUN or not self._stops.names(token):
            return []
        held = self._read("", may_stop, last=True)  # whitespace that waited for a <think>
        return held + self._answer(self._stops.feed(token, may_stop, hidden=True))

    def finish(self) -> list[Event]:
        events = [] if self._stops.matched else self._read(self._tag_stops.flush(), True, last=True)
        return events + self._answer(self._stops.flush(), last=True)

    def _read(self, text: str, may_stop: bool, last: bool = False) -> list[Event]:
        self._pieces.append(text)
        reasoning, answer = self.reasoning.feed(text, last)
        events = self._answer(self._stops.feed(answer, may_stop))
        return [Reasoning(reasoning), *events] if reasoning else events

    def _answer(self, text: str, last: bool = False) -> list[Event]:
        if self._calls:
            return self._calls.feed(text, last)
        return [Text(text)] if text else []
