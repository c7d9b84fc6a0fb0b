"""One workload's requests in the scheduler: its queue, its window and its seats."""

import math
from collections import Counter, OrderedDict

import numpy as np

from depthbatch.core.options import Policy
from depthbatch.core.workloads import Workload, timeout_at
from depthbatch.engine.scheduler.overload import Overload
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.scheduler.waiting import WaitingLine
from depthbatch.observe.slowdown import Slowdown
from depthbatch.observe.waits import WaitClock

_WINDOW_SHARE = 0.25  # of a target for the first token, at most


class WorkloadQueue:
    def __init__(
        self, name: str, workload: Workload, policy: Policy, seats: int, slowdown: Slowdown
    ) -> None:
        self.name, self.workload = name, workload
        self.is_named = True  # until a reload drops it
        self.line = WaitingLine()
        self.seated: dict[Sequence, None] = {}
        self.seats = np.zeros(seats, np.bool_)
        self.parents = np.zeros(seats, np.int64)  # by seat: the request that a choice belongs to
        self.unstarted: OrderedDict[Sequence, None] = OrderedDict()  # seated or not, oldest first
        self.clock = WaitClock()
        self.overload = Overload()
        self.waiting_choices: Counter[int] = Counter()  # by parent
        self.seated_choices: Counter[int] = Counter()
        self.credit = 0.0  # seconds of its minimum share that were too few to run anything
        self.put_off = 0.0  # seconds of it that were left for after a higher priority's prompt
        self.owed = 0.0  # these two are kept by `MinShares`
        self.protected: dict[Sequence, float] = {}
        self._slowdown = slowdown
        self._policy = policy
        self._last_arrival = -math.inf

    @property
    def limit(self) -> int:
        if self._policy == "none":
            return 1
        return min(self.workload.max_batch_size or len(self.seats), len(self.seats))

    @property
    def window_closes(self) -> float:
        """When those in line may go. A full batch need not wait."""
        if len(self.line) >= self.limit - len(self.seated) or self.line.oldest.timeline.preemptions:
            return -math.inf
        return self.line.oldest.held_until

    @property
    def has_gathered(self) -> bool:
        """Whether those in line are there for a window's sake, and not for lack of room."""
        oldest = self.line.oldest
        was_held = oldest.held_until > oldest.timeline.arrived and not oldest.timeline.preemptions
        return was_held and self.clock.cause in ("window", "step")

    @property
    def times_out(self) -> float:
        if not self.unstarted:
            return math.inf
        return timeout_at(self.workload, next(iter(self.unstarted)).timeline.arrived)

    def longest_wait(self, now: float) -> float:
        return now - next(iter(self.unstarted)).held_until if self.unstarted else 0.0

    def arrive(self, seq: Sequence, now: float) -> None:
        timeline, arrived = seq.timeline, seq.timeline.arrived
        seq.held_until = arrived + self._window(arrived)
        seq.deadline = arrived + (self.workload.target_ttft_ms or math.inf) / 1000
        if not self.line:
            self.clock.set_cause("step", now)
        lost = min(now - arrived, self._slowdown.lost_since(arrived))
        timeline.add("machine", lost)
        # Until now the engine was in a step, which matters only if nothing else was in the way.
        cause = self.clock.cause
        timeline.add("step" if cause in ("window", "schema") else cause, now - arrived - lost)
        self._last_arrival = max(self._last_arrival, arrived)
        self.unstarted[seq] = None
        self.enter_line(seq, now)

    def enter_line(self, seq: Sequence, now: float, first: bool = False) -> None:
        self.line.add(seq, first)
        self.waiting_choices[seq.parent] += 1
        seq.clock_reading, seq.lost_reading = self.clock.read(now, seq.parent), self._slowdown.lost

    def leave_line(self, seq: Sequence, now: float, served: bool) -> None:
        self.line.remove(seq, served)
        waited = self.clock.read(now, seq.parent)
        waited.subtract(seq.clock_reading)
        if seq.request.grammar is None:  # the clock is shared, and it waited for no compile
            waited["cause", "step"] += waited.pop(("cause", "schema"), 0)
        seq.timeline.add_wait(waited, self._slowdown.lost - seq.lost_reading)
        if not _count_down(self.waiting_choices, seq.parent):
            self.clock.forget(seq.parent)

    def sit(self, seq: Sequence) -> None:
        self.seated[seq] = None
        self.seats[seq.seat] = True
        self.parents[seq.seat] = seq.parent
        self.seated_choices[seq.parent] += 1
        self.line.seats_held[seq.request.owner] += 1

    def stand(self, seq: Sequence) -> None:
        del self.seated[seq]
        self.seats[seq.seat] = False
        _count_down(self.seated_choices, seq.parent)
        self.line.seats_held[seq.request.owner] -= 1
        self.protected.pop(seq, None)
        if not self.seated:
            self.credit = 0.0

    def _window(self, arrived: float) -> float:
        workload = self.workload
        if self._policy == "static":
            return workload.static_wait_ms / 1000
        window = (
            min(workload.window_ms, _WINDOW_SHARE * (workload.target_ttft_ms or math.inf)) / 1000
        )
        # Company is likely if another request came just now, and is still here.
        likely = bool(self.line or self.seated) and 0 < arrived - self._last_arrival <= window
        return window if likely or not workload.adaptive_window else 0.0


def _count_down(counts: Counter[int], key: int) -> int:
    counts[key] -= 1
    return counts[key] or counts.pop(key)
