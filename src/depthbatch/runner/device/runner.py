"""Queues each step while the one before still runs, and reports a step late.

    host     queue prelude and core of 2 | wait for 1 | queue coda of 2 | report 1 | plan 3 ...
    device   ... core of 1, coda of 1                 | prelude and core of 2, coda of 2 ...

So a core is queued before the last step's tokens and exits are known. The books assume that no
request ended and no token exited, and are put right after the wait. A token that may have exited is
*unsure*: its rows carry conditions, so the device acts on the exit at once.

Drafts follow from the last step's tokens, so a step with drafts waits first.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from depthbatch.arrays import Flags, Ints
from depthbatch.kernels.conditions import ALWAYS, IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.kernels.sampling import Samples
from depthbatch.runner.base import NO_ROWS, BaseRunner, Grant
from depthbatch.runner.device.interface import Outcome, QueuedStages
from depthbatch.runner.flight import Flight
from depthbatch.steps import Join, Layout, Plan, Report, Scores, Writes


@dataclass
class _Step:
    """One that is queued in full."""

    report: Report  # as far as it is known
    drafts: bool
    unsure: Flight
    refills: bool = False  # whether the unsure tokens are drawn from, if they are done
    scored: Flight = NO_ROWS
    sampled: Flight = NO_ROWS
    chained: int = 0  # how many of the last of those are of chains
    wait: Callable[[], Outcome] | None = None


class DeviceRunner(BaseRunner):
    def __init__(self, layout: Layout, stages: QueuedStages, replays_exits: bool = False) -> None:
        super().__init__(layout, stages)
        self.stages, self._replays_exits = stages, replays_exits
        self._first_exit = np.zeros(layout.seats, np.int64)  # the earliest loop that may be last
        self._queued: _Step | None = None

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return self._finish(None)
        drafts = self._wants_drafts(plan)
        due = self._finish(None) if drafts else None
        began = time.perf_counter()
        self.stages.begin_step()
        grant = self._open(plan)
        self._prelude(grant, drafts)
        self._core(grant)
        # The scheduler weighs drafts by these costs, so they bear the device's idle time.
        idle_seconds = time.perf_counter() - began if drafts else 0.0

        writes, unused = grant.account()
        report = Report(grant.seats, writes, unused, None, False, 0.0, idle_seconds)
        due = due or self._finish(report)
        self._queued = step = self._coda(grant, report, drafts)
        step.wait = self.stages.end_step()
        return due

    def _wants_drafts(self, plan: Plan) -> bool:
        chains = self._chains
        if self._layout.loops > 1:
            return plan.chains is not None or chains.may_hold_drafts
        if plan.chains is None or chains.active.any():
            return bool(chains.active.any())
        # Drafts by lookup are rare in most text, and not worth a wait until it repeats itself.
        streams = plan.seats[: plan.streams][plan.chains > 1]
        return any(map(chains.repeats_itself, streams.tolist()))

    def _seat(self, join: Join) -> None:
        super()._seat(join)
        seat, request = join.seat, join.request
        self.stages.send_seat(seat, join.cached_slots, len(join.tokens), len(join.settled_depths))
        by_rule = request.exit_rule.min_depth if request.exit_rule else request.depth
        self._first_exit[seat] = 1 if self._replays_exits else by_rule

    def _prelude(self, grant: Grant, drafts: bool) -> None:
        at, last = self._at, self._queued
        has_room = at.cursor[grant.seats] < at.limit[grant.seats] - 1
        new = self._start(grant, self._count_starts(grant, drafts) * has_room)
        following = NO_ROWS
        if last and last.refills:
            following = _following(last.unsure[grant.by_seat[last.unsure.seats]], at.full_depth)
            if self._layout.outer_planes:
                grant.fill(following.seats, 0, following.positions)
        if rows := new + following:
            # These rows took the plan's first slots, if they need any.
            slots = grant.plan.slots[: len(rows)] * self._layout.outer_planes
            tokens = self.stages.sampling.tokens[rows.seats, rows.positions] if drafts else None
            conditions = np.repeat([ALWAYS, IF_DONE], [len(new), len(following)])
            self.stages.prelude(rows, conditions, slots, tokens)

    def _core(self, grant: Grant) -> None:
        last, running = self._queued, self._looping(grant)
        if not (rows := self._flight[running]):
            return
        conditions = np.full(len(rows), ALWAYS)
        if last and last.unsure:
            unsure = self._by_seat(last.unsure.seats)[rows.seats]
            conditions[unsure] = NEXT_IF_DONE if last.refills else UNLESS_DONE
        slots = grant.fill(rows.seats, self._layout.outer_planes + rows.loops, rows.positions)
        self.stages.core(rows, conditions, slots)
        self._flight.loops[running] += 1

    def _coda(self, grant: Grant, report: Report, drafts: bool) -> _Step:
        chains = self._take_chains() if drafts else NO_ROWS
        rows, rule = self._flight[self._looping(grant)], grant.plan.coda
        is_stream = rows.positions >= self._at.settled[rows.seats]
        step = _Step(report, drafts, rows[is_stream & (rows.loops >= self._first_exit[rows.seats])])
        # A head alone is cheap enough to run in hope. Layers wait for tokens known to be done.
        hopeful = rule.refill and bool(step.unsure) and not self._layout.outer_planes
        leavers = self._take_leavers(grant.by_seat, rule, forced=hopeful or bool(chains))
        report.mid_depth = self._is_mid_depth(grant)
        if leavers is None:
            return step

        step.refills, step.scored, step.chained = rule.refill, leavers.scored, len(chains)
        others = step.unsure + chains if step.refills else chains
        step.sampled = leavers.sampled + others

        def conditions(rows: Flight, chained: int) -> Ints:
            return np.repeat([IF_DONE, ALWAYS], [len(rows) - chained, chained])

        if self._layout.outer_planes:
            rows = leavers.coda + others
            self.stages.coda(rows, conditions(rows, len(chains)))
        for rows, chained in ((step.scored, 0), (step.sampled, len(chains))):
            if rows:
                self.stages.sample(rows, conditions(rows, chained))
        return step

    def _finish(self, later: Report | None) -> Report | None:
        """Wait for the queued step. `later` is of the next, if its core is queued already."""
        step, self._queued = self._queued, None
        if step is None or step.wait is None:
            return None
        outcome, report = step.wait(), step.report
        report.core_seconds = outcome.core_seconds
        report.outer_seconds += outcome.outer_seconds
        report.core_rows = int(np.count_nonzero(report.writes.planes >= self._layout.outer_planes))
        if rows := step.scored:
            report.scores = Scores(rows.seats, rows.positions + 1, outcome.samples[0])

        gone = step.unsure[outcome.done[step.unsure.places] & self._live[step.unsure.seats]]
        gone.depths[:] = gone.loops
        if gone:
            self._flight = self._flight[~self._by_seat(gone.seats)[self._flight.seats]]
            self._flight += NO_ROWS if step.refills else gone
        if step.sampled:
            self._take_samples(step, outcome.samples[-1], outcome.done)
        if step.drafts:
            report.drafting = self._chains.report()
        if later:
            self._correct(later, step, gone)
        return report

    def _take_samples(self, step: _Step, samples: Samples, done: Flags) -> None:
        rows = step.sampled
        ran = done[rows.places]
        rows.depths[ran] = rows.loops[ran]
        ran &= self._live[rows.seats]
        ran[len(rows) - step.chained :] = True
        step.report.head_rows = int(np.count_nonzero(ran))
        if ran.any():
            samples = Samples._make(array[ran] for array in samples)
            step.report.tokens = self._accept(rows[ran], step.chained, samples)

    def _correct(self, later: Report, step: _Step, gone: Flight) -> None:
        """Make the books say what the next step's rows turned out to be."""
        outer, live, writes = self._layout.outer_planes, self._live, later.writes
        if not step.unsure and live[later.seats].all():
            return
        later.seats = later.seats[live[later.seats]]
        self._flight = self._flight[live[self._flight.seats]]
        is_loop, exited = writes.planes >= outer, self._by_seat(gone.seats)[writes.seats]
        void = ~live[writes.seats]
        if step.refills:
            moved = _following(gone[self._by_seat(later.seats)[gone.seats]], self._at.full_depth)
            moved.loops[:] = 1
            self._at.cursor[moved.seats] += 1
            self._flight += moved
            writes.planes[exited & is_loop] = outer
            writes.positions[exited & is_loop] += 1
            void |= self._by_seat(step.unsure.seats)[writes.seats] & ~exited & ~is_loop
        else:
            void |= exited
        later.writes = Writes._make(column[~void] for column in writes)
        later.unused_slots = np.concatenate([writes.slots[void], later.unused_slots])


def _following(rows: Flight, full_depth: Ints) -> Flight:
    """The next token of each, in the same place."""
    return Flight.new(rows.seats, rows.positions + 1, rows.places, full_depth[rows.seats])
