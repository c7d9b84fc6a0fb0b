"""The scheduler, told that a plan may run several times over when nothing would change it."""

import dataclasses
import math

import numpy as np

from depthbatch.core.arrays import Flags
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.prompts import share_rows
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.steps import Report

_ANY_NUMBER = 1 << 30
# A step that is rationed by time changes a little each time, so repeating it is not exact.
_RATIONED_STEPS = 8


class RepeatingScheduler(Scheduler):
    """Every decision is the scheduler's own. This only spares it from making one again."""

    steady_steps = 1  # how often the last plan may run in a row, if no request comes or ends
    _codas = 0
    _rationed = False

    @property
    def next_deadline(self) -> float:
        """When a window closes or a request times out, whether or not steps are running."""
        due = min(self._admission.window_closes, *(queue.times_out for queue in self._ranked))
        can_stop = self._pending and self._pending[-1].plan.should_stop
        return min(due, self._step_in_at) if can_stop else due

    def reconcile_steps(self, report: Report, codas: int) -> None:
        pending, extra = self._pending[-1], report.steps - 1
        # One of the steps is booked by the scheduler: the first, or the last if it could stop.
        for index, chunk in enumerate(pending.chunks if extra else ()):
            seq, end = chunk.seq, chunk.end
            for _ in range(extra):
                seq.chunk = chunk.work.prompt_rows
                end = self._advance(chunk._replace(end=0)).end or end
            if pending.plan.should_stop:
                seq.chunk = chunk.work.prompt_rows
            pending.chunks[index] = chunk._replace(end=end)
        for _ in range(extra if self._rationed else 0):
            super()._charge(pending.batch)
        if extra and pending.batch.is_for_target:  # or it would be taken for one very late step
            pending.batch.is_for_target = False
            seconds = (self._clock() - pending.time) / report.steps
            for _ in range(report.steps):
                self._targets.observe(pending.batch.seconds(self.costs), seconds)
        self._codas = codas
        self.reconcile(report)

    def _charge(self, batch: Batch) -> None:
        """By now the batch is chosen, and its chunks have not yet advanced."""
        super()._charge(batch)
        self.steady_steps = self._count_steady_steps(batch)

    def _count_steady_steps(self, batch: Batch) -> int:
        seating = self._seating
        if any(not added for _, added, _ in batch.followers):
            return 1  # a lower priority is saving up for its turn
        if batch.stops or (len(self._parked) and np.isin(batch.decodes, self._parked).any()):
            return 1  # only part of a loop is run
        sits_out = len(batch.decodes) + len(seating.prefilling) < self.running
        highest = self._ranked[0].workload.priority
        timed = bool(batch.followers) or batch.lead != highest
        is_full = batch.work.rows == self._layout.rows
        # Prompts are paced beside streams, and ordered by the time to their deadlines.
        timed |= bool(len(batch.decodes) and seating.prefilling and not is_full)
        timed |= any(seq.deadline < math.inf for seq in seating.prefilling.values())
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
        if not batch.chunks:
            waits_for_decodes = self._layout.loops > 1 and not self._coda.refills
            return 1 if waits_for_decodes else most
        return min(most, self._chunk_steps(batch.chunks, is_full))

    def _leaves_out(self, seats: Flags, batch: Batch) -> bool:
        return bool((seats & self._seating.generating).sum() > seats[batch.decodes].sum())

    def _chunk_steps(self, chunks: list[Sequence], is_full: bool) -> int:
        """For how many steps the prompts keep their present shares."""
        seqs = list(self._seating.prefilling.values())
        depth, loop = chunks[0].request.depth, chunks[0].chunk_loop
        for seq in chunks:
            resumed = len(seq.tokens) > len(seq.request.prompt)
            if (seq.request.depth, seq.chunk_loop, seq.chunk_sublayer) != (depth, loop, 0):
                return 1
            if resumed and depth > 1:
                return 1
        left = depth - loop
        if not (is_full or self._rationed):
            return left if len(seqs) == len(chunks) else 1
        if loop and self._rationed:
            return left  # these chunks were cut for another step
        sizes = {seq: seq.chunk for seq in chunks}
        whole = min(seq.longest_chunk // seq.chunk - 1 for seq in chunks)
        if whole and len(seqs) > 1:
            if self._rationed:
                seqs = [seq for seq in seqs if seq.request.workload == chunks[0].request.workload]
            whole *= all(seq.deadline == math.inf for seq in seqs)  # or time may reorder them
            shares = share_rows(seqs, sum(sizes.values()))
            whole *= sizes == {seq: share for seq, share in shares.items() if share}
            # The shortest goes first, and one with a larger share may become that.
            shortest = min(seqs, key=lambda seq: seq.unplanned)
            for seq in chunks:
                if (gain := seq.chunk - sizes.get(shortest, 0)) > 0:
                    whole = min(whole, max(0, seq.unplanned - shortest.unplanned - 1) // gain)
        return left + whole * depth

    def _learn(self, batch: Batch, report: Report) -> None:
        core, outer = report.core_seconds, report.outer_seconds
        self.costs.observe(batch.work, (core + outer) / report.steps)
        if not batch.chunks and self._layout.loops > 1:
            core, outer = core / report.steps, outer / max(1, self._codas)
            self._coda.observe(dataclasses.replace(report, core_seconds=core, outer_seconds=outer))
