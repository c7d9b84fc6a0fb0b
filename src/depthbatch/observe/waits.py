"""What a queue is waiting for. One clock serves all its requests, however many they are."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

# The keys of `causes.CAUSES` that the engine measures. What follows a dot is the cause's reason.
Cause = Literal[
    "schema",
    "window",
    "step",
    "batch",
    "places",
    "places.workload",
    "cache",
    "priority",
    "other_model",
    "prompts",
    "prompts.ahead",
    "prompts.lower",
    "neighbours",
    "neighbours.ahead",
    "neighbours.lower",
    "preemption.cache",
    "preemption.priority_seat",
    "preemption.priority_cache",
    "preemption.key",
    "preemption.long_context",
    "own_prompt",
    "own_reply",
    "own_choices",
    "machine",
]

# Sums over time: seconds by "cause", and by a holder's workload its "share" and its "seats".
_Key = tuple[Literal["cause", "share", "seats"], str]


class Reading(dict[_Key, float]):
    def __missing__(self, key: _Key) -> float:
        return 0.0

    def subtract(self, other: "Reading") -> None:
        for key, seconds in other.items():
            self[key] -= seconds


class Holding(NamedTuple):
    """The part of the seats or the cache that some running sequences hold."""

    workload: str
    seats: int
    share: float


class WaitClock:
    """A sequence reads it as it joins the queue and as it leaves, and takes the difference."""

    def __init__(self) -> None:
        self.cause: Cause = "step"
        self._since, self._until = 0.0, math.inf
        self._totals = Reading()
        # The part of the totals that is due to a request's own running choices, by parent id.
        self._own_totals: dict[int, Reading] = {}
        self._holders: list[Holding] = []
        self._own_holders: Mapping[int, Holding] = {}

    def set_cause(self, cause: Cause, now: float, until: float = math.inf) -> None:
        if (cause, until) != (self.cause, self._until):
            self.set_holders(cause, now, [], {})
            self._until = until

    def set_holders(
        self, cause: Cause, now: float, holders: list[Holding], own: Mapping[int, Holding]
    ) -> None:
        self._advance(now)
        self.cause, self._until, self._holders, self._own_holders = cause, math.inf, holders, own

    def stand_aside(self, began: float, ended: float) -> None:
        """Another model had the machine. A window would have held its requests anyway."""
        self._advance(min(ended, max(began, self._until)) if self.cause == "window" else began)
        self._totals["cause", "other_model"] += max(0.0, ended - self._since)
        self._since = max(self._since, ended)

    def read(self, now: float, parent_id: int) -> Reading:
        self._advance(now)
        reading = Reading(self._totals)
        if parent_id in self._own_totals:
            own = self._own_totals[parent_id]
            reading.subtract(own)
            reading["cause", "own_choices"] = sum(t for key, t in own.items() if key[0] == "cause")
        return reading

    def forget(self, parent_id: int) -> None:
        """None of this request's choices waits any more."""
        self._own_totals.pop(parent_id, None)
        self._own_holders = {key: h for key, h in self._own_holders.items() if key != parent_id}

    def _advance(self, now: float) -> None:
        if now <= self._since:
            return
        seconds = max(0.0, min(now, self._until) - self._since)
        self._totals["cause", self.cause] += seconds
        self._totals["cause", "step"] += now - self._since - seconds
        self._since = now
        for holding in self._holders:
            _add(self._totals, holding, seconds)
        for parent_id, holding in self._own_holders.items():
            own = self._own_totals.setdefault(parent_id, Reading())
            own["cause", self.cause] += seconds * holding.share
            _add(own, holding, seconds)


def _add(totals: Reading, holding: Holding, seconds: float) -> None:
    totals["share", holding.workload] += seconds * holding.share
    totals["seats", holding.workload] += seconds * holding.seats
