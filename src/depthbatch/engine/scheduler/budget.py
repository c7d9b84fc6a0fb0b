"""Divides a step among priorities: the highest takes what it needs, the others what is spare."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from depthbatch.core.arrays import NO_INTS, Ints
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.prompts import share_rows
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.seating import Seating
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.steps import Layout

# How long a step may be while a higher priority could arrive, in steps of one row. By then a step
# is bound by arithmetic, so a longer one would gain little.
_YIELD_STEPS = 4
_DECODES_SHARE = 0.75  # of a limited step, while prompts wait for it too


@dataclass
class Batch:
    decodes: Ints = field(default_factory=lambda: NO_INTS)  # seats that decode
    chunks: list[Sequence] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    lead: int | None = None  # the highest priority in it
    # For each priority after the first: its queues, the seconds that it adds, and its credit after.
    followers: list[tuple[list[WorkloadQueue], float, float]] = field(default_factory=list)
    repeats: bool = False  # the batch before it


class Budget:
    def __init__(self, layout: Layout, seating: Seating, costs: StepCosts) -> None:
        self._layout, self._seating, self._costs = layout, seating, costs
        self._last_run = np.zeros(layout.seats, np.int64)
        self._steps = 0
        self._steady, self._steady_at = Batch(), -1  # and `seating.changes` by then

    def divide(self, queues: list[WorkloadQueue], may_open_chunks: bool) -> Batch:
        """`queues` are all of them, highest priority first."""
        seating, last = self._seating, self._steady
        if self._steady_at == seating.changes:
            context = int(seating.lengths.take(last.decodes).sum())
            work = Work(len(last.decodes), 0, context)
            return Batch(last.decodes, [], work, last.lead, repeats=True)
        batch = self._divide(queues, may_open_chunks)
        # If all decode and no step has a time limit, so it stays until somebody comes or goes.
        highest = next(queue for queue in queues if queue.is_named or queue.seated)
        limits = (self._longest_step(queue, highest) for queue in queues if queue.seated)
        if len(batch.decodes) == len(seating.seqs) and min(limits, default=0) == math.inf:
            self._steady, self._steady_at = batch, seating.changes
        return batch

    def _divide(self, queues: list[WorkloadQueue], may_open_chunks: bool) -> Batch:
        batch, predict = Batch(), self._costs.predict
        limit = math.inf
        active = [queue for queue in queues if queue.seated]
        highest = next(queue for queue in queues if queue.is_named or queue.seated)
        groups = itertools.groupby(active, lambda queue: queue.workload.priority)
        tiers = [list(tier) for _, tier in groups]
        for tier in tiers[1:]:
            if catching_up := self._catch_up(tier, may_open_chunks):
                catching_up.lead = active[0].workload.priority
                return catching_up
        for tier in tiers:
            priority = tier[0].workload.priority
            own_limit = min(self._longest_step(queue, highest) for queue in tier)
            if batch.lead is None:
                self._fill(batch, tier, own_limit, may_open_chunks, len(tier) == len(active))
                batch.lead = priority if batch.work.rows else None
                if len(tier) == len(active):
                    break
                limit = max(own_limit, predict(batch.work))
            else:
                before = predict(batch.work)
                share = min(0.9, sum(queue.workload.min_share for queue in tier))
                owed = tier[0].credit + before * share / (1 - share)
                allowed = max(min(limit, own_limit), before + owed)
                self._fill(batch, tier, allowed, may_open_chunks, False)
                added = predict(batch.work) - before
                credit = max(0.0, owed - added)
                if added and batch.work.rows < self._layout.rows:
                    # Saving for more than the next row would let it stall a chat in one long step.
                    credit = min(credit, predict(Work(1)) / 4)
                batch.followers.append((tier, added, credit))
                if not added:
                    continue
            if batch.work.rows:
                slowdown = min(queue.workload.max_slowdown for queue in tier)
                # Prompts leave no rows free, so stretching their part would gain nothing.
                decoding = predict(Work(batch.work.decodes or 1, 0, batch.work.decode_context))
                limit = min(limit, predict(batch.work) + (slowdown - 1) * decoding)
        return batch

    def charge(self, batch: Batch, queues: list[WorkloadQueue]) -> None:
        """Note who has had a turn, for a batch that is going to run."""
        self._steps += 1
        self._last_run[batch.decodes] = self._steps
        for queue in queues:
            if queue.workload.priority == batch.lead:
                queue.credit = 0.0
        for tier, _, credit in batch.followers:
            tier[0].credit = credit

    def _catch_up(self, tier: list[WorkloadQueue], may_open_chunks: bool) -> Batch | None:
        """A step of its own for a priority whose share has piled up, since no rows were left."""
        credit, batch = tier[0].credit, Batch()
        if credit < _YIELD_STEPS * self._costs.predict(Work(1)):
            return None
        self._fill(batch, tier, credit, may_open_chunks, False)
        seconds = self._costs.predict(batch.work)
        batch.followers.append((tier, seconds, max(0.0, credit - seconds)))
        return batch if batch.work.rows else None

    def _longest_step(self, queue: WorkloadQueue, highest: WorkloadQueue) -> float:
        if queue.workload.max_step_ms:
            return queue.workload.max_step_ms / 1000
        if queue.workload.priority == highest.workload.priority:
            return math.inf
        return _YIELD_STEPS * self._costs.predict(Work(1))

    def _fill(
        self,
        batch: Batch,
        tier: list[WorkloadQueue],
        seconds: float,
        may_open_chunks: bool,
        alone: bool,
    ) -> None:
        seating, leads = self._seating, batch.lead is None
        generating, seqs = seating.generating, list(seating.prefilling.values())
        if not alone:
            seats = np.logical_or.reduce([queue.seats for queue in tier])
            generating, seqs = generating & seats, [seq for seq in seqs if seats[seq.seat]]

        # A chunk keeps its size through its loops. If it doesn't fit, its tier saves up for it.
        for seq in seqs:
            if seq.chunk_loop:
                work = batch.work.with_prompt(seq.chunk, seq.cursor)
                is_first = leads and not batch.chunks
                if work.rows > self._layout.rows or (
                    not is_first and seconds < self._costs.predict(work)
                ):
                    return
                batch.work = work
                batch.chunks.append(seq)
        seconds_for_decodes = seconds
        if seconds < math.inf and may_open_chunks and not all(seq.chunk_loop for seq in seqs):
            before = self._costs.predict(batch.work)
            seconds_for_decodes = before + _DECODES_SHARE * (seconds - before)
        self._add_decodes(batch, generating.nonzero()[0], seconds_for_decodes, leads)
        if seqs and may_open_chunks:
            self._open_chunks(batch, seqs, seconds, leads)

    def _add_decodes(self, batch: Batch, seats: Ints, seconds: float, leads: bool) -> None:
        count, lengths = min(len(seats), self._layout.rows - batch.work.rows), self._seating.lengths
        if count < len(seats) or seconds < math.inf:
            seats = seats[self._last_run[seats].argsort(kind="stable")[:count]]
            count = self._costs.most_decodes(batch.work, lengths[seats].cumsum().tolist(), seconds)
            seats = seats[: max(count, leads)]
        batch.work = batch.work.with_decodes(len(seats), int(lengths[seats].sum()))
        batch.decodes = np.append(batch.decodes, seats) if len(batch.decodes) else seats

    def _open_chunks(self, batch: Batch, seqs: list[Sequence], seconds: float, leads: bool) -> None:
        seating = self._seating
        in_flight = sum(seq.chunk for seq in seqs if seq.chunk_loop)
        places = self._layout.hidden_states - self._layout.seats - self._layout.rows
        places -= sum(seq.chunk for seq in seating.prefilling.values() if seq.chunk_loop)
        places -= sum(seq.chunk for seq in batch.chunks if not seq.chunk_loop)
        free = min(self._layout.rows - batch.work.rows, places)
        if free > 0 and seconds < math.inf:
            farthest = max(seq.cursor for seq in share_rows(seqs, free + in_flight))
            affordable = self._costs.most_prompt_rows(batch.work, farthest, free, seconds)
            least = max(sum(seq.starts_at_once for seq in seqs), not batch.work.rows) * leads
            free = max(affordable, min(least, free))
        if free <= 0:
            return
        # Those mid-chunk get a share too, or a chunk that ends out of turn would retake every row.
        for seq, share in share_rows(seqs, free + in_flight).items():
            if free > 0 and share and not seq.chunk_loop:
                if not seq.joined:
                    seating.match_prefix(seq)  # others may have computed more of it by now
                seq.chunk = min(share, free, seq.longest_chunk)
                free -= seq.chunk
                batch.work = batch.work.with_prompt(seq.chunk, seq.cursor)
                batch.chunks.append(seq)
        for seq in seqs:
            seq.starts_at_once = False
