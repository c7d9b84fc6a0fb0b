"""The CPU's runner: it calls a model's stages between the rules, and reports at once."""

import functools
from collections.abc import Callable

import numpy as np

from depthbatch.core.arrays import NO_INTS
from depthbatch.engine.runner.base import BaseRunner
from depthbatch.engine.runner.batch import RowBatch, Stages
from depthbatch.engine.runner.rules.drafts import take_chains
from depthbatch.engine.runner.rules.jit import Flags, Int32s, Int64s, compiled
from depthbatch.engine.runner.rules.slots import (
    SlotTable,
    claim_slots,
    claim_states,
    fill_table,
    share_last_slots,
)
from depthbatch.engine.runner.rules.state import (
    CHAINS,
    LEAVING,
    LOOPING,
    SAMPLED,
    SCORED,
    STARTED,
    RunnerState,
    append,
    rows_of,
)
from depthbatch.engine.runner.rules.step import (
    end_loop,
    find_looping,
    open_plan,
    start_tokens,
    take_leavers,
)
from depthbatch.engine.steps import Layout, Plan, Report, Scores

_NO_EXITS = NO_INTS.astype(bool)


class HostRunner(BaseRunner):
    def __init__(self, layout: Layout, stages: Stages, clock: Callable[[], float]) -> None:
        super().__init__(layout, stages)
        self.stages, self._clock = stages, clock
        self._before_core, self._after_core = compiled(_before_core), compiled(_after_core)
        lists = self._state.lists
        # Steps in a row have batches of one size, so their views are made once.
        self._rows = functools.lru_cache(64)(lambda which, count: RowBatch(lists[which, :count]))

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return None
        self._change_seats(plan)
        state, stages, clock, rows = self._state, self.stages, self._clock, self._rows
        min_batch, max_wait, refill = plan.coda
        drafts = self._has_drafts(plan)
        chains = self._chain_lengths(plan, drafts)

        began = clock()
        live, started, looping, used, any_parked = self._before_core(
            state,
            stages.table,
            plan.seats,
            plan.rows,
            chains,
            plan.slots,
            refill,
            plan.states,
            plan.snapshots,
        )
        if started:
            stages.prelude(rows(STARTED, started))
        core_began = clock()
        should_stop, reached = None if drafts else plan.should_stop, self._layout.sublayers
        if looping and (any_parked or should_stop or plan.stops is not None):
            reached, exits = self._sweep(rows(LOOPING, looping), plan, should_stop)
        else:
            exits = stages.core(rows(LOOPING, looping)) if looping else _NO_EXITS
        core_seconds = clock() - core_began
        leaving, scored, sampled, chained = self._after_core(
            state, stages.table, exits, reached, min_batch, max_wait, drafts
        )
        tokens = scores = None
        if leaving:
            stages.coda(rows(LEAVING, leaving))
        if scored:
            batch = rows(SCORED, scored)
            scores = Scores(batch.seats.copy(), batch.positions + 1, stages.sample(batch))
        if sampled:
            batch = rows(SAMPLED, sampled)
            tokens = self._accept(batch, chained, stages.sample(batch))

        return Report(
            plan.seats if live == len(plan.seats) else state.granted[:live].copy(),
            state.copy_writes(plan.slots[:used]),
            plan.slots[used:],
            tokens,
            mid_depth=self._count_in_flight(state) > 0,
            core_seconds=core_seconds,
            outer_seconds=clock() - began - core_seconds,
            scores=scores,
            drafting=self._take_drafting() if drafts else None,
            state_writes=self._state_writes(plan),
            core_rows=looping,
            head_rows=sampled,
            stopped_at=reached % self._layout.sublayers,
        )

    def _sweep(
        self, rows: RowBatch, plan: Plan, should_stop: Callable[[], bool] | None
    ) -> tuple[int, Flags]:
        """Go through the loop once. Says how far it got, and which rows exit."""
        exits = np.zeros(len(rows), np.bool_)
        for first, end, running in self._spans(rows, plan):
            reached, marks = self.stages.sublayers(rows[running], first, end, should_stop)
            if reached < end:
                return reached, exits
            exits[running] = marks[: np.count_nonzero(running)]
        return self._layout.sublayers, exits


def _before_core(
    state: RunnerState,
    table: SlotTable,
    seats: Int64s,
    allowed: Int64s,
    chains: Int64s,
    slots: Int32s,
    refill: bool,
    states: Int32s,
    snapshots: int,
) -> tuple[int, int, int, int, bool]:
    """Counts live seats, rows of the prelude and the core, and slots; and says if any is parked."""
    live = open_plan(state, seats, allowed, chains)
    start_tokens(state, refill)
    if state.has_states:
        claim_states(state, states, snapshots)
    any_parked = find_looping(state)
    used = claim_slots(state, rows_of(state, LOOPING), True)
    fill_table(state, table, slots)
    return live, state.counts[STARTED], state.counts[LOOPING], used, any_parked


def _after_core(
    state: RunnerState,
    table: SlotTable,
    exits: Flags,
    reached: int,
    min_batch: int,
    max_wait: float,
    drafts: bool,
) -> tuple[int, int, int, int]:
    """Counts the rows of the coda, those to score, those to sample, and the chains' among them."""
    end_loop(state, exits, reached)
    share_last_slots(state, table, rows_of(state, LOOPING))
    chained = take_chains(state) if drafts else 0
    take_leavers(state, min_batch, max_wait, chained > 0)
    for row in state.lists[CHAINS, :chained]:
        if state.outer_planes:
            append(state, LEAVING, row)
        append(state, SAMPLED, row)
    return state.counts[LEAVING], state.counts[SCORED], state.counts[SAMPLED], chained
