"""The scheduler for a runner that both reports late and parks rows: the GPU's."""

from collections.abc import Callable

from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.steps import Plan


class RunAheadScheduler(Scheduler):
    """It plans the next step as soon as the one before can no longer stop, and so keeps the device
    busy. Until then, it is not known where that step's chunks will be."""

    def plan(self, should_stop: Callable[[], bool] | None = None) -> Plan | None:
        if self._pending and (last := self._pending[-1]).plan.should_stop:
            if not last.plan.goes_through:
                return None
            last.plan.should_stop = None
            last.chunks[:] = [c if c.seq in last.aborted else self._advance(c) for c in last.chunks]
        return super().plan(should_stop)
