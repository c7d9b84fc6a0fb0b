"""Queues each step while the one before still runs, and reports a step late.

    host     queue prelude and core of 2 | wait for 1 | queue coda of 2 | report 1 | plan 3 ...
    device   ... core of 1, coda of 1                 | prelude and core of 2, coda of 2 ...

So a core is queued before the last step's tokens and exits are known. The host assumes that no
request ended and no token exited, and corrects that after the wait. A token that may have exited is
*unsure*: its rows carry conditions, so the device acts on the exit at once.

Drafts follow from the last step's tokens, so a step with drafts waits first.

What is queued can't be taken back. So a step that may stop is queued a group of layers at a time
(`sweep.py`), over two calls of `run`: the first ends with the report of the step before.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from depthbatch.backends.conditions import ALWAYS, IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.sampling import Samples
from depthbatch.engine.runner.base import BaseRunner
from depthbatch.engine.runner.batch import NO_ROWS, ROW, RowBatch
from depthbatch.engine.runner.device.interface import Outcome, QueuedStages
from depthbatch.engine.runner.device.sweep import Sweep
from depthbatch.engine.runner.rules.drafts import any_repeats, take_chains
from depthbatch.engine.runner.rules.jit import compiled
from depthbatch.engine.runner.rules.slots import claim_slots, claim_states
from depthbatch.engine.runner.rules.state import (
    CHAINS,
    IN_FLIGHT,
    LEAVING,
    LOOPING,
    SAMPLED,
    SCORED,
    STARTED,
)
from depthbatch.engine.runner.rules.step import (
    end_loop,
    find_looping,
    open_plan,
    start_tokens,
    take_leavers,
)
from depthbatch.engine.steps import CodaRule, Join, Layout, Plan, Report, Scores, Writes

_RULES = (
    open_plan, start_tokens, claim_slots, find_looping, end_loop, take_chains, take_leavers,
    any_repeats, claim_states,
)  # fmt: skip
# With fewer prompt rows a step is not worth stopping, and its groups would be too short to hide the
# host's time. Where steps are small, a quarter of one is enough.
_LONG_PROMPT_ROWS = 512


@dataclass
class _Step:
    """A step that is queued in full."""

    report: Report  # as far as it is known
    drafts: bool
    unsure: RowBatch
    refills: bool = False  # whether the unsure tokens are drawn from, if they are done
    scored: RowBatch = NO_ROWS
    sampled: RowBatch = NO_ROWS
    chained: int = 0  # how many of the last of those are of chains
    wait: Callable[[], Outcome] | None = None


class _OpenStep(NamedTuple):
    """A step whose core is still being queued."""

    plan: Plan
    report: Report
    sweep: Sweep


class DeviceRunner(BaseRunner):
    def __init__(self, layout: Layout, stages: QueuedStages, replays_exits: bool = False) -> None:
        super().__init__(layout, stages)
        self.stages, self._replays_exits = stages, replays_exits
        self._first_exit = np.zeros(layout.seats, np.int64)  # the earliest loop that may be last
        self._queued: _Step | None = None
        self._open: _OpenStep | None = None
        self._long_rows = min(_LONG_PROMPT_ROWS, layout.rows // 4)
        self._no_exits = np.zeros(layout.rows, np.bool_)
        self._own = self._state.seats
        # Now, or the first request would wait for them.
        for rule in _RULES:
            compiled(rule)

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return self._go_on(*self._open) if self._open else self._finish(None)
        drafts = self._wants_drafts(plan)
        due = self._finish(None) if drafts else None
        began = time.perf_counter()
        self.stages.begin_step()
        self._change_seats(plan)
        state, chains = self._state, self._chain_lengths(plan, drafts)
        live = compiled(open_plan)(state, plan.seats, plan.rows, chains)
        self._prelude(plan, drafts)
        may_stop = bool(plan.should_stop) and not drafts and self._is_long(plan)
        used, sweep = self._core(plan, may_stop)
        # The scheduler weighs drafts by these costs, so they bear the device's idle time.
        idle_seconds = time.perf_counter() - began if drafts else 0.0

        writes, unused = state.copy_writes(plan.slots[:used]), plan.slots[used:]
        report = Report(state.granted[:live].copy(), writes, unused, None, False, 0.0, idle_seconds)
        report.state_writes = self._state_writes(plan)
        due = due or self._finish(report)
        if sweep and plan.should_stop:
            sweep.queue_second(plan.should_stop)
            self._open = _OpenStep(plan, report, sweep)
        else:
            self._close(plan, report, drafts)
        return due

    def _is_long(self, plan: Plan) -> bool:
        return int(plan.rows[plan.decodes :].sum()) >= self._long_rows

    def _go_on(self, plan: Plan, report: Report, sweep: Sweep) -> Report | None:
        assert plan.should_stop
        self._open, report.stopped_at = None, sweep.queue_until(plan.should_stop)
        self._close(plan, report, drafts=False)
        return self._finish(None) if report.stopped_at else None

    def _close(self, plan: Plan, report: Report, drafts: bool) -> None:
        """Queue the rest of a step, after as much of its core as is to run."""
        plan.goes_through = not report.stopped_at
        compiled(end_loop)(self._state, self._no_exits, report.stopped_at or self._layout.sublayers)
        self._queued = step = self._coda(plan.coda, report, drafts)
        step.wait = self.stages.end_step()

    def _wants_drafts(self, plan: Plan) -> bool:
        if self._layout.loops > 1:
            return self._has_drafts(plan)
        drafting = self._drafted and bool(self._own["drafting"].any())
        if plan.chains is None or drafting:
            return drafting
        # Drafts by lookup are rare in most text, and not worth a wait until it repeats itself.
        return compiled(any_repeats)(self._state, plan.seats[: plan.decodes][plan.chains > 1])

    def _seat(self, join: Join) -> None:
        super()._seat(join)
        seat, request = join.seat, join.request
        self.stages.send_seat(seat, join.cached_slots, len(join.tokens), len(join.known_depths))
        by_rule = request.exit_rule.min_depth if request.exit_rule else request.depth
        self._first_exit[seat] = 1 if self._replays_exits else by_rule

    def _prelude(self, plan: Plan, drafts: bool) -> None:
        compiled(start_tokens)(self._state, plan.coda.refill)
        if self._layout.states:
            compiled(claim_states)(self._state, plan.states, plan.snapshots)
        new, following, last = self._rows(STARTED), NO_ROWS, self._queued
        if last and last.refills:
            following = self._following(last.unsure[self._own["granted"][last.unsure.seats] != 0])
            compiled(claim_slots)(self._state, following.records, False)
        if rows := new + following:
            outer = self._layout.outer_planes
            slots = np.concatenate(
                [
                    _by_row(plan.slots, len(new) * outer, len(new), outer),
                    _by_row(plan.slots, len(rows) * outer, len(following), outer),
                ]
            )
            tokens = self.stages.sampling.tokens[rows.seats, rows.positions] if drafts else None
            conditions = _in_turn(ALWAYS, len(new), IF_DONE, len(following))
            self.stages.prelude(rows, conditions, slots, tokens)

    def _core(self, plan: Plan, may_stop: bool) -> tuple[int, Sweep | None]:
        """Returns how many of the plan's slots the step has used, and what is left to queue."""
        any_parked = compiled(find_looping)(self._state)
        last, rows, groups = self._queued, self._rows(LOOPING), self._layout.loop_planes
        used = compiled(claim_slots)(self._state, rows.records, True)
        if not rows:
            return used, None
        conditions = np.full(len(rows), ALWAYS)
        if last and last.unsure:
            unsure = self._by_seat(last.unsure.seats)[rows.seats]
            conditions[unsure] = NEXT_IF_DONE if last.refills else UNLESS_DONE
        if not (may_stop or any_parked or plan.stops is not None):
            self.stages.core(rows, conditions, _by_row(plan.slots, used, len(rows), groups))
            return used, None

        slots, begins = np.zeros((len(rows), groups), np.int32), rows.records["sublayer"] == 0
        slots[begins] = _by_row(plan.slots, used, int(begins.sum()), groups)
        sweep = Sweep(self.stages, rows, conditions, slots, self._spans(rows, plan))
        if may_stop:
            return used, sweep
        sweep.queue_all()
        return used, None

    def _coda(self, rule: CodaRule, report: Report, drafts: bool) -> _Step:
        state = self._state
        chains = self._rows(CHAINS) if drafts and compiled(take_chains)(state) else NO_ROWS
        rows = self._looping()
        if rows:
            decodes = rows.positions >= self._own["known"][rows.seats]
            may_exit = rows.loops >= self._first_exit[rows.seats]
            rows = rows[decodes & may_exit & (rows.records["sublayer"] == 0)]
        step = _Step(report, drafts, rows)
        # A head is cheap, so it also runs on tokens that may have exited. Layers are not, so they
        # wait for tokens that are known to have.
        eager = rule.refill and bool(step.unsure) and not self._layout.outer_planes
        due = compiled(take_leavers)(state, rule.min_batch, rule.max_wait, eager or bool(chains))
        report.mid_depth = self._count_in_flight(state) > 0
        if not due:
            return step

        step.refills, step.scored, step.chained = rule.refill, self._rows(SCORED), len(chains)
        others = step.unsure + chains if step.refills else chains
        step.sampled = self._rows(SAMPLED) + others

        def conditions(rows: RowBatch, chained: int) -> Ints:
            return _in_turn(IF_DONE, len(rows) - chained, ALWAYS, chained)

        if self._layout.outer_planes:
            rows = self._rows(LEAVING) + others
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
        report.core_rows = int(np.count_nonzero(report.writes.loops))
        if rows := step.scored:
            report.scores = Scores(rows.seats, rows.positions + 1, outcome.samples[0])

        if gone := step.unsure:
            gone = gone[outcome.done[gone.hidden] & (self._own["live"][gone.seats] != 0)]
            gone.depths[:] = gone.loops
        if gone:
            self._keep(~self._by_seat(gone.seats), NO_ROWS if step.refills else gone)
        if step.sampled:
            self._take_samples(step, outcome.samples[-1], outcome.done)
        if step.drafts:
            report.drafting = self._take_drafting()
        if later:
            self._correct(later, step, gone)
        return report

    def _take_samples(self, step: _Step, samples: Samples, done: Flags) -> None:
        rows = step.sampled
        ran = done[rows.hidden]
        rows.depths[ran] = rows.loops[ran]
        ran &= self._own["live"][rows.seats] != 0
        ran[len(rows) - step.chained :] = True
        step.report.head_rows = int(np.count_nonzero(ran))
        if ran.any():
            samples = Samples._make(array[ran] for array in samples)
            step.report.tokens = self._accept(rows[ran], step.chained, samples)

    def _correct(self, later: Report, step: _Step, gone: RowBatch) -> None:
        """Make the report and the state say what the next step's rows turned out to be."""
        outer, live, writes = self._layout.outer_planes, self._own["live"] != 0, later.writes
        if not step.unsure and live[later.seats].all():
            return
        later.seats = later.seats[live[later.seats]]
        is_loop, exited = writes.planes >= outer, self._by_seat(gone.seats)[writes.seats]
        void, moved = ~live[writes.seats], NO_ROWS
        if step.refills:
            moved = self._following(gone[self._by_seat(later.seats)[gone.seats]])
            self._own["cursor"][moved.seats] += 1
            groups = (writes.planes[exited & is_loop] - outer) % self._layout.loop_planes
            writes.planes[exited & is_loop] = outer + groups
            writes.loops[exited & is_loop] = groups == 0
            writes.positions[exited & is_loop] += 1
            void |= self._by_seat(step.unsure.seats)[writes.seats] & ~exited & ~is_loop
        else:
            void |= exited
        self._keep(live, moved)
        later.writes = Writes._make(column[~void] for column in writes)
        later.unused_slots = np.concatenate([writes.slots[void], later.unused_slots])

    def _rows(self, which: int) -> RowBatch:
        if not self._state.counts[which]:
            return NO_ROWS
        # As integers, or NumPy would copy a field at a time.
        return RowBatch(self._state.rows(which).view(np.int64).copy().view(ROW))

    def _looping(self) -> RowBatch:
        compiled(find_looping)(self._state)
        return self._rows(LOOPING)

    def _keep(self, seats: Flags, added: RowBatch) -> None:
        """Keep only these seats' rows in flight, and add some."""
        rows = RowBatch(self._state.rows(IN_FLIGHT))
        self._state.set_in_flight((rows[seats[rows.seats]] + added).records)

    def _following(self, rows: RowBatch) -> RowBatch:
        """The next token of each, which takes over its hidden state."""
        depths = self._own["full_depth"][rows.seats]
        return RowBatch.new(rows.seats, rows.positions + 1, rows.hidden, depths)

    def _by_seat(self, seats: Ints) -> Flags:
        flags = np.zeros(self._layout.seats, np.bool_)
        flags[seats] = True
        return flags


def _in_turn(first: int, first_rows: int, second: int, second_rows: int) -> Ints:
    """One condition for the first rows, and another for the rest."""
    conditions = np.full(first_rows + second_rows, first)
    conditions[first_rows:] = second
    return conditions


def _by_row(slots: Ints, end: int, rows: int, groups: int) -> Ints:
    """The slots up to `end` that `claim_slots` gave these rows, as [row, group]."""
    return slots[end - rows * groups : end].reshape(groups, rows).T
