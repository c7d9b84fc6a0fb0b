"""When tokens that have left the core go through the coda, and their places are refilled."""

import math
from collections import Counter

from depthbatch.core.options import Policy
from depthbatch.core.protocol import Request
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.means import Mean
from depthbatch.engine.steps import CodaRule, Report

_VARIED = 0  # in place of a depth, for requests whose tokens exit where they will


class CodaPlanner:
    def __init__(self, policy: Policy, replays_depths: bool, costs: StepCosts) -> None:
        self._costs = costs
        self.refills = policy == "depth"
        self._replays_depths = replays_depths
        self._running: Counter[int] = Counter()
        self._core_seconds, self._outer_seconds, self._depth = Mean(), Mean(), Mean()

    def count(self, request: Request, change: int) -> None:
        depth = _VARIED if request.exit_rule or self._replays_depths else request.depth
        self._running[depth] += change
        if not self._running[depth]:
            del self._running[depth]

    def observe(self, report: Report) -> None:
        """Learn from a step that carried no prompt."""
        self._core_seconds.add(report.core_seconds, 1)
        # A prelude runs in the step after the coda that it belongs with.
        self._outer_seconds.add(report.outer_seconds, report.tokens is not None)
        if report.tokens:
            self._depth.add(int(report.tokens.depths.sum()), len(report.tokens.depths))

    def rule(self, batch: Batch) -> CodaRule:
        if not self.refills:
            return CodaRule(len(batch.decodes) + 1, math.inf, refill=False)
        if batch.is_for_target:  # its steps are sized for a token that never waits
            return CodaRule(1, 0, refill=True)
        decodes = len(batch.decodes) - batch.lower_decodes  # nobody waits for a lower priority
        if len(self._running) == 1 and _VARIED not in self._running:
            # At one depth, a stream that waits once for the majority stays in step for good.
            return CodaRule(decodes // 2 + 1, next(iter(self._running)) - 1, refill=True)
        core, outer, depth = self._core_seconds.value, self._outer_seconds.value, self._depth.value
        if not (core and depth):
            return CodaRule(1, 0, refill=True)
        # Gathering m of n decodes costs a token (d + (m - 1) d / 2n) C / n + F / m, for a loop
        # that costs C, a prelude and coda that cost F, and mean depth d. This m makes it least.
        best = decodes * math.sqrt(2 * outer / (core * depth))
        # Past the rows that are nearly free, a larger batch is no cheaper for each.
        free = self._costs.most_decodes(Work(), [0] * decodes, 2 * self._costs.predict(Work(1)))
        min_batch = max(1, min(free, round(best)))
        # Twice the time that the rest of such a batch takes to gather.
        return CodaRule(min_batch, 2 * (min_batch - 1) * depth / max(1, decodes), refill=True)
