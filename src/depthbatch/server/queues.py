"""Bounds each workload's queue, in the front, so that a refusal needs no trip to the engine."""

import math
import time
from collections import Counter, defaultdict

from depthbatch.core.encoding import EncodeRequest
from depthbatch.core.errors import RequestError
from depthbatch.core.protocol import Request, WorkloadLoad
from depthbatch.core.workloads import Workload

_MOST_RETRY_SECONDS = 60


def check_sequence_count(count: int, name: str, workload: Workload, seats: int) -> None:
    """Refuse a request that even an empty queue could not take."""
    most = workload.max_queue + min(workload.max_batch_size or seats, seats)
    if count > most:
        raise RequestError(
            f"this request has {count} sequences, and the workload {name!r} holds {most} at"
            " most, running and queued (max_queue): send several requests",
            "n",
        )


class Queues:
    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._open: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by workload and key
        self._last_end: dict[str, float] = {}
        self._seconds_between_ends: defaultdict[str, float] = defaultdict(float)

    def check(
        self, request: Request | EncodeRequest, count: int, workload: Workload, load: WorkloadLoad
    ) -> None:
        """Raise unless `count` sequences like this one may join."""
        name, by_key = request.workload, self._open[request.workload]
        check_sequence_count(count, name, workload, self._seats)
        capacity, waiting = load.capacity(workload.max_queue), by_key.total()
        # One key may fill the queue, but the others still get their part of one.
        part = capacity // len(by_key.keys() | {request.owner})
        if waiting and waiting + count > capacity and by_key[request.owner] + count > part:
            message = f"the queue of the workload {name!r} is full (max_queue {workload.max_queue})"
            raise self.refusal(name, message, "queue_full")

    def refusal(self, workload: str, message: str, code: str) -> RequestError:
        """Suggests the time in which half of those ahead will have gone."""
        seconds = self._open[workload].total() / 2 * self._seconds_between_ends[workload]
        retry_after = min(max(1, math.ceil(seconds)), _MOST_RETRY_SECONDS)
        return RequestError(message, None, code, 429, retry_after)

    def enter(self, request: Request | EncodeRequest) -> None:
        if not self._open[request.workload]:
            self._last_end[request.workload] = time.monotonic()
        self._open[request.workload][request.owner] += 1

    def leave(self, request: Request | EncodeRequest) -> None:
        name, now = request.workload, time.monotonic()
        self._open[name][request.owner] -= 1
        if not self._open[name][request.owner]:
            del self._open[name][request.owner]
        gap, self._last_end[name] = now - self._last_end[name], now
        self._seconds_between_ends[name] += 0.1 * (gap - self._seconds_between_ends[name])
