"""The scheduler, told that a plan may run several times over when nothing would change it."""

import dataclasses

from depthbatch.arrays import Flags
from depthbatch.scheduler.budget import Batch
from depthbatch.scheduler.prompts import share_rows
from depthbatch.scheduler.scheduler import Scheduler
from depthbatch.steps import Report

_ANY_NUMBER = 1 << 30
# A step that is rationed by time changes a little each time, so repeating it is not exact.
_RATIONED_STEPS = 8


class RepeatingScheduler(Scheduler):
    """Every decision is the scheduler's own. This only spares it from making one again."""

    learns_costs = True
    _codas = 0
    _rationed = False

    @property
    def next_deadline(self) -> float:
        """When a window closes or a request times out, whether or not steps are running."""
        return min(self._admission.window_closes, *(lane.times_out for lane in self._ranked))

    def steady_steps(self) -> int:
        """How often the last plan may run in a row, if no request comes or ends meanwhile."""
        pending, seating = self._pending[-1], self._seating
        batch = pending.batch
        if any(not added for _, added, _ in batch.followers):
            return 1  # a lower priority is saving up for its turn
        if any(span.end and not span.job.unplanned for span in pending.spans):
            return 1  # a prompt has become a stream
        is_full = batch.work.rows == self._layout.rows
        sits_out = len(batch.streams) + len(seating.prefilling) < self.running
        highest = self._ranked[0].workload.priority
        timed = bool(batch.followers) or batch.lead != highest
        for lane in self._ranked:
            timed |= bool(lane.seated and lane.workload.max_step_ms)
            timed |= bool(lane.line) and len(lane.seated) < self.running
            leads = lane.workload.priority == highest
            if leads and sits_out and lane.seated and self._leaves_out(lane.seats, batch):
                return 1  # they take turns, and their gaps matter
        self._rationed = timed or sits_out
        most = _RATIONED_STEPS if self._rationed else _ANY_NUMBER
        if not seating.prefilling:
            return most
        if not pending.spans:
            waits_for_streams = self._layout.loops > 1 and not self._coda.refills
            return 1 if waits_for_streams else most
        return min(most, 1 + self._span_steps(is_full))

    def reconcile_steps(self, report: Report, codas: int) -> None:
        pending = self._pending[-1]
        for index, span in enumerate(pending.spans if report.steps > 1 else ()):
            job, end = span.job, span.end
            for _ in range(report.steps - 1):
                job.span = span.work.prompt_rows
                end = self._advance(job).end or end
            pending.spans[index] = span._replace(end=end)
        for _ in range(report.steps - 1 if self._rationed else 0):
            self._charge(pending.batch)
        self._codas = codas
        self.reconcile(report)

    def _leaves_out(self, seats: Flags, batch: Batch) -> bool:
        return bool((seats & self._seating.generating).sum() > seats[batch.streams].sum())

    def _span_steps(self, is_full: bool) -> int:
        """How many more steps the prompts keep their present shares."""
        spans, jobs = self._pending[-1].spans, list(self._seating.prefilling.values())
        sizes = {span.job: span.work.prompt_rows for span in spans}
        depth, loop = spans[0].job.request.depth, spans[0].job.span_loop
        for job in sizes:
            resumed = len(job.tokens) > len(job.request.prompt)
            if (job.request.depth, job.span_loop) != (depth, loop) or (resumed and depth > 1):
                return 0
        left = (depth - loop) % depth
        if not (is_full or self._rationed):
            return left if len(jobs) == len(spans) else 0
        whole = min((job.unplanned - job.span) // size for job, size in sizes.items())
        if whole and len(jobs) > 1:
            if self._rationed:
                jobs = [
                    job for job in jobs if job.request.workload == spans[0].job.request.workload
                ]
            shares = share_rows(jobs, sum(sizes.values()))
            whole *= sizes == {job: share for job, share in shares.items() if share}
        return left + whole * depth

    def _learn(self, batch: Batch, report: Report) -> None:
        core, outer = report.core_seconds, report.outer_seconds
        if self.learns_costs:
            self.costs.observe(batch.work, (core + outer) / report.steps)
        if not batch.spans and self._layout.loops > 1:
            core, outer = core / report.steps, outer / max(1, self._codas)
            self._coda.observe(dataclasses.replace(report, core_seconds=core, outer_seconds=outer))
