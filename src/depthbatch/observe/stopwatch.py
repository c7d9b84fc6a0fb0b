"""Adds up each request's time in steps, with a few array operations a step."""

from dataclasses import dataclass, field

import numpy as np

from depthbatch.core.arrays import Flags, Floats, Ints
from depthbatch.core.timings import BatchSize, Delays, Drafts, Explanation, Timings, milliseconds
from depthbatch.observe.waits import Cause, Reading

# What a running sequence's time can go to. "repeat" stands for the reason of its last preemption.
STEP_CAUSES = (
    *("own_reply", "own_prompt", "repeat", "own_choices", "priority", "step", "machine"),
    *("neighbours", "prompts", "neighbours.ahead", "prompts.ahead"),
    *("neighbours.lower", "prompts.lower", "other_model"),
)
_HELD = "places", "places.workload", "cache", "priority", "batch", "own_choices"
_MACHINE, _OTHER_MODEL, _REPEAT = map(STEP_CAUSES.index, ("machine", "other_model", "repeat"))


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
    preempted_for: Cause | None = None
    causes: dict[str, float] = field(default_factory=dict)  # seconds
    before_first_token: dict[str, float] | None = None  # the part of `causes` until then
    in_late_gaps: dict[str, float] = field(default_factory=dict)
    holders: Reading = field(default_factory=Reading)

    def add(self, cause: str, seconds: float) -> None:
        if seconds > 0:
            self.causes[cause] = self.causes.get(cause, 0.0) + seconds

    def add_wait(self, waited: Reading, lost: float) -> None:
        """Of this time in the queue, `lost` seconds were the machine's, unless a window held it."""
        causes = {name: seconds for (kind, name), seconds in waited.items() if kind == "cause"}
        if not self.preempted_for:
            self.add("window", causes.pop("window", 0.0))
        total = sum(causes.values())
        slow = min(1.0, lost / total) if total > 0 else 0.0
        self.add("machine", total * slow)
        for name, seconds in causes.items():
            self.add(self.preempted_for or name, seconds * (1 - slow))
        if not self.preempted_for:
            for key, seconds in waited.items():
                if key[0] != "cause":
                    self.holders[key] += seconds
            self.holders["cause", ""] += sum(causes.get(name, 0.0) for name in _HELD)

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

    def explanation(self) -> Explanation:
        """Each cause was timed by itself. None is what the others leave of the total."""
        reasons = {name: seconds for name, seconds in self.causes.items() if "." in name}
        held = {name: t for (kind, name), t in self.holders.items() if kind == "share" and t > 1e-9}
        waited, total = self.holders["cause", ""], sum(held.values())
        seats = {name: round(self.holders["seats", name] / waited) for name in held if waited}
        return Explanation(
            _without_reasons(self.causes),
            _in_milliseconds(reasons),
            {name: count for name, count in seats.items() if count},
            {name: round(seconds / total, 4) for name, seconds in held.items()},
        )

    def delays(self) -> Delays:
        before = self.causes if self.before_first_token is None else self.before_first_token
        return Delays(_without_reasons(before), _without_reasons(self.in_late_gaps))

    def plus(self, amounts: dict[str, float], in_steps: Floats) -> dict[str, float]:
        """`amounts`, with the seconds of each of `STEP_CAUSES` added."""
        total = dict(amounts)
        for name, seconds in zip(STEP_CAUSES, in_steps.tolist(), strict=True):
            if seconds > 0 and (cause := self.preempted_for if name == "repeat" else name):
                total[cause] = total.get(cause, 0.0) + seconds
        return total


def _without_reasons(amounts: dict[str, float]) -> dict[str, float]:
    causes: dict[str, float] = {}
    for name, seconds in amounts.items():
        cause = name.partition(".")[0]
        causes[cause] = causes.get(cause, 0.0) + seconds
    return _in_milliseconds(causes)


def _in_milliseconds(amounts: dict[str, float]) -> dict[str, float]:
    return {name: ms for name, seconds in amounts.items() if (ms := milliseconds(seconds))}


@dataclass
class _Run:
    ran: Ints
    shares: Floats
    began: float
    steps: int = 0
    lost: float = 0.0


