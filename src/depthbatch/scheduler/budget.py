"""Divides a step among priorities: the highest takes what it needs, the others what is spare."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from depthbatch.arrays import NO_INTS, Ints
from depthbatch.scheduler.cost import StepCosts, Work
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.lane import Lane
from depthbatch.scheduler.prompts import share_rows
from depthbatch.scheduler.seating import Seating
from depthbatch.steps import Layout

# How long a step may be while a higher priority could arrive, in steps of one row. By then a step
# is bound by arithmetic, so a longer one would gain little.
_YIELD_STEPS = 4
_STREAMS_SHARE = 0.75  # of a limited step, while prompts wait for it too


@dataclass
class Batch:
    streams: Ints = field(default_factory=lambda: NO_INTS)  # seats that decode
    spans: list[Job] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    lead: int | None = None  # the highest priority in it
    # For each priority after the first: its lanes, the seconds that it adds, and its credit after.
    followers: list[tuple[list[Lane], float, float]] = field(default_factory=list)


class Budget:
    def __init__(self, layout: Layout, seating: Seating, costs: StepCosts) -> None:
        self._layout, self._seating, self._costs = layout, seating, costs
        self._last_run = np.zeros(layout.seats, np.int64)
        self._steps = 0

    def divide(self, lanes: list[Lane], may_open_spans: bool) -> Batch:
        """`lanes` are all of them, highest priority first."""
        batch, predict = Batch(), self._costs.predict
        limit = math.inf
        active = [lane for lane in lanes if lane.seated]
        highest = next(lane for lane in lanes if lane.is_named or lane.seated)
        groups = itertools.groupby(active, lambda lane: lane.workload.priority)
        tiers = [list(tier) for _, tier in groups]
        for tier in tiers[1:]:
            if catching_up := self._catch_up(tier, may_open_spans):
                catching_up.lead = active[0].workload.priority
                return catching_up
        for tier in tiers:
            priority = tier[0].workload.priority
            own_limit = min(self._longest_step(lane, highest) for lane in tier)
            if batch.lead is None:
                self._fill(batch, tier, own_limit, may_open_spans, len(tier) == len(active))
                batch.lead = priority if batch.work.rows else None
                if len(tier) == len(active):
                    break
                limit = max(own_limit, predict(batch.work))
            else:
                before = predict(batch.work)
                share = min(0.9, sum(lane.workload.min_share for lane in tier))
                owed = tier[0].credit + before * share / (1 - share)
                allowed = max(min(limit, own_limit), before + owed)
                self._fill(batch, tier, allowed, may_open_spans, False)
                added = predict(batch.work) - before
                credit = max(0.0, owed - added)
                if added and batch.work.rows < self._layout.rows:
                    # Saving for more than the next row would let it stall a chat in one long step.
                    credit = min(credit, predict(Work(1)) / 4)
                batch.followers.append((tier, added, credit))
                if not added:
                    continue
            if batch.work.rows:
                slowdown = min(lane.workload.max_slowdown for lane in tier)
                # Prompts leave no rows free, so stretching their part would gain nothing.
                decoding = predict(Work(batch.work.streams or 1, 0, batch.work.stream_context))
                limit = min(limit, predict(batch.work) + (slowdown - 1) * decoding)
        return batch

    def charge(self, batch: Batch, lanes: list[Lane]) -> None:
        """Note who has had a turn, for a batch that is going to run."""
        self._steps += 1
        self._last_run[batch.streams] = self._steps
        for lane in lanes:
            if lane.workload.priority == batch.lead:
                lane.credit = 0.0
        for tier, _, credit in batch.followers:
            tier[0].credit = credit

    def _catch_up(self, tier: list[Lane], may_open_spans: bool) -> Batch | None:
        """A step of its own for a priority whose share has piled up, since no rows were left."""
        credit, batch = tier[0].credit, Batch()
        if credit < _YIELD_STEPS * self._costs.predict(Work(1)):
            return None
        self._fill(batch, tier, credit, may_open_spans, False)
        seconds = self._costs.predict(batch.work)
        batch.followers.append((tier, seconds, max(0.0, credit - seconds)))
        return batch if batch.work.rows else None

    def _longest_step(self, lane: Lane, highest: Lane) -> float:
        if lane.workload.max_step_ms:
            return lane.workload.max_step_ms / 1000
        if lane.workload.priority == highest.workload.priority:
            return math.inf
        return _YIELD_STEPS * self._costs.predict(Work(1))

    def _fill(
        self, batch: Batch, tier: list[Lane], seconds: float, may_open_spans: bool, alone: bool
    ) -> None:
        seating, leads = self._seating, batch.lead is None
        generating, jobs = seating.generating, list(seating.prefilling.values())
        if not alone:
            seats = np.logical_or.reduce([lane.seats for lane in tier])
            generating, jobs = generating & seats, [job for job in jobs if seats[job.seat]]

        # A span keeps its size through its loops. If it doesn't fit, its tier saves up for it.
        for job in jobs:
            if job.span_loop:
                work = batch.work.with_prompt(job.span, job.cursor)
                is_first = leads and not batch.spans
                if work.rows > self._layout.rows or (
                    not is_first and seconds < self._costs.predict(work)
                ):
                    return
                batch.work = work
                batch.spans.append(job)
        seconds_for_streams = seconds
        if seconds < math.inf and may_open_spans and not all(job.span_loop for job in jobs):
            before = self._costs.predict(batch.work)
            seconds_for_streams = before + _STREAMS_SHARE * (seconds - before)
        self._add_streams(batch, generating.nonzero()[0], seconds_for_streams, leads)
        if jobs and may_open_spans:
            self._open_spans(batch, jobs, seconds, leads)

    def _add_streams(self, batch: Batch, seats: Ints, seconds: float, leads: bool) -> None:
        count, lengths = min(len(seats), self._layout.rows - batch.work.rows), self._seating.lengths
        if count < len(seats) or seconds < math.inf:
            seats = seats[self._last_run[seats].argsort(kind="stable")[:count]]
            count = self._costs.most_streams(batch.work, lengths[seats].cumsum().tolist(), seconds)
            seats = seats[: max(count, leads)]
        batch.work = batch.work.with_streams(len(seats), int(lengths[seats].sum()))
        batch.streams = np.append(batch.streams, seats) if len(batch.streams) else seats

    def _open_spans(self, batch: Batch, jobs: list[Job], seconds: float, leads: bool) -> None:
        seating = self._seating
        in_flight = sum(job.span for job in jobs if job.span_loop)
        places = self._layout.hidden_states - self._layout.seats - self._layout.rows
        places -= sum(job.span for job in seating.prefilling.values() if job.span_loop)
        places -= sum(job.span for job in batch.spans if not job.span_loop)
        free = min(self._layout.rows - batch.work.rows, places)
        if free > 0 and seconds < math.inf:
            farthest = max(job.cursor for job in share_rows(jobs, free + in_flight))
            affordable = self._costs.most_prompt_rows(batch.work, farthest, free, seconds)
            least = max(sum(job.starts_at_once for job in jobs), not batch.work.rows) * leads
            free = max(affordable, min(least, free))
        if free <= 0:
            return
        # Those mid-span get a share too, or a span that ends out of turn would retake every row.
        for job, share in share_rows(jobs, free + in_flight).items():
            if free > 0 and share and not job.span_loop:
                if not job.joined:
                    seating.match_prefix(job)  # others may have computed more of it by now
                job.span = min(share, free, job.unplanned)
                free -= job.span
                batch.work = batch.work.with_prompt(job.span, job.cursor)
                batch.spans.append(job)
        for job in jobs:
            job.starts_at_once = False
