"""Plans each step, and reconciles what the runner made of it."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import NO_INTS, Floats, Ints
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import (
    BLOCK_TOKENS,
    FinishReason,
    Output,
    PromptScores,
    Request,
    StepTrace,
    WorkloadLoad,
)
from depthbatch.core.sampling import MAX_CHAIN, Samples
from depthbatch.core.workloads import BUILT_IN, Workload, Workloads
from depthbatch.engine.cache.manager import PROMISE_WORTH, RANK_WORTH, KVCacheManager, Prefix
from depthbatch.engine.scheduler.admission import Admission
from depthbatch.engine.scheduler.attribution import step_shares
from depthbatch.engine.scheduler.budget import Batch, Budget
from depthbatch.engine.scheduler.coda import CodaPlanner
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.seating import Seating
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.scheduler.shares import MinShares
from depthbatch.engine.scheduler.speculation import Speculation
from depthbatch.engine.scheduler.targets import Targets
from depthbatch.engine.steps import (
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
from depthbatch.observe.slowdown import Slowdown
from depthbatch.observe.stopwatch import Stopwatch
from depthbatch.observe.waits import Cause

_REASONS: dict[int, FinishReason] = {STOPPED: "stop", FULL: "length", BROKEN: "error"}
# While a batch repeats, its cost and who causes it change too slowly to look at in every step.
_LEARN_EVERY, _SHARE_EVERY = 8, 32
_LONG_STEP = 1.5  # in steps of one row


class _Chunk(NamedTuple):
    seq: Sequence
    work: Work
    is_repeat: bool  # of what a preemption lost
    stop: int  # the sublayer before which it is to stop
    end: int  # the position after it, if this is known to be its last step; else 0


class _Pending(NamedTuple):
    """A plan whose report has not come yet."""

    plan: Plan
    time: float
    batch: Batch
    chunks: list[_Chunk]
    aborted: list[Sequence]  # since it was made; they keep their seats until it is reported


class Scheduler:
    def __init__(
        self,
        layout: Layout,
        options: EngineOptions,
        clock: Callable[[], float],
        workloads: Workloads = BUILT_IN,
        cpu_clock: Callable[[], float] | None = None,
    ) -> None:
        self.cache = KVCacheManager(layout, options.prefix_caching)
        self.costs = StepCosts(layout.expert_share)
        self.busy_seconds = 0.0
        self._layout, self._policy, self._clock = layout, options.policy, clock
        self._queues: dict[str, WorkloadQueue] = {}
        self._seating = Seating(layout, self.cache, options.share_prefixes)
        self._shares = MinShares(self.costs)
        self._admission = Admission(
            options.policy, self._seating, self._queues, self._shares, self._on_seat, self._preempt
        )
        self._targets = Targets(layout.seats, self.costs)
        self._budget = Budget(layout, self._seating, self.costs, self._targets)
        self._coda = CodaPlanner(options.policy, bool(options.replay_depths), self.costs)
        self._speculation = Speculation(layout, options)
        self._now = clock()  # as of the last call from outside
        self._stopwatch = Stopwatch(layout.seats, self._now)
        self._slowdown = Slowdown(self._now, cpu_clock)
        self._seqs: dict[int, Sequence] = {}
        self._pending: deque[_Pending] = deque()
        self._prefixes: dict[int, Prefix] = {}  # of the requests that left their seats last
        self._leaves: list[int] = []
        self._output = Output()
        self._last_step: tuple[float, Writes] | None = None
        self._repeats = 0
        self._step_in_at = math.inf  # when the step that is running should stop
        self._parked = NO_INTS  # seats whose decoded token may be parked
        self._step_shares: tuple[int, Floats] = -1, np.empty(0)  # at this `seating.changes`
        self._mid_depth = self._was_idle = False
        self._room_changed = True  # while False, a full cache is spared a prefix search a step
        self.set_workloads(workloads)

    @property
    def busy(self) -> bool:
        return bool(self._seqs or self._pending or self._output.finished)

    @property
    def waiting(self) -> int:
        return len(self._seqs) - self.running

    @property
    def running(self) -> int:
        return len(self._seating.seqs)

    @property
    def wake_at(self) -> float | None:
        """When a window closes or a request times out, if there is nothing to do before that."""
        if self._seating.seqs or self._pending or self._output.finished or self._room_changed:
            return None
        due = min(self._admission.window_closes, *(queue.times_out for queue in self._ranked))
        return due if due < math.inf else None

    def workload_loads(self) -> dict[str, WorkloadLoad]:
        return {
            name: WorkloadLoad(len(queue.seated), len(queue.line), self._admission.room(queue))
            for name, queue in self._queues.items()
        }

    def unstarted_by_workload(self) -> Iterator[tuple[int, list[Request]]]:
        """Each workload's limit on seats, and its requests that wait for their first, in order."""
        for queue in self._ranked:
            yield (
                queue.limit,
                [seq.request for seq in queue.line.in_order() if seq in queue.unstarted],
            )

    def set_compiled(self, request_id: int, is_compiled: bool) -> None:
        """A waiting request keeps its turn, but gets no seat while its grammar is not compiled."""
        if seq := self._seqs.get(request_id):
            self._look_at_clock()
            seq.is_compiled, self._room_changed = is_compiled, True
            self._note_arrival(seq)

    def set_workloads(self, workloads: Workloads) -> None:
        """A workload that is no longer named keeps its settings, for the requests that it has."""
        self._look_at_clock()
        for name, workload in workloads.items():
            queue = WorkloadQueue(name, workload, self._policy, self._layout.seats, self._slowdown)
            self._queues.setdefault(name, queue).workload = workload
        for name, queue in self._queues.items():
            queue.is_named = name in workloads
        self._ranked = sorted(self._queues.values(), key=lambda queue: queue.workload.priority)
        self._room_changed = True
        self._seating.changes += 1

    def submit(self, request: Request, arrived: float | None = None) -> None:
        if request.id in self._seqs:
            raise ValueError(f"request {request.id} is already in the engine")
        if len(request.prompt) + request.max_tokens > self._layout.max_length:
            raise ValueError(f"request {request.id} can never fit")
        if request.workload not in self._queues:  # a reload dropped it on its way here
            named = {name: queue.workload for name, queue in self._queues.items() if queue.is_named}
            self.set_workloads(named | {request.workload: Workload()})
        if len(request.prompt) > (self._layout.short_context or math.inf):
            request = dataclasses.replace(request, long_context=True)
        now = self._look_at_clock(math.inf if arrived is None else arrived)
        self._room_changed = True
        self._seqs[request.id] = seq = Sequence.new(
            request, now if arrived is None else arrived, self._layout
        )
        queue = self._queues[request.workload]
        lower = {
            q.workload.priority
            for q in self._ranked
            if q.workload.priority > queue.workload.priority
        }
        seq.worth = RANK_WORTH * len(lower) + PROMISE_WORTH * bool(
            request.sampling.prompt_cache_key
        )
        queue.arrive(seq, now)
        self._note_arrival(seq)

    def abort(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        seq = self._seqs.get(request_id)
        if seq and seq.joined and self._pending:
            self._seating.stop_planning(seq)
            self._leaves.append(seq.seat)
            self._pending[-1].aborted.append(seq)
            if seq in self._pending[-1].batch.chunks:
                self._step_in_at = -math.inf
        elif seq:
            self._look_at_clock()
            self._finish(seq, "abort")

    def expect_return(self, request_id: int) -> None:
        """A request has called a tool, so its prefix will soon be wanted again."""
        if prefix := self._prefixes.pop(request_id, None):
            self.cache.expect_return(prefix)

    def stand_aside(self, began: float, ended: float) -> None:
        """Another model has had the machine, between two steps."""
        if self._seqs:
            self._stopwatch.stand_aside(list(self._seating.seqs), ended - began)
            for queue in self._ranked:
                queue.clock.stand_aside(began, ended)
            self._now = ended
            self._slowdown.worked(ended, ended - began)

    def spare_seconds(self) -> float | None:
        """How long another model's lower priority may run before the next step, if streams run."""
        seated, seating = [queue for queue in self._ranked if queue.seated], self._seating
        tier = [q for q in seated if q.workload.priority == seated[0].workload.priority]
        if not any(seating.generating[queue.seats].any() for queue in tier):
            return None
        if any(queue.line or not seating.generating[queue.seats].all() for queue in tier):
            return 0.0  # somebody waits for a first token
        lengths = np.concatenate([seating.lengths[queue.seats] for queue in tier])
        return self._budget.spare_seconds(Work(len(lengths), 0, int(lengths.sum())), tier)

    def wants_to_step_in(self) -> bool:
        """Whether the step that is running should park its rows, so that a new one is planned."""
        return self._step_in_at < math.inf and self._clock() >= self._step_in_at

    def plan(self, should_stop: Callable[[], bool] | None = None) -> Plan | None:
        """The next step, or None if there is nothing to run before the next report or `wake_at`.

        A long step asks `should_stop` between its sublayers.
        """
        if self._pending and not self._settle_chunks(self._pending[-1]):
            return None
        now, row_slots = self._look_at_clock(), len(self._layout.groups)
        if not self._admit(now):
            return None
        while True:
            in_step = self._mid_depth and not self._coda.refills and self._seating.generating.any()
            batch = self._budget.divide(self._ranked, not in_step, now)
            needed = len(batch.decodes) * row_slots
            needed += sum(seq.chunk_slots(self._layout) for seq in batch.chunks)
            if needed <= self.cache.available:
                break
            if self._pending:
                return None
            self._preempt(self._admission.least_wanted(), "preemption.cache")
        if not batch.work.rows:
            return None

        self._charge(batch)
        spare_rows = (self.cache.available - needed) // row_slots
        if self.cache.states:
            spare_rows = min(spare_rows, self.cache.states.pool.available)
        should_stop = should_stop if self._is_worth_stopping(batch) else None
        # A chain's rows go through the layers together, so its step can't stop.
        if should_stop and batch.chunks:
            spare_rows = 0
        if len(self._parked):
            self._parked = self._parked[self._seating.generating[self._parked]]
            spare_rows *= not np.isin(batch.decodes, self._parked).any()
        chains = self._speculation.grant(batch, self._seating.generating, spare_rows)
        drafts = 0 if chains is None else int(chains.sum()) - len(chains)
        states = self._grant_states(batch, drafts)
        seats, rule = batch.decodes, self._coda.rule(batch)
        rows = np.ones(len(seats) + len(batch.chunks), np.int64)
        if batch.chunks:
            rows[len(seats) :] = [seq.chunk for seq in batch.chunks]
            seats = np.append(seats, [seq.seat for seq in batch.chunks])
        joins = [self._join(seq) for seq in batch.chunks if not seq.joined]
        should_stop = should_stop if chains is None else None
        chunks = [self._chunk(seq, batch) for seq in batch.chunks]
        if not should_stop:  # or else it is not yet known how far they get
            chunks = [self._advance(chunk) for chunk in chunks]
        slots = self.cache.pool.take(needed + drafts * row_slots)
        plan = Plan(self._leaves, joins, seats, rows, slots, rule, chains, len(batch.decodes))
        if states is not None:
            plan.states, plan.snapshots = states, len(states) - drafts
        if batch.stops:
            plan.stops = np.full(len(seats), self._layout.sublayers)
            plan.stops[len(batch.decodes) :] = [chunk.stop for chunk in chunks]
        if should_stop:
            plan.should_stop, self._step_in_at = should_stop, self._next_window(batch, now)
        self._leaves = []
        self._pending.append(_Pending(plan, now, batch, chunks, []))
        return plan

    def reconcile(self, report: Report) -> None:
        """Take in the report of the oldest plan. Call `take_output` before the next."""
        pending = self._pending.popleft()
        self.cache.settle(pending.plan, report)
        self._mid_depth = report.mid_depth
        if drafting := report.drafting:
            self._stopwatch.count_drafts(drafting.counts)
        self._repeats = self._repeats + 1 if pending.batch.repeats and not drafting else 0
        is_whole = not (report.stopped_at or pending.batch.stops)
        if report.stopped_at:
            self._parked = np.union1d(self._parked, pending.batch.decodes)
        elif len(self._parked):
            left = np.setdiff1d(self._parked, pending.batch.decodes)
            is_whole, self._parked = is_whole and len(left) == len(self._parked), left
        if is_whole and (self._repeats % _LEARN_EVERY == 0 or self._layout.loops > 1):
            self._learn(pending.batch, report)
        self._count_time(pending, report, is_whole)

        chunks = pending.chunks
        if pending.plan.should_stop:
            wanted = (chunk for chunk in chunks if chunk.seq not in pending.aborted)
            chunks = [self._advance(chunk, report.stopped_at) for chunk in wanted]
        for seq, *_, end in chunks:
            if end:
                seq.computed = end
                self.cache.share(seq.seat, seq.shareable)
                self.cache.slide(seq.seat, end)
                if end >= seq.last_loop_from:
                    self.cache.end_prompt(seq.seat, end)
                self._room_changed = True
                if end == len(seq.tokens):
                    self._stopwatch.mark_first_token(seq.seat, seq.timeline)
        if report.scores:
            self._deliver_scores(report.scores)
        if report.tokens:
            self._deliver(report.tokens)
        for seq in pending.aborted:
            if seq.request.id in self._seqs:
                self._finish(seq, "abort")

    def take_output(self) -> Output:
        output, self._output = self._output, Output()
        return output

    def take_trace(self) -> StepTrace | None:
        """The core rows of the step just reconciled. Call it before the next plan."""
        if self._last_step is None:
            return None
        (began, writes), self._last_step = self._last_step, None
        seats, loops = writes.seats, writes.loops
        if self._layout.table_shape[1] > 1:  # and so there are several writes for a row
            seats, loops = seats[loops > 0], loops[loops > 0]
        return StepTrace(began, self._stopwatch.now, self._seating.request_ids[seats], seats, loops)

    def check_integrity(self) -> None:
        self.cache.check_integrity([pending.plan for pending in self._pending])

    def _grant_states(self, batch: Batch, drafts: int) -> Ints | None:
        """One for each draft, and as many of the snapshots that are due as there is room for."""
        if not (states := self.cache.states):
            return None
        lengths = self._seating.lengths[batch.decodes]
        due = states.snapshots_near(lengths, MAX_CHAIN * len(self._pending))
        for seq in batch.chunks:
            due += states.snapshots_in(seq.seat, seq.cursor, seq.cursor + seq.chunk)
        return states.pool.take(min(drafts + due, states.pool.available))

    def _look_at_clock(self, arrived: float = math.inf) -> float:
        self._now, wake_at = self._clock(), self.wake_at
        if self._pending and self._pending[-1].plan.should_stop:
            return self._now  # in mid-step: its report will say how much of this time was work
        if self._seqs and wake_at is None:
            self._slowdown.worked(self._now)
        else:
            self._slowdown.woke(self._now, arrived if wake_at is None else min(arrived, wake_at))
        return self._now

    def _on_seat(self, seq: Sequence) -> None:
        self._stopwatch.sit(seq.seat, self._now, self._slowdown.lost)
        self._targets.sit(seq, self._queues[seq.request.workload].workload.target_gap_ms)

    def _is_worth_stopping(self, batch: Batch) -> bool:
        """Whether a step is long, and holds what could be cancelled or outranked."""
        if self._layout.sublayers == 1:
            return False
        if not batch.chunks and batch.lead == self._ranked[0].workload.priority:
            return False
        return batch.seconds(self.costs) > _LONG_STEP * self.costs.predict(Work(1))

    def _outranks(self, workload: Workload, batch: Batch) -> bool:
        if batch.lead is None or workload.priority != batch.lead:
            return batch.lead is not None and workload.priority < batch.lead
        # Among equals, a prompt that has a deadline need not wait for one that has none.
        has_none = all(seq.deadline == math.inf for seq in batch.chunks)
        return bool(workload.target_ttft_ms and batch.chunks and has_none)

    def _note_arrival(self, seq: Sequence) -> None:
        queue = self._queues[seq.request.workload]
        if (
            self._pending
            and seq.seat < 0
            and self._outranks(queue.workload, self._pending[-1].batch)
        ):
            self._step_in_at = min(self._step_in_at, queue.window_closes)

    def _next_window(self, batch: Batch, now: float) -> float:
        """When a window next lets go of requests that outrank a batch."""
        waiting = (q for q in self._ranked if q.line and self._outranks(q.workload, batch))
        return min((q.window_closes for q in waiting if q.window_closes > now), default=math.inf)

    def _charge(self, batch: Batch) -> None:
        self._budget.charge(batch, self._ranked)
        self._shares.charge(batch, self._ranked)

    def _admit(self, now: float) -> bool:
        contested = False
        for queue in self._ranked:
            if not (queue.unstarted or queue.line or queue.overload.pressure):
                continue
            while queue.times_out <= now:
                self._finish(next(iter(queue.unstarted)), "timeout")
            if target := queue.workload.overload_queue_ms:
                queue.overload.update(now, queue.longest_wait(now), target / 1000)
            # Whose minimum share is due, and who may be preempted, can change with any step.
            contested |= bool(queue.line) and len(queue.seated) < self.running
        self._was_idle |= not self._seating.seqs
        if self._room_changed or contested or now >= self._admission.window_closes:
            if not self._admission.run(now, may_preempt=not self._pending):
                self._room_changed = True
                return False
            self._room_changed = False
        return True

    def _join(self, seq: Sequence) -> Join:
        self._queues[seq.request.workload].unstarted.pop(seq, None)
        self._coda.count(seq.request, 1)
        return self._seating.join(seq)

    def _chunk(self, seq: Sequence, batch: Batch) -> _Chunk:
        work, stop = Work().with_prompt(seq.chunk, seq.cursor), self._layout.sublayers
        if seq in batch.stops:  # it counts as so many rows as would take as long
            stop, bounds = batch.stops[seq], self._layout.sublayer_bounds
            share = bounds[stop] - bounds[seq.chunk_sublayer]
            work = Work(*(math.ceil(share * count) for count in work))
        return _Chunk(seq, work, seq.cursor < seq.lost, stop, 0)

    def _settle_chunks(self, last: _Pending) -> bool:
        """Whether it is known how far a running step's chunks get: only once it can't stop."""
        if last.plan.should_stop and last.plan.goes_through:
            last.plan.should_stop = None
            last.chunks[:] = [c if c.seq in last.aborted else self._advance(c) for c in last.chunks]
        return not last.plan.should_stop

    def _advance(self, chunk: _Chunk, stopped_at: int = 0) -> _Chunk:
        seq = chunk.seq
        stop = max(seq.chunk_sublayer, min(chunk.stop, stopped_at or chunk.stop))
        if not seq.advance_chunk(self._layout, stop):
            return chunk
        if not seq.unplanned:
            self._seating.start_generating(seq)
        return chunk._replace(end=seq.cursor)

    def _learn(self, batch: Batch, report: Report) -> None:
        work = batch.work
        if report.drafting and (drafts := report.core_rows - work.rows) > 0:
            work = work.with_decodes(drafts, drafts * work.decode_context // work.decodes)
        self.costs.observe(work, (report.core_seconds + report.outer_seconds) / report.steps)
        if not batch.chunks and self._layout.loops > 1:
            self._coda.observe(report)

    def _count_time(self, pending: _Pending, report: Report, is_whole: bool) -> None:
        watch, work, slowdown = self._stopwatch, pending.batch.work, self._slowdown
        self._now, excess = self._clock(), 0.0
        if report.core_rows and is_whole:
            context = (work.decode_context + work.prompt_context) * report.core_rows // work.rows
            seconds = report.core_seconds / report.steps
            excess = slowdown.excess(seconds, report.core_rows, work.decodes, context)
        slowdown.worked(self._now, report.core_seconds + report.outer_seconds, excess)
        if self._was_idle:
            watch.now, self._was_idle = max(watch.now, pending.time), False
        for join in pending.plan.joins:
            timeline = self._seating.seqs[join.seat].timeline
            watch.start(join.seat, timeline, pending.time, len(report.seats))
        self._last_step = watch.now, report.writes
        self.busy_seconds += self._now - watch.now
        if is_whole:
            self._speculation.observe(pending.batch, report, self._now - watch.now)
        if is_whole and pending.chunks:
            computing = report.core_seconds + report.outer_seconds
            self.costs.observe_host((self._now - watch.now - computing) / report.steps)
        if pending.batch.is_for_target and not report.stopped_at:
            self._targets.observe(pending.batch.seconds(self.costs), self._now - watch.now)
        if self._repeats % _SHARE_EVERY == 0 or self._step_shares[0] != self._seating.changes:
            self._step_shares = self._seating.changes, self._share_step(pending, report)
        watch.count(report.seats, report.steps, self._now, slowdown.lost, self._step_shares[1])

    def _share_step(self, pending: _Pending, report: Report) -> Floats:
        chunks = [(chunk.seq.seat, chunk.work, chunk.is_repeat) for chunk in pending.chunks]
        too_late = self._stopwatch.came_after(max(self._stopwatch.now, pending.time))
        decoding = report.seats[: len(report.seats) - len(chunks)]
        work = pending.batch.work
        if pending.batch.stops:
            work = Work(work.decodes, 0, work.decode_context)
            work = Work(
                *map(sum, zip(work, *(chunk.work for chunk in pending.chunks), strict=True))
            )
        return step_shares(self.costs, work, decoding, chunks, too_late, self._ranked)

    def _deliver_scores(self, scores: Scores) -> None:
        for seat in dict.fromkeys(scores.seats.tolist()):
            seq = self._seating.seqs[seat]
            fresh = (scores.seats == seat) & (scores.positions >= seq.scored)
            if fresh.any():
                samples = Samples._make(array[fresh] for array in scores.samples)
                self._output.prompt_scores.append(PromptScores(seq.request.id, seq.scored, samples))
                seq.scored += len(samples.tokens)

    def _deliver(self, new: NewTokens) -> None:
        ended = new.states.nonzero()[0]
        endings = list(zip(new.seats[ended].tolist(), new.states[ended].tolist(), strict=True))
        if any(state == BROKEN for _, state in endings):
            sound = new.states != BROKEN
            samples = Samples._make(array[sound] for array in new.samples)
            new = NewTokens._make([*(array[sound] for array in new[:-1]), samples])
        self._seating.record(new)
        if (late_gaps := self._targets.count(new.seats, self._now)) is not None:
            self._stopwatch.mark_tokens(new.seats, late_gaps)
        output = self._output
        output.request_ids = self._seating.request_ids[new.seats]
        output.samples, output.depths = new.samples, new.depths
        if self._layout.window:
            for row in np.flatnonzero(new.positions % BLOCK_TOKENS == 0):
                self.cache.slide(int(new.seats[row]), int(new.positions[row]))
                self._room_changed = True
        for seat, state in endings:
            seq = self._seating.seqs[seat]
            if state == FULL and self._outgrew_short_context(seq):
                self._preempt(seq, "preemption.long_context")
                seq.request = dataclasses.replace(seq.request, long_context=True)
            else:
                self._finish(seq, _REASONS[state])

    def _outgrew_short_context(self, seq: Sequence) -> bool:
        is_wanted = not any(seq in pending.aborted for pending in self._pending)
        return is_wanted and self._seating.lengths[seq.seat] < len(seq.tokens) + seq.tokens_left

    def _preempt(self, seq: Sequence, reason: Cause) -> None:
        had_joined, timeline = seq.joined, seq.timeline
        self._unseat(seq)
        if had_joined:
            timeline.preemptions, timeline.preempted_for = timeline.preemptions + 1, reason
        seq.lost = max(seq.lost, seq.computed) if timeline.preemptions else 0
        self._queues[seq.request.workload].enter_line(seq, self._now, first=True)
        self._room_changed = True

    def _finish(self, seq: Sequence, reason: FinishReason) -> None:
        queue = self._queues[seq.request.workload]
        if seq.seat >= 0:
            self._shares.charge_prompt(queue, seq)
            self._unseat(seq)
        else:
            queue.leave_line(seq, self._now, served=False)
        queue.unstarted.pop(seq, None)
        del self._seqs[seq.request.id]
        self._room_changed = True
        self._output.finished.append(seq.finished(reason, self._now))

    def _unseat(self, seq: Sequence) -> None:
        if seq.joined:
            self._leaves.append(seq.seat)
            self._coda.count(seq.request, -1)
        self._stopwatch.collect(seq.seat, seq.timeline, self._now, self._slowdown.lost)
        self._targets.stand(seq)
        self._queues[seq.request.workload].stand(seq)
        self._prefixes[seq.request.id] = self._seating.unseat(seq)
        if len(self._prefixes) > 2 * self._layout.seats:
            del self._prefixes[next(iter(self._prefixes))]
