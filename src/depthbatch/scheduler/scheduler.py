"""Plans each step, and reconciles what the runner made of it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from depthbatch.cache.ledger import Ledger
from depthbatch.kernels.sampling import Samples
from depthbatch.options import EngineOptions
from depthbatch.protocol import FinishReason, LaneLoad, Output, PromptScores, Request, StepTrace
from depthbatch.scheduler.admission import Admission
from depthbatch.scheduler.attribution import step_shares
from depthbatch.scheduler.budget import Batch, Budget
from depthbatch.scheduler.coda import CodaPlanner
from depthbatch.scheduler.cost import StepCosts, Work
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.lane import Lane
from depthbatch.scheduler.seating import Seating
from depthbatch.scheduler.shares import MinShares
from depthbatch.scheduler.speculation import Speculation
from depthbatch.steps import (
    BROKEN,
    FULL,
    STOPPED,
    Join,
    Layout,
    NewTokens,
    Plan,
    Report,
    Scores,
    Writes,
)
from depthbatch.timeline.slowdown import Slowdown
from depthbatch.timeline.stopwatch import Stopwatch
from depthbatch.timeline.waits import Cause
from depthbatch.workloads import BUILT_IN, Workload, Workloads

_REASONS: dict[int, FinishReason] = {STOPPED: "stop", FULL: "length", BROKEN: "error"}


class _Span(NamedTuple):
    job: Job
    work: Work
    is_repeat: bool  # of what a preemption lost
    end: int  # the position after it, if this is its last step; else 0


class _Pending(NamedTuple):
    """A plan whose report has not come yet."""

    plan: Plan
    time: float
    batch: Batch
    spans: list[_Span]
    aborted: list[Job]  # since it was made; they keep their seats until it is reported


class Scheduler:
    def __init__(
        self,
        layout: Layout,
        options: EngineOptions,
        clock: Callable[[], float],
        workloads: Workloads = BUILT_IN,
        cpu_clock: Callable[[], float] | None = None,
    ) -> None:
        self.ledger = Ledger(layout, options.prefix_caching)
        self.costs = StepCosts()
        self.busy_seconds = 0.0
        self._layout, self._policy, self._clock = layout, options.policy, clock
        self._lanes: dict[str, Lane] = {}
        self._seating = Seating(layout, self.ledger, options.share_prefixes)
        self._shares = MinShares(self.costs)
        self._admission = Admission(
            options.policy, self._seating, self._lanes, self._shares, self._on_seat, self._preempt
        )
        self._budget = Budget(layout, self._seating, self.costs)
        self._coda = CodaPlanner(options.policy, bool(options.replay_depths))
        self._speculation = Speculation(layout, options)
        self._now = clock()  # as of the last call from outside
        self._stopwatch = Stopwatch(layout.seats, self._now)
        self._slowdown = Slowdown(self._now, cpu_clock)
        self._jobs: dict[int, Job] = {}
        self._pending: deque[_Pending] = deque()
        self._leaves: list[int] = []
        self._output = Output()
        self._last_step: tuple[float, Writes] | None = None
        self._mid_depth = self._was_idle = False
        self._room_changed = True  # while False, a full cache is spared a prefix search a step
        self.set_workloads(workloads)

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._pending or self._output.finished)

    @property
    def waiting(self) -> int:
        return len(self._jobs) - self.running

    @property
    def running(self) -> int:
        return len(self._seating.jobs)

    @property
    def wake_at(self) -> float | None:
        """When a window closes or a request times out, if there is nothing to do before that."""
        if self._seating.jobs or self._pending or self._output.finished or self._room_changed:
            return None
        due = min(self._admission.window_closes, *(lane.times_out for lane in self._ranked))
        return due if due < math.inf else None

    def lane_loads(self) -> dict[str, LaneLoad]:
        return {
            name: LaneLoad(len(lane.seated), len(lane.line), self._admission.room(lane))
            for name, lane in self._lanes.items()
        }

    def queues(self) -> Iterator[tuple[int, list[Request]]]:
        """Each workload's limit on seats, and its requests that wait for their first, in order."""
        for lane in self._ranked:
            yield lane.limit, [job.request for job in lane.line.in_order() if job in lane.unstarted]

    def set_compiled(self, request_id: int, is_compiled: bool) -> None:
        """A waiting request keeps its turn, but gets no seat while its grammar is not compiled."""
        if job := self._jobs.get(request_id):
            self._look_at_clock()
            job.is_compiled, self._room_changed = is_compiled, True

    def set_workloads(self, workloads: Workloads) -> None:
        """A workload that is no longer named keeps its settings, for the requests that it has."""
        self._look_at_clock()
        for name, workload in workloads.items():
            lane = Lane(name, workload, self._policy, self._layout.seats, self._slowdown)
            self._lanes.setdefault(name, lane).workload = workload
        for name, lane in self._lanes.items():
            lane.is_named = name in workloads
        self._ranked = sorted(self._lanes.values(), key=lambda lane: lane.workload.priority)
        self._room_changed = True

    def submit(self, request: Request, arrived: float | None = None) -> None:
        if request.id in self._jobs:
            raise ValueError(f"request {request.id} is already in the engine")
        if len(request.prompt) + request.max_tokens > self._layout.max_length:
            raise ValueError(f"request {request.id} can never fit")
        if request.workload not in self._lanes:  # a reload dropped it on its way here
            named = {name: lane.workload for name, lane in self._lanes.items() if lane.is_named}
            self.set_workloads(named | {request.workload: Workload()})
        now = self._look_at_clock(math.inf if arrived is None else arrived)
        self._room_changed = True
        self._jobs[request.id] = job = Job.new(request, now if arrived is None else arrived)
        self._lanes[request.workload].arrive(job, now)

    def abort(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        job = self._jobs.get(request_id)
        if job and job.joined and self._pending:
            self._seating.stop_planning(job)
            self._leaves.append(job.seat)
            self._pending[-1].aborted.append(job)
        elif job:
            self._look_at_clock()
            self._finish(job, "abort")

    def plan(self) -> Plan | None:
        """The next step, or None if there is nothing to run before the next report or `wake_at`."""
        now, outer = self._look_at_clock(), self._layout.outer_planes
        if not self._admit(now):
            return None
        while True:
            in_step = self._mid_depth and not self._coda.refills and self._seating.generating.any()
            batch = self._budget.divide(self._ranked, may_open_spans=not in_step)
            needed = len(batch.streams) * (1 + outer)
            needed += sum(job.span_slots(outer) for job in batch.spans)
            if needed <= self.ledger.available:
                break
            if self._pending:
                return None
            self._preempt(self._admission.least_wanted(), "preemption.cache")
        if not needed:
            return None

        self._charge(batch)
        spare_rows = (self.ledger.available - needed) // (1 + outer)
        chains = self._speculation.grant(batch, self._seating.generating, spare_rows)
        if chains is not None:
            needed += (int(chains.sum()) - len(chains)) * (1 + outer)
        seats, rule = batch.streams, self._coda.rule(len(batch.streams))
        rows = np.ones(len(seats) + len(batch.spans), np.int64)
        if batch.spans:
            rows[len(seats) :] = [job.span for job in batch.spans]
            seats = np.append(seats, [job.seat for job in batch.spans])
        joins = [self._join(job) for job in batch.spans if not job.joined]
        spans = [self._advance(job) for job in batch.spans]
        slots = self.ledger.grant(needed)
        plan = Plan(self._leaves, joins, seats, rows, slots, rule, chains, len(batch.streams))
        self._leaves = []
        self._pending.append(_Pending(plan, now, batch, spans, []))
        return plan

    def reconcile(self, report: Report) -> None:
        """Take in the report of the oldest plan. Call `take_output` before the next."""
        pending = self._pending.popleft()
        self.ledger.settle(report.writes, report.unused_slots)
        self._mid_depth = report.mid_depth
        if drafting := report.drafting:
            self.ledger.drop(drafting.dropped_seats, drafting.dropped_positions)
            self._stopwatch.count_drafts(drafting.counts)
        self._learn(pending.batch, report)
        self._count_time(pending, report)

        for job, _, _, end in pending.spans:
            if end:
                job.computed = end
                self.ledger.share(job.seat, job.shareable)
                self._room_changed = True
                if end == len(job.tokens):
                    self._stopwatch.mark_first_token(job.seat, job.timeline)
        if report.scores:
            self._deliver_scores(report.scores)
        if report.tokens:
            self._deliver(report.tokens)
        for job in pending.aborted:
            if job.seat >= 0:
                self._finish(job, "abort")

    def take_output(self) -> Output:
        output, self._output = self._output, Output()
        return output

    def take_trace(self) -> StepTrace | None:
        """The core rows of the step just reconciled. Call it before the next plan."""
        if self._last_step is None:
            return None
        (began, writes), self._last_step = self._last_step, None
        loops = writes.planes + 1 - self._layout.outer_planes
        seats, loops = writes.seats[loops > 0], loops[loops > 0]
        return StepTrace(began, self._stopwatch.now, self._seating.request_ids[seats], seats, loops)

    def _look_at_clock(self, arrived: float = math.inf) -> float:
        self._now, wake_at = self._clock(), self.wake_at
        if self._jobs and wake_at is None:
            self._slowdown.worked(self._now)
        else:
            self._slowdown.woke(self._now, arrived if wake_at is None else min(arrived, wake_at))
        return self._now

    def _on_seat(self, job: Job) -> None:
        self._stopwatch.sit(job.seat, self._now, self._slowdown.lost)

    def _charge(self, batch: Batch) -> None:
        self._budget.charge(batch, self._ranked)
        self._shares.charge(batch, self._ranked)

    def _admit(self, now: float) -> bool:
        contested = False
        for lane in self._ranked:
            if not (lane.unstarted or lane.line or lane.overload.pressure):
                continue
            while lane.times_out <= now:
                self._finish(next(iter(lane.unstarted)), "timeout")
            if target := lane.workload.overload_queue_ms:
                lane.overload.update(now, lane.longest_wait(now), target / 1000)
            # Whose minimum share is due, and who may be preempted, can change with any step.
            contested |= bool(lane.line) and len(lane.seated) < self.running
        self._was_idle |= not self._seating.jobs
        if self._room_changed or contested or now >= self._admission.window_closes:
            if not self._admission.run(now, may_preempt=not self._pending):
                self._room_changed = True
                return False
            self._room_changed = False
        return True

    def _join(self, job: Job) -> Join:
        lane = self._lanes[job.request.workload]
        if job in lane.unstarted:
            del lane.unstarted[job]
            job.request = lane.overload.apply(job.request)
        self._coda.count(job.request, 1)
        self._speculation.allowed[job.seat] = job.request.grammar is None
        return self._seating.join(job)

    def _advance(self, job: Job) -> _Span:
        work, is_repeat = Work().with_prompt(job.span, job.cursor), job.cursor < job.lost
        if not job.advance_span(self._layout.outer_planes):
            return _Span(job, work, is_repeat, 0)
        if not job.unplanned:
            self._seating.start_generating(job)
        return _Span(job, work, is_repeat, job.cursor)

    def _learn(self, batch: Batch, report: Report) -> None:
        work = batch.work
        if report.drafting and (drafts := report.core_rows - work.rows) > 0:
            work = work.with_streams(drafts, drafts * work.stream_context // work.streams)
        self.costs.observe(work, (report.core_seconds + report.outer_seconds) / report.steps)
        if not batch.spans:
            if self._layout.loops > 1:
                self._coda.observe(report)
            self._speculation.observe(batch.work, report)

    def _count_time(self, pending: _Pending, report: Report) -> None:
        watch, work, slowdown = self._stopwatch, pending.batch.work, self._slowdown
        self._now, excess = self._clock(), 0.0
        if report.core_rows:
            context = (work.stream_context + work.prompt_context) * report.core_rows // work.rows
            seconds = report.core_seconds / report.steps
            excess = slowdown.excess(seconds, report.core_rows, work.streams, context)
        slowdown.worked(self._now, report.core_seconds + report.outer_seconds, excess)
        if self._was_idle:
            watch.now, self._was_idle = max(watch.now, pending.time), False
        for join in pending.plan.joins:
            timeline = self._seating.jobs[join.seat].timeline
            watch.start(join.seat, timeline, pending.time, len(report.seats))
        self._last_step = watch.now, report.writes
        self.busy_seconds += self._now - watch.now
        chunks = [(span.job.seat, span.work, span.is_repeat) for span in pending.spans]
        too_late = watch.counted_to > max(watch.now, pending.time)
        decoding = report.seats[: len(report.seats) - len(chunks)]
        shares = step_shares(self.costs, work, decoding, chunks, too_late, self._ranked)
        watch.count(report.seats, report.steps, self._now, slowdown.lost, shares)

    def _deliver_scores(self, scores: Scores) -> None:
        for seat in dict.fromkeys(scores.seats.tolist()):
            job = self._seating.jobs[seat]
            fresh = (scores.seats == seat) & (scores.positions >= job.scored)
            if fresh.any():
                samples = Samples._make(array[fresh] for array in scores.samples)
                self._output.prompt_scores.append(PromptScores(job.request.id, job.scored, samples))
                job.scored += len(samples.tokens)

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
            self._finish(self._seating.jobs[seat], _REASONS[state])

    def _preempt(self, job: Job, reason: Cause) -> None:
        had_joined, timeline = job.joined, job.timeline
        self._unseat(job)
        if had_joined:
            timeline.preemptions, timeline.preempted_for = timeline.preemptions + 1, reason
        job.lost = max(job.lost, job.computed) if timeline.preemptions else 0
        self._lanes[job.request.workload].enter_line(job, self._now, first=True)
        self._room_changed = True

    def _finish(self, job: Job, reason: FinishReason) -> None:
        lane = self._lanes[job.request.workload]
        if job.seat >= 0:
            self._shares.charge_prompt(lane, job)
            self._unseat(job)
        else:
            lane.leave_line(job, self._now, served=False)
        lane.unstarted.pop(job, None)
        del self._jobs[job.request.id]
        self._room_changed = True
        self._output.finished.append(job.finished(reason, self._now))

    def _unseat(self, job: Job) -> None:
        if job.joined:
            self._leaves.append(job.seat)
            self._coda.count(job.request, -1)
        self._stopwatch.collect(job.seat, job.timeline, self._now, self._slowdown.lost)
        self._lanes[job.request.workload].stand(job)
        self._seating.unseat(job)
