"""Adds up each request's time in steps, with a few array operations a step."""

from dataclasses import dataclass

import numpy as np

from depthbatch.arrays import Ints
from depthbatch.timeline.timings import BatchSize, Timings, milliseconds


@dataclass
class Timeline:
    arrived: float
    started: float | None = None
    first_token: float | None = None
    prefill_seconds: float | None = None
    busy_seconds: float = 0.0
    steps: int = 0
    first_batch: int = 0
    batch_total: int = 0
    largest_batch: int = 0
    preemptions: int = 0

    def timings(self, now: float, mean_depth: float) -> Timings:
        started = now if self.started is None else self.started
        prefill = self.busy_seconds if self.prefill_seconds is None else self.prefill_seconds
        parts = started - self.arrived, prefill, self.busy_seconds - prefill
        parts_ms = [milliseconds(part) for part in (*parts, now - started - self.busy_seconds)]
        mean_batch = round(self.batch_total / max(1, self.steps), 2)
        return Timings(
            queue_ms=parts_ms[0],
            prefill_ms=parts_ms[1],
            decode_ms=parts_ms[2],
            paused_ms=parts_ms[3],
            total_ms=round(sum(parts_ms), 3),
            ttft_ms=milliseconds((self.first_token or now) - self.arrived),
            batch_size=BatchSize(self.first_batch, mean_batch, self.largest_batch),
            mean_depth=round(mean_depth, 3),
            preemptions=self.preemptions,
        )


class Stopwatch:
    """A step lasts from the report before it to its own, so steps leave no gaps."""

    def __init__(self, seats: int, now: float) -> None:
        self.now = now
        self._seconds = np.zeros(seats)
        self._steps, self._batch_total, self._largest_batch = np.zeros((3, seats), np.int64)

    def start(self, seat: int, timeline: Timeline, planned: float, batch: int) -> None:
        """Call before counting the first step of a seat's new request."""
        start = max(planned, self.now)
        self._seconds[seat] = self.now - start
        if timeline.started is None:
            timeline.started, timeline.first_batch = start, batch

    def count_step(self, seats: Ints, now: float) -> None:
        self._seconds[seats] += now - self.now
        self._steps[seats] += 1
        self._batch_total[seats] += len(seats)
        self._largest_batch[seats] = np.maximum(self._largest_batch[seats], len(seats))
        self.now = now

    def mark_first_token(self, seat: int, timeline: Timeline) -> None:
        self.collect(seat, timeline)
        timeline.first_token, timeline.prefill_seconds = self.now, timeline.busy_seconds

    def collect(self, seat: int, timeline: Timeline) -> None:
        """Move a seat's counts to its request."""
        timeline.busy_seconds += float(self._seconds[seat])
        timeline.steps += int(self._steps[seat])
        timeline.batch_total += int(self._batch_total[seat])
        timeline.largest_batch = max(timeline.largest_batch, int(self._largest_batch[seat]))
        self._seconds[seat] = self._steps[seat] = 0
        self._batch_total[seat] = self._largest_batch[seat] = 0
