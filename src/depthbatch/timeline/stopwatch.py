"""Adds up each request's time in steps, with a few array operations a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from depthbatch.arrays import Flags, Ints
from depthbatch.timeline.timings import BatchSize, Drafts, Timings, milliseconds
from depthbatch.timeline.waits import Cause, Seconds, add_seconds

_CAUSES: tuple[Cause, ...] = "own_reply", "neighbours", "prompts", "priority"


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
    drafts_made: int = 0
    drafts_kept: int = 0
    causes: Seconds = field(default_factory=dict)
    holders: Mapping[str, int] = field(default_factory=dict)

    def timings(self, now: float, workload: str, mean_depth: float) -> Timings:
        started = now if self.started is None else self.started
        window = self.causes.get("window", 0.0)
        prefill = self.busy_seconds if self.prefill_seconds is None else self.prefill_seconds
        parts = {
            "window_ms": milliseconds(window),
            "queue_ms": milliseconds(started - self.arrived - window),
            "prefill_ms": milliseconds(prefill),
            "decode_ms": milliseconds(self.busy_seconds - prefill),
            "paused_ms": milliseconds(now - started - self.busy_seconds),
        }
        mean_batch = round(self.batch_total / max(1, self.steps), 2)
        return Timings(
            workload=workload,
            **parts,
            total_ms=round(sum(parts.values()), 3),
            ttft_ms=milliseconds((self.first_token or now) - self.arrived),
            batch_size=BatchSize(self.first_batch, mean_batch, self.largest_batch),
            mean_depth=round(mean_depth, 3),
            preemptions=self.preemptions,
            drafts=Drafts(self.drafts_made, self.drafts_kept),
        )

    def causes_ms(self, now: float) -> dict[str, float]:
        """They add up to the total. The moments between a report and the next plan may not."""
        total, counted = now - self.arrived, sum(self.causes.values())
        scale = total / counted if counted > total else 1.0
        causes: Seconds = {cause: seconds * scale for cause, seconds in self.causes.items()}
        add_seconds(causes, {"step": total - counted * scale})
        return {cause: ms for cause, seconds in causes.items() if (ms := milliseconds(seconds))}


class Stopwatch:
    """A step lasts from the report before it to its own, so steps leave no gaps."""

    def __init__(self, seats: int, now: float) -> None:
        self.now = now
        # By seat: seconds in steps, steps, the sum of their batch sizes, then seconds by cause.
        self._counts = np.zeros((3 + len(_CAUSES), seats))
        self._largest_batch = np.zeros(seats)
        self._drafts = np.zeros((2, seats), np.int64)

    def start(self, seat: int, timeline: Timeline, planned: float, batch: int) -> None:
        """Call before counting the first step of a seat's new request."""
        start = max(planned, self.now)
        self._counts[0, seat] = self.now - start
        if timeline.started is None:
            timeline.started, timeline.first_batch = start, batch

    def count_step(
        self, seats: Ints, now: float, streams: int, shares: tuple[float, float, float]
    ) -> None:
        """The first `streams` seats decode. `shares` divide their time among the first causes."""
        seconds, batch = now - self.now, len(seats)
        own, neighbours, prompts = shares
        amounts = np.array(
            (seconds, 1, batch, seconds * own, seconds * neighbours, seconds * prompts)
        )
        # Whole rows times a mask are several times quicker than picking the seats out.
        ran = np.zeros(len(self._largest_batch))
        ran[seats[:streams]] = 1
        self._counts[:6] += amounts[:, None] * ran
        if streams < batch:
            ran[seats[streams:]] = 1
            self._counts[:3, seats[streams:]] += amounts[:3, None]
        np.maximum(self._largest_batch, ran * batch, out=self._largest_batch)
        self.now = now

    def count_left_out(self, seats: Flags, cause: Cause, seconds: float) -> None:
        self._counts[3 + _CAUSES.index(cause), seats] += seconds

    def count_drafts(self, by_seat: Ints) -> None:
        """Those made, then those kept."""
        self._drafts += by_seat

    def mark_first_token(self, seat: int, timeline: Timeline) -> None:
        self.collect(seat, timeline)
        timeline.first_token, timeline.prefill_seconds = self.now, timeline.busy_seconds

    def collect(self, seat: int, timeline: Timeline) -> None:
        """Move a seat's counts to its request."""
        seconds, steps, batch_total, *by_cause = self._counts[:, seat].tolist()
        timeline.busy_seconds += seconds
        timeline.steps += int(steps)
        timeline.batch_total += int(batch_total)
        timeline.largest_batch = max(timeline.largest_batch, int(self._largest_batch[seat]))
        timeline.drafts_made += int(self._drafts[0, seat])
        timeline.drafts_kept += int(self._drafts[1, seat])
        add_seconds(timeline.causes, dict(zip(_CAUSES, by_cause, strict=True)))
        self._counts[:, seat] = self._largest_batch[seat] = self._drafts[:, seat] = 0
