"""Plans each step, and reconciles what the runner made of it."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from depthbatch.cache.ledger import Ledger
from depthbatch.kernels.sampling import Samples
from depthbatch.options import EngineOptions
from depthbatch.protocol import Finished, FinishReason, Output, Request
from depthbatch.scheduler.budget import share_rows
from depthbatch.scheduler.coda import CodaPlanner
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.seating import Seating
from depthbatch.scheduler.waiting import WaitingLine
from depthbatch.steps import BROKEN, FULL, STOPPED, Layout, NewTokens, Plan, Report
from depthbatch.timeline.stopwatch import Stopwatch

_REASONS: dict[int, FinishReason] = {STOPPED: "stop", FULL: "length", BROKEN: "error"}


class _Pending(NamedTuple):
    """A plan whose report has not come yet."""

    plan: Plan
    time: float
    has_spans: bool
    span_ends: list[tuple[Job, int]]
    aborted: list[Job]  # since it was made; they keep their seats until it is reported


class Scheduler:
    def __init__(self, layout: Layout, options: EngineOptions, clock: Callable[[], float]) -> None:
        self.ledger = Ledger(layout, options.prefix_caching)
        self._layout = layout
        self._clock = clock
        self._seating = Seating(layout, self.ledger)
        self._coda = CodaPlanner(options.policy, bool(options.replay_depths))
        self._stopwatch = Stopwatch(layout.seats, clock())
        self._jobs: dict[int, Job] = {}
        self._waiting = WaitingLine()
        self._pending: deque[_Pending] = deque()
        self._leaves: list[int] = []
        self._output = Output()
        self._room_changed = False  # spares a full cache a prefix search at every step
        self._mid_depth = False

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._pending or self._output.finished)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._seating.jobs)

    def submit(self, request: Request) -> None:
        if request.id in self._jobs:
            raise ValueError(f"request {request.id} is already in the engine")
        if len(request.prompt) + request.max_tokens > self._layout.max_length:
            raise ValueError(f"request {request.id} can never fit")
        self._room_changed = True
        self._jobs[request.id] = job = Job.new(request, self._clock())
        self._waiting.add(job)

    def abort(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        job = self._jobs.get(request_id)
        if job and job.joined and self._pending:
            self._seating.stop_planning(job)
            self._leaves.append(job.seat)
            self._pending[-1].aborted.append(job)
        elif job:
            self._finish(job, "abort", self._clock())

    def plan(self) -> Plan | None:
        """The next step, or None if there is nothing to run before the next report."""
        self._admit()
        outer = self._layout.outer_planes
        while True:
            seats = self._seating.generating.nonzero()[0]
            self._open_spans(self._layout.rows - len(seats))
            spans = list(self._seating.in_spans())
            needed = len(seats) * (1 + outer) + sum(job.span_slots(outer) for job in spans)
            if needed <= self.ledger.available:
                break
            if self._pending:
                return None
            self._preempt(next(reversed(self._seating.jobs.values())))
        if not needed:
            return None

        rule = self._coda.rule(len(seats))
        rows = np.ones(len(seats) + len(spans), np.int64)
        joins, span_ends = [], []
        if spans:
            rows[len(seats) :] = [job.span for job in spans]
            seats = np.append(seats, [job.seat for job in spans])
        for job in spans:
            if not job.joined:
                joins.append(self._seating.join(job))
                self._coda.count(job.request, 1)
            if job.advance_span(outer):
                span_ends.append((job, job.cursor))
                if not job.unplanned:
                    self._seating.start_generating(job)
        plan = Plan(self._leaves, joins, seats, rows, self.ledger.grant(needed), rule)
        self._leaves = []
        self._pending.append(_Pending(plan, self._clock(), bool(spans), span_ends, []))
        return plan

    def reconcile(self, report: Report) -> None:
        """Take in the report of the oldest plan. Call `take_output` before the next."""
        pending = self._pending.popleft()
        self.ledger.settle(report.writes, report.unused_slots)
        self._mid_depth = report.mid_depth
        for join in pending.plan.joins:
            timeline = self._seating.jobs[join.seat].timeline
            self._stopwatch.start(join.seat, timeline, pending.time, len(report.seats))
        self._stopwatch.count_step(report.seats, self._clock())
        if not pending.has_spans:
            self._coda.observe(report)

        for job, end in pending.span_ends:
            job.computed = end
            self.ledger.share(job.seat, job.shareable)
            self._room_changed = True
            if end == len(job.tokens):
                self._stopwatch.mark_first_token(job.seat, job.timeline)
        if report.tokens:
            self._deliver(report.tokens)
        for job in pending.aborted:
            if job.seat >= 0:
                self._finish(job, "abort", self._stopwatch.now)

    def take_output(self) -> Output:
        output, self._output = self._output, Output()
        return output

    def _admit(self) -> None:
        if self._room_changed or not self._seating.jobs:
            self._room_changed = False
            self._waiting.admit(self._seating.try_seat)

    def _open_spans(self, rows: int) -> None:
        prefilling = self._seating.prefilling.values()
        if not prefilling:
            return
        if self._mid_depth and not self._coda.refills and self._seating.generating.any():
            return
        free = rows - sum(job.span for job in prefilling)
        # Those mid-span get a share too, or a span that ends out of turn would retake every row.
        for job, share in list(share_rows(list(prefilling), rows)):
            if free > 0 and not job.span:
                if not job.joined:
                    self._seating.match_prefix(job)  # others may have computed more of it by now
                job.span = min(share, free, job.unplanned)
                free -= job.span

    def _deliver(self, new: NewTokens) -> None:
        ended = new.states.nonzero()[0]
        endings = list(zip(new.seats[ended].tolist(), new.states[ended].tolist(), strict=True))
        if any(state == BROKEN for _, state in endings):
            sound = new.states != BROKEN
            samples = Samples._make(array[sound] for array in new.samples)
            new = NewTokens._make([*(array[sound] for array in new[:-1]), samples])
        self._seating.record(new)
        output = self._output
        output.request_ids = self._seating.request_ids[new.seats]
        output.samples, output.depths = new.samples, new.depths
        for seat, state in endings:
            self._finish(self._seating.jobs[seat], _REASONS[state], self._stopwatch.now)

    def _preempt(self, job: Job) -> None:
        job.timeline.preemptions += job.joined
        self._unseat(job)
        self._waiting.add(job, first=True)

    def _finish(self, job: Job, reason: FinishReason, now: float) -> None:
        if job.seat >= 0:
            self._unseat(job)
        self._waiting.discard(job)
        del self._jobs[job.request.id]
        self._room_changed = True
        timings = job.timeline.timings(now, job.mean_depth)
        self._output.finished.append(
            Finished(job.request.id, reason, timings, job.cached_tokens or 0)
        )

    def _unseat(self, job: Job) -> None:
        if job.joined:
            self._leaves.append(job.seat)
            self._coda.count(job.request, -1)
            self._stopwatch.collect(job.seat, job.timeline)
        self._seating.unseat(job)