class Stopwatch:
    """A step lasts from the report before it to its own, so steps leave no gaps."""

    def __init__(self, seats: int, now: float) -> None:
        self.now = now
        self._counted_to = np.full(seats, now)  # by seat, as are all the arrays
        self._lost_by_then = np.zeros(seats)
        self._causes = np.zeros((len(STEP_CAUSES), seats))
        self._causes_at_token, self._late_causes = np.zeros((2, *self._causes.shape))
        self._counts = np.zeros((3, seats))  # seconds in steps, steps, and their summed sizes
        self._largest_batch = np.zeros(seats)
        self._drafts = np.zeros((2, seats), np.int64)
        self._run: _Run | None = None  # steps that are not yet in the arrays

    def sit(self, seat: int, now: float, lost: float) -> None:
        self._add_run()
        self._counted_to[seat], self._lost_by_then[seat] = now, lost

    def start(self, seat: int, timeline: Timeline, planned: float, batch: int) -> None:
        """Call before counting the first step of a seat's new request."""
        self._add_run()
        start = max(planned, self.now)
        self._counts[0, seat] = self.now - start
        if timeline.started is None:
            timeline.started, timeline.first_batch = start, batch

    def count(self, ran: Ints, steps: int, now: float, lost: float, shares: Floats) -> None:
        """Steps of one batch have ended. `shares[cause, seat]` divide each seat's time.

        Steps in a row that are given the very same `shares` are added up as one, later.
        """
        if self._run is None or self._run.shares is not shares:
            self._add_run()
            self._run = _Run(ran, shares, self.now)
        self._run.steps += steps
        self._run.lost, self.now = lost, now

    def stand_aside(self, seats: list[int], seconds: float) -> None:
        """Since the last step another model has run for so long, which is no part of the next."""
        self._add_run()
        self._causes[_OTHER_MODEL, seats] += seconds
        self._counted_to[seats] += seconds
        self.now += seconds

    def came_after(self, time: float) -> Flags:
        """The seats whose time is counted from later than this."""
        self._add_run()
        return self._counted_to > time

    def _add_run(self) -> None:
        if (run := self._run) is None:
            return
        self._run, elapsed = None, self.now - self._counted_to
        slow = np.minimum(elapsed, run.lost - self._lost_by_then)
        self._causes += run.shares * (elapsed - slow)
        self._causes[_MACHINE] += slow * run.shares.any(axis=0)
        self._counted_to[:], self._lost_by_then[:] = self.now, run.lost
        # Whole rows times a mask are several times quicker than picking the seats out.
        mask, size = np.zeros(len(elapsed)), len(run.ran)
        mask[run.ran] = 1
        self._counts += (
            np.array((self.now - run.began, run.steps, run.steps * size))[:, None] * mask
        )
        np.maximum(self._largest_batch, mask * size, out=self._largest_batch)

    def count_drafts(self, by_seat: Ints) -> None:
        """Those made, then those kept."""
        self._drafts += by_seat

    def mark_first_token(self, seat: int, timeline: Timeline) -> None:
        self._add_run()
        timeline.first_token = self.now
        timeline.prefill_seconds = timeline.busy_seconds + float(self._counts[0, seat])
        if timeline.before_first_token is None:
            timeline.before_first_token = timeline.plus(timeline.causes, self._causes[:, seat])

    def mark_tokens(self, seats: Ints, late_gaps: Floats) -> None:
        """These seats have each been given a token. `late_gaps` are 0 for those in time."""
        self._add_run()
        if len(rows := late_gaps.nonzero()[0]):
            late = seats[rows]
            causes = self._causes[:, late] - self._causes_at_token[:, late]
            # Any more of the gap passed before it had this seat, and so while it was preempted.
            causes[_REPEAT] += np.maximum(0, late_gaps[rows] - causes.sum(axis=0))
            self._late_causes[:, late] += causes
        self._causes_at_token[:, seats] = self._causes[:, seats]

    def collect(self, seat: int, timeline: Timeline, now: float, lost: float) -> None:
        """Move a seat's counts to the request that leaves it."""
        self._add_run()
        seconds, steps, batch_total = self._counts[:, seat].tolist()
        timeline.busy_seconds += seconds
        timeline.steps += int(steps)
        timeline.batch_total += int(batch_total)
        timeline.largest_batch = max(timeline.largest_batch, int(self._largest_batch[seat]))
        timeline.drafts_made += int(self._drafts[0, seat])
        timeline.drafts_kept += int(self._drafts[1, seat])
        timeline.causes = timeline.plus(timeline.causes, self._causes[:, seat])
        timeline.in_late_gaps = timeline.plus(timeline.in_late_gaps, self._late_causes[:, seat])
        since_step = now - float(self._counted_to[seat])
        slow = min(since_step, lost - float(self._lost_by_then[seat]))
        timeline.add("machine", slow)
        timeline.add("step", since_step - slow)
        self._causes[:, seat] = self._counts[:, seat] = 0
        self._causes_at_token[:, seat] = self._late_causes[:, seat] = 0
        self._largest_batch[seat] = self._drafts[:, seat] = 0
