"""The scheduler, told that a plan may run several times over when nothing would change it."""

import dataclasses

from depthbatch.core.arrays import Flags
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.prompts import share_rows
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.steps import Report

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
        return min(self._admission.window_closes, *(queue.times_out for queue in self._ranked))

    def steady_steps(self) -> int:
        """How often the last plan may run in a row, if no request comes or ends meanwhile."""
        pending, seating = self._pending[-1], self._seating
        batch = pending.batch
        if any(not added for _, added, _ in batch.followers):
            return 1  # a lower priority is saving up for its turn
        if any(chunk.end and not chunk.seq.unplanned for chunk in pending.chunks):
            return 1  # a prompt has become a stream
        is_full = batch.work.rows == self._layout.rows
        sits_out = len(batch.decodes) + len(seating.prefilling) < self.running
        highest = self._ranked[0].workload.priority
        timed = bool(batch.followers) or batch.lead != highest
        for queue in self._ranked:
            timed |= bool(queue.seated and queue.workload.max_step_ms)
            timed |= bool(queue.line) and len(queue.seated) < self.running
            leads = queue.workload.priority == highest
            if leads and sits_out and queue.seated and self._leaves_out(queue.seats, batch):
                return 1  # they take turns, and their gaps matter
        self._rationed = timed or sits_out
        most = _RATIONED_STEPS if self._rationed else _ANY_NUMBER
        if not seating.prefilling:
            return most
        if not pending.chunks:
            waits_for_decodes = self._layout.loops > 1 and not self._coda.refills
            return 1 if waits_for_decodes else most
        return min(most, 1 + self._chunk_steps(is_full))

    def reconcile_steps(self, report: Report, codas: int) -> None:
        pending = self._pending[-1]
        for index, chunk in enumerate(pending.chunks if report.steps > 1 else ()):
            seq, end = chunk.seq, chunk.end
            for _ in range(report.steps - 1):
                seq.chunk = chunk.work.prompt_rows
                end = self._advance(chunk._replace(end=0)).end or end
            pending.chunks[index] = chunk._replace(end=end)
        for _ in range(report.steps - 1 if self._rationed else 0):
            self._charge(pending.batch)
        self._codas = codas
        self.reconcile(report)

    def _leaves_out(self, seats: Flags, batch: Batch) -> bool:
        return bool((seats & self._seating.generating).sum() > seats[batch.decodes].sum())

    def _chunk_steps(self, is_full: bool) -> int:
        """How many more steps the prompts keep their present shares."""
        chunks, seqs = self._pending[-1].chunks, list(self._seating.prefilling.values())
        sizes = {chunk.seq: chunk.work.prompt_rows for chunk in chunks}
        depth, loop = chunks[0].seq.request.depth, chunks[0].seq.chunk_loop
        for seq in sizes:
            resumed = len(seq.tokens) > len(seq.request.prompt)
            if (seq.request.depth, seq.chunk_loop) != (depth, loop) or (resumed and depth > 1):
                return 0
        left = (depth - loop) % depth
        if not (is_full or self._rationed):
            return left if len(seqs) == len(chunks) else 0
        whole = min((seq.unplanned - seq.chunk) // size for seq, size in sizes.items())
        if whole and len(seqs) > 1:
            if self._rationed:
                seqs = [
                    seq for seq in seqs if seq.request.workload == chunks[0].seq.request.workload
                ]
            shares = share_rows(seqs, sum(sizes.values()))
            whole *= sizes == {seq: share for seq, share in shares.items() if share}
        return left + whole * depth

    def _learn(self, batch: Batch, report: Report) -> None:
        core, outer = report.core_seconds, report.outer_seconds
        if self.learns_costs:
            self.costs.observe(batch.work, (core + outer) / report.steps)
        if not batch.chunks and self._layout.loops > 1:
            core, outer = core / report.steps, outer / max(1, self._codas)
            self._coda.observe(dataclasses.replace(report, core_seconds=core, outer_seconds=outer))
