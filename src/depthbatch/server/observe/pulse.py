"""Throughput and idleness, second by second."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from depthbatch.timeline.explanations import Json

_KEPT_SECONDS = 60
_IDLE_SECONDS = 10


class Beat(NamedTuple):
    at: float
    busy_seconds: float
    tokens: int


class Pulse:
    def __init__(self, totals: Callable[[], tuple[float, int]]) -> None:
        self._totals = totals
        self._beats = deque([self._now()], maxlen=_KEPT_SECONDS + 1)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._beats.append(self._now())

    def idle_share(self) -> float:
        return _idle(self._beats[max(0, len(self._beats) - _IDLE_SECONDS)], self._now())

    def history(self) -> Json:
        pairs = list(itertools.pairwise(self._beats))
        return {
            "tokens_per_s": [round((b.tokens - a.tokens) / (b.at - a.at), 1) for a, b in pairs],
            "idle": [round(_idle(a, b), 3) for a, b in pairs],
        }

    def _now(self) -> Beat:
        return Beat(time.monotonic(), *self._totals())


def _idle(earlier: Beat, later: Beat) -> float:
    busy = max(0, later.busy_seconds - earlier.busy_seconds)  # a new engine counts from 0
    return max(0, 1 - busy / max(later.at - earlier.at, 1e-6))
