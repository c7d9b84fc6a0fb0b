"""Splits a reply's text into reasoning, text and tool calls, and ends it at a stop string."""

from dataclasses import dataclass

from depthbatch.core.params import SamplingParams
from depthbatch.frontend.calls import CallReader
from depthbatch.frontend.events import Event, Reasoning, Text
from depthbatch.frontend.reasoning import END_THINK, THINK, ReasoningReader, Thinking
from depthbatch.frontend.stops import StopFilter
from depthbatch.frontend.tools import HERMES, CallFormat, Tools


@dataclass(frozen=True)
class TurnShape:
    """What a reply may hold besides text. Its grammar and its reader both follow this."""

    thinking: Thinking = Thinking.OFF
    tools: Tools | None = None
    format: CallFormat = HERMES
    continues: bool = False  # the prompt ends in text, so a space that opens the reply counts

    @property
    def tags(self) -> list[str]:
        tags = [] if self.thinking is Thinking.OFF else [THINK, END_THINK]
        if self.tools and self.format.opening:
            tags += [self.format.opening, self.format.closing]
        return tags


class TurnReader:
    """However the text is cut, its events add up to the same turn."""

    def __init__(self, shape: TurnShape, params: SamplingParams) -> None:
        self.reasoning = ReasoningReader(shape.thinking, shape.continues)
        self._calls = None
        if shape.tools:
            self._calls = CallReader(shape.format, {f.name for f in shape.tools.functions})
        # Stops apply to the answer alone, except those that name a tag of the reasoning.
        tags = () if shape.thinking is Thinking.OFF else (THINK, END_THINK)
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
