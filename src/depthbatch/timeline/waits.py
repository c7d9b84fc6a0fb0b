"""What a queue is waiting for. One clock serves all its requests, however many they are."""

import math
from collections.abc import Mapping
from typing import Literal

Cause = Literal[
    "window",  # held for company
    "step",  # arrived while a step ran
    "places",
    "cache",
    "priority",  # a higher one took the room, or the step's time
    "batch",  # the running batch had to end first
    "prompts",  # neighbours' prompts took its rows, or stretched its steps
    "neighbours",  # the same for their decoding
    "preemption",  # unseated, and computing again what it had lost
    "own_prompt",
    "own_reply",
]
Seconds = dict[Cause, float]


class WaitClock:
    def __init__(self) -> None:
        self.cause: Cause = "step"
        self.holders: Mapping[str, int] = {}  # who had the room, when it last ran out
        self._totals: Seconds = {}
        self._since, self._until = 0.0, math.inf

    def read(self, now: float) -> Seconds:
        """A request reads it as it comes and as it goes."""
        if now > self._since:
            held = max(0.0, min(now, self._until) - self._since)
            add_seconds(self._totals, {self.cause: held, "step": now - self._since - held})
            self._since = now
        return dict(self._totals)

    def blame(self, cause: Cause, now: float, until: float = math.inf) -> None:
        if (cause, until) != (self.cause, self._until):
            self.read(now)
            self.cause, self._until = cause, until


def add_seconds(totals: Seconds, more: Seconds) -> None:
    for cause, seconds in more.items():
        totals[cause] = totals.get(cause, 0.0) + seconds
