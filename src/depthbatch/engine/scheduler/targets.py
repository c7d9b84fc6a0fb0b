"""What workloads' latency targets allow a step, and how their requests fare."""

import itertools
import math
import operator

import numpy as np

from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.protocol import Gaps
from depthbatch.core.timings import milliseconds
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.sequence import Sequence

_LATE_SHARE = 0.003  # of the steps that are sized for a target, those that may pass it
_ROOMY = 2.0  # the time left, over the time needed
_DEADLINE = operator.attrgetter("deadline")
_MARGIN_STEP = 1.04
_LEAST_MARGIN, _MOST_MARGIN = 1.1, 2.0


class Targets:
    def __init__(self, seats: int, costs: StepCosts) -> None:
        self._costs = costs
        self._margin = 1.4  # for what the costs leave out: the host, and other processes
        self._wanted = np.full(seats, np.inf)  # by seat, as are the next three
        self._last, self._longest = np.full(seats, np.nan), np.zeros(seats)
        self._late = np.zeros(seats, np.int64)
        self._watched = 0

    def longest_step(self, queues: list[WorkloadQueue]) -> float:
        """In predicted seconds, while they have streams. A token takes a step for each loop."""
        limits = (
            target / 1000 / max(seq.request.depth for seq in queue.seated)
            for queue in queues
            if (target := queue.workload.target_gap_ms)
        )
        return min(limits, default=math.inf) / self._margin

    def observe(self, predicted: float, seconds: float) -> None:
        """Learn from a step that `longest_step` sized. The margin follows a high quantile."""
        is_late = seconds > predicted * self._margin
        moved = self._margin * _MARGIN_STEP ** (is_late - _LATE_SHARE)
        self._margin = min(max(moved, _LEAST_MARGIN), _MOST_MARGIN)

    def timely(self, seqs: list[Sequence], now: float, speed: float) -> dict[Sequence, float]:
        """The prompts that can meet their deadlines, in the order in which to run them.

        Each has its slack: its time left, over the time that it and those before it need. They get
        the share `speed` of the engine.
        """
        needs: dict[Sequence, float] = {}
        total = 0.0
        # Moore and Hodgson's rule leaves the fewest late: by deadline, giving up the longest.
        for seq in sorted((s for s in seqs if now < s.deadline < math.inf), key=_DEADLINE):
            work = Work().with_prompt(seq.unplanned, seq.cursor)
            needs[seq] = self._costs.predict(work) * seq.request.depth / speed
            total += needs[seq]
            if now + total > seq.deadline:
                total -= needs.pop(max(needs, key=needs.__getitem__))
        order = list(needs)
        # With time to spare, nobody need wait for long ones.
        if order and now + _ROOMY * total <= order[0].deadline:
            order.sort(key=needs.__getitem__)
        ends = itertools.accumulate(needs[seq] for seq in order)
        return {seq: (seq.deadline - now) / end for seq, end in zip(order, ends, strict=True)}

    def sit(self, seq: Sequence, target_gap_ms: float | None) -> None:
        if target_gap_ms:
            seat, gaps = seq.seat, seq.gaps or Gaps()
            self._wanted[seat], self._last[seat] = target_gap_ms / 1000, seq.last_token_at
            self._longest[seat], self._late[seat] = gaps.longest_ms / 1000, gaps.late
            self._watched += 1

    def count(self, seats: Ints, now: float) -> Floats | None:
        """These seats have each been given a token. Gives each one's gap if it was late, or 0."""
        if not self._watched:
            return None
        gaps = now - self._last[seats]
        is_late = gaps > self._wanted[seats]
        self._longest[seats] = np.fmax(self._longest[seats], gaps)
        self._late[seats] += is_late
        self._last[seats] = now
        return np.where(is_late, gaps, 0)

    def stand(self, seq: Sequence) -> None:
        if self._wanted[seat := seq.seat] < math.inf:
            seq.gaps = Gaps(milliseconds(float(self._longest[seat])), int(self._late[seat]))
            seq.last_token_at, self._wanted[seat] = float(self._last[seat]), math.inf
            self._watched -= 1
