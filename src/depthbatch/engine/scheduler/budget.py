"""Divides a step among priorities: the highest takes what it needs, the others what is spare."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import NO_INTS, Ints
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.prompts import share_rows
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.seating import Seating
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.scheduler.targets import Targets
from depthbatch.engine.steps import Layout

# How long a step may be if a higher priority could arrive and not step in, in steps of one row. By
# then a step is bound by arithmetic, so a longer one would gain little.
_YIELD_STEPS = 4
_PUT_OFF_STEPS = 4  # how much of a minimum share may wait for a prompt, likewise
_SAVING_STEPS = 4
_DECODES_SHARE = 0.75  # of a limited step, while prompts wait for it too
_PROMPT_STRETCH = 3.4  # how many times longer prompts may make the steps of streams beside them
_LEAST_STRETCH = 1.25  # which they may always, so that they end even if streams miss their target
_URGENT_SLACK = 1.5  # with less, a prompt that has a target goes at full speed
_LAYERED_GAIN = 1.15
_LAYERED_ROOM = 0.95  # so that as many sublayers still fit when the streams have grown
_LAYERED_SUBLAYERS = 4  # in a step, at least, since a step of fewer can't be filled well
_SPARE_ROWS_SHARE = 8  # a chunk that may be parked leaves one row in this many, for streams


class Follower(NamedTuple):
    """A priority after the first. Both numbers are in seconds."""

    queues: list[WorkloadQueue]
    added: float  # to the step
    credit: float  # after it


@dataclass
class Batch:
    decodes: Ints = field(default_factory=lambda: NO_INTS)  # seats that decode
    chunks: list[Sequence] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    lead: int | None = None  # the highest priority in it
    followers: list[Follower] = field(default_factory=list)
    lower_decodes: int = 0  # the followers'
    put_off: dict[WorkloadQueue, float] = field(default_factory=dict)  # negative if paid back
    repeats: bool = False  # the batch before it
    # Chunks that run only a part of their loop: the sublayer before which each stops, and the
    # seconds by which that makes the step shorter than `work` implies.
    stops: dict[Sequence, int] = field(default_factory=dict)
    saved: float = 0.0
    is_for_target: bool = False  # whether a target for gaps limits it

    def seconds(self, costs: StepCosts) -> float:
        return costs.predict(self.work) - self.saved


class Budget:
    def __init__(
        self, layout: Layout, seating: Seating, costs: StepCosts, targets: Targets
    ) -> None:
        self._layout, self._seating, self._costs, self._targets = layout, seating, costs, targets
        self._now, self._top_priority = 0.0, 0
        self._last_run = np.zeros(layout.seats, np.int64)
        self._steps = 0
        self._steady, self._steady_at = Batch(), -1  # and `seating.changes` by then
        self._steady_until = math.inf

    def divide(self, queues: list[WorkloadQueue], may_open_chunks: bool, now: float) -> Batch:
        """`queues` are all of them, highest priority first."""
        seating, last = self._seating, self._steady
        if self._steady_at == seating.changes and self._steps < self._steady_until:
            context = int(seating.lengths.take(last.decodes).sum())
            batch = Batch(last.decodes, [], Work(len(last.decodes), 0, context), last.lead)
            batch.repeats = True
            for tier, *_ in last.followers:
                batch.followers.append(Follower(tier, 0.0, tier[0].credit + self._due(batch, tier)))
            return batch
        self._now = now
        highest = next(queue for queue in queues if queue.is_named or queue.seated)
        self._top_priority = highest.workload.priority
        batch = self._divide(queues, may_open_chunks)
        if batch.chunks or any(follower.added for follower in batch.followers):
            return batch
        # If all decode and no step has a time limit, so it stays until somebody comes or goes. It
        # also does for a few steps while lower priorities save up, since planning takes time too.
        leaders = [queue for queue in queues if queue.workload.priority == batch.lead]
        seated = sum(len(queue.seated) for queue in leaders)
        all_decode = len(batch.decodes) == (seated if batch.followers else len(seating.seqs))
        if all_decode and min(map(self._longest_step, leaders), default=0) == math.inf:
            self._steady, self._steady_at = batch, seating.changes
            self._steady_until = self._steps + _SAVING_STEPS if batch.followers else math.inf
        return batch

    def _divide(self, queues: list[WorkloadQueue], may_open_chunks: bool) -> Batch:
        batch, costs = Batch(), self._costs
        limit = math.inf
        active = [queue for queue in queues if queue.seated]
        groups = itertools.groupby(active, lambda queue: queue.workload.priority)
        tiers = [list(tier) for _, tier in groups]
        for tier in tiers[1:]:
            if catching_up := self._catch_up(tier, may_open_chunks):
                catching_up.lead = active[0].workload.priority
                return catching_up
        for tier in tiers:
            own_limit = min(map(self._longest_step, tier))
            if batch.lead is None:
                self._fill(batch, tier, own_limit, may_open_chunks, len(tier) == len(active))
                batch.lead = tier[0].workload.priority if batch.work.rows else None
                if len(tier) == len(active):
                    break
                limit = max(own_limit, batch.seconds(costs))
            else:
                before = batch.seconds(costs)
                due = self._due(batch, tier)
                # A first token needn't wait for them, while they can be paid back soon after.
                if batch.chunks and tier[0].put_off + due < _PUT_OFF_STEPS * costs.predict(Work(1)):
                    batch.followers.append(Follower(tier, 0.0, tier[0].credit))
                    batch.put_off[tier[0]] = due
                    continue
                owed = tier[0].credit + due
                allowed = max(min(limit, own_limit), before + owed)
                decodes = len(batch.decodes)
                self._fill(batch, tier, allowed, may_open_chunks, False)
                batch.lower_decodes += len(batch.decodes) - decodes
                added = batch.seconds(costs) - before
                credit = max(0.0, owed - added)
                if added and batch.work.rows < self._layout.rows:
                    # Saving for more than the next row would let it stall a chat in one long step.
                    credit = min(credit, costs.predict(Work(1)) / 4)
                batch.followers.append(Follower(tier, added, credit))
                batch.put_off[tier[0]] = min(0.0, owed - added)
                if not added:
                    continue
            if batch.work.rows:
                limit = min(limit, self._room_for_lower(batch, tier))
        return batch

    def _due(self, batch: Batch, tier: list[WorkloadQueue]) -> float:
        """A lower priority's minimum share, of a step that is so far this batch."""
        share = min(0.9, sum(queue.workload.min_share for queue in tier))
        return batch.seconds(self._costs) * share / (1 - share)

    def spare_seconds(self, work: Work, tier: list[WorkloadQueue]) -> float:
        """What lower priorities may add to a step of this priority's streams."""
        batch = Batch(work=work)
        return self._room_for_lower(batch, tier) - batch.seconds(self._costs)

    def _room_for_lower(self, batch: Batch, tier: list[WorkloadQueue]) -> float:
        """How long lower priorities may make a step that this one is in."""
        by_target, seconds = self._targets.longest_step(tier), batch.seconds(self._costs)
        if not batch.chunks and all(queue.workload.target_gap_ms for queue in tier):
            batch.is_for_target = True
            return max(seconds, by_target)
        slowdown = min(queue.workload.max_slowdown for queue in tier)
        # Prompts leave no rows free, so stretching their part would gain nothing.
        decoding = self._costs.predict(Work(batch.work.decodes or 1, 0, batch.work.decode_context))
        return max(seconds, min(by_target, seconds + (slowdown - 1) * decoding))

    def charge(self, batch: Batch, queues: list[WorkloadQueue]) -> None:
        """Note who has had a turn, for a batch that is going to run."""
        self._steps += 1
        self._last_run[batch.decodes] = self._steps
        for queue in queues:
            if queue.workload.priority == batch.lead:
                queue.credit = queue.put_off = 0.0
        for tier, _, credit in batch.followers:
            tier[0].credit = credit
        for queue, seconds in batch.put_off.items():
            queue.put_off = max(0.0, queue.put_off + seconds)

    def _catch_up(self, tier: list[WorkloadQueue], may_open_chunks: bool) -> Batch | None:
        """A step of its own for a priority whose share has piled up, since no rows were left."""
        credit, batch = tier[0].credit, Batch()
        if credit < _YIELD_STEPS * self._costs.predict(Work(1)):
            return None
        self._fill(batch, tier, credit, may_open_chunks, False)
        seconds = batch.seconds(self._costs)
        batch.followers.append(Follower(tier, seconds, max(0.0, credit - seconds)))
        return batch if batch.work.rows else None

    def _longest_step(self, queue: WorkloadQueue) -> float:
        if queue.workload.max_step_ms:
            return queue.workload.max_step_ms / 1000
        if queue.workload.priority == self._top_priority or self._layout.sublayers > 1:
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

        seats, begun = generating.nonzero()[0], [seq for seq in seqs if seq.mid_chunk]
        slack = self._timely(seqs, tier, seats)
        paces = bool(leads and seqs and len(seats)) and seconds == math.inf
        if paces:
            rows = self._layout.rows - sum(seq.chunk for seq in begun)
            self._add_decodes(batch, seats, seconds, leads, max(0, rows))
            seconds = self._pace(batch, tier, len(seqs), min(slack.values(), default=math.inf))
        # A chunk keeps its size to its end. If not a sublayer of it fits, its tier saves up.
        for seq in begun:
            if not self._go_on(batch, seq, seconds, must=leads and not batch.chunks):
                return
        if not paces:
            seconds_for_decodes = seconds
            if seconds < math.inf and may_open_chunks and len(begun) < len(seqs):
                before = batch.seconds(self._costs)
                seconds_for_decodes = before + _DECODES_SHARE * (seconds - before)
            self._add_decodes(batch, seats, seconds_for_decodes, leads, self._layout.rows)
        if seqs and may_open_chunks:
            # A step that leads always makes some headway, and starts what a window gathered.
            is_stalled = not (batch.chunks if paces else batch.work.rows)
            least = max(sum(seq.starts_at_once for seq in seqs), is_stalled) * leads
            rows = self._layout.rows
            if self._layout.sublayers > 1 and tier[0].workload.priority > self._top_priority:
                rows -= rows // _SPARE_ROWS_SHARE
            self._open_chunks(batch, seqs, slack, seconds, range(least, rows - batch.work.rows))

    def _timely(
        self, seqs: list[Sequence], tier: list[WorkloadQueue], streams: Ints
    ) -> dict[Sequence, float]:
        if not (seqs and any(queue.workload.target_ttft_ms for queue in tier)):
            return {}
        # Streams that have a target take their part of every step.
        work = Work(len(streams), 0, int(self._seating.lengths[streams].sum()))
        taken = self._costs.predict(work) / self._targets.longest_step(tier) if work.rows else 0
        return self._targets.timely(seqs, self._now, max(1 - taken, 1 - 1 / _LEAST_STRETCH))

    def _pace(self, batch: Batch, tier: list[WorkloadQueue], prompts: int, slack: float) -> float:
        """How long prompts may make a step that has their own priority's streams in it."""
        decoding = batch.seconds(self._costs)
        if (by_target := self._targets.longest_step(tier)) < math.inf:
            batch.is_for_target = True
            return max(by_target, _LEAST_STRETCH * decoding)
        if tier[0].workload.priority != self._top_priority or slack <= _URGENT_SLACK:
            return math.inf
        # The other prompts will soon be streams too, so that is the pace worth keeping.
        streams = self._costs.predict(batch.work.with_decodes(prompts - 1, 0))
        host = self._costs.host_seconds.value
        return _PROMPT_STRETCH * (streams + host) - host

    def _go_on(self, batch: Batch, seq: Sequence, seconds: float, must: bool) -> bool:
        """Add a chunk that has begun, for as many sublayers as fit."""
        if (work := batch.work.with_prompt(seq.chunk, seq.cursor)).rows > self._layout.rows:
            return False
        first = seq.chunk_sublayer
        if (stop := max(self._reach(batch, work, first, seconds), first + must)) == first:
            return False
        self._add_chunks(batch, [seq], work, first, stop)
        return True

    def _reach(self, batch: Batch, work: Work, first: int, seconds: float) -> int:
        """How far from a sublayer the rows that `work` adds can go, in a step of `seconds`."""
        bounds, before = self._layout.sublayer_bounds, self._costs.predict(batch.work)
        share = (seconds + batch.saved - before) / max(1e-12, self._costs.predict(work) - before)
        return max(first, bisect_right(bounds, bounds[first] + share) - 1)

    def _add_chunks(
        self, batch: Batch, seqs: list[Sequence], work: Work, first: int, stop: int
    ) -> None:
        bounds, predict = self._layout.sublayer_bounds, self._costs.predict
        if (share := bounds[stop] - bounds[first]) < 1:
            before = predict(batch.work) if batch.work.rows else 0.0
            batch.saved += (1 - share) * (predict(work) - before)
            batch.stops |= dict.fromkeys(seqs, stop)
        batch.work = work
        batch.chunks += seqs

    def _add_decodes(
        self, batch: Batch, seats: Ints, seconds: float, leads: bool, rows: int
    ) -> None:
        count, lengths = min(len(seats), rows - batch.work.rows), self._seating.lengths
        if count < len(seats) or seconds < math.inf:
            seats = seats[self._last_run[seats].argsort(kind="stable")[:count]]
            contexts = lengths[seats].cumsum().tolist()
            count = self._costs.most_decodes(batch.work, contexts, seconds + batch.saved)
            seats = seats[: max(count, leads)]
        batch.work = batch.work.with_decodes(len(seats), int(lengths[seats].sum()))
        batch.decodes = np.append(batch.decodes, seats) if len(batch.decodes) else seats

    def _open_chunks(
        self,
        batch: Batch,
        seqs: list[Sequence],
        timely: Collection[Sequence],
        seconds: float,
        rows: range,
    ) -> None:
        """They get the start of `rows` whatever the time, and no more than its stop."""
        seating, layout = self._seating, self._layout
        in_flight = sum(seq.chunk for seq in seqs if seq.mid_chunk)
        places = layout.hidden_states - layout.seats - layout.rows
        places -= sum(seq.chunk for seq in seating.prefilling.values() if seq.mid_chunk)
        places -= sum(seq.chunk for seq in batch.chunks if not seq.mid_chunk)
        free, stop = min(rows.stop, places), layout.sublayers
        if free > 0 and seconds < math.inf:
            shares = share_rows(seqs, free + in_flight, timely)
            farthest = max(seq.cursor for seq in shares)
            most = min(free, sum(shares.values()))
            free = self._costs.most_prompt_rows(batch.work, farthest, free, seconds + batch.saved)
            if not in_flight and (layered := self._layered(batch, farthest, free, most, seconds)):
                free, stop = layered
            free = max(free, min(most, rows.start))
        if free <= 0:
            return
        opened, work = [], batch.work
        # Those mid-chunk get a share too, or a chunk that ends out of turn would retake every row.
        for seq, share in share_rows(seqs, free + in_flight, timely).items():
            if free > 0 and share and not seq.mid_chunk:
                if not seq.joined:
                    seating.match_prefix(seq)  # others may have computed more of it by now
                seq.chunk = min(share, free, seq.longest_chunk)
                free -= seq.chunk
                work = work.with_prompt(seq.chunk, seq.cursor)
                opened.append(seq)
        self._add_chunks(batch, opened, work, 0, stop)
        for seq in seqs:
            seq.starts_at_once = False

    def _layered(
        self, batch: Batch, position: int, few: int, most: int, seconds: float
    ) -> tuple[int, int] | None:
        """More rows, and the sublayer that they reach, if that is cheaper than `few` going through.

        It can be with experts, most of which even a small chunk has to read.
        """
        layout, costs = self._layout, self._costs
        if layout.expert_share == 1 or layout.sublayers <= _LAYERED_SUBLAYERS:
            return None
        before = costs.predict(batch.work)
        through = (seconds + batch.saved - before) / layout.sublayer_bounds[_LAYERED_SUBLAYERS]
        many = costs.most_prompt_rows(batch.work, position, most, before + _LAYERED_ROOM * through)
        small, large = (batch.work.with_prompt(rows, position) for rows in (few, many))
        with_few, with_many = costs.predict(small) - before, costs.predict(large) - before
        if few >= many or _LAYERED_GAIN * with_many * few > with_few * many:
            return None
        return many, self._reach(batch, large, 0, seconds)
