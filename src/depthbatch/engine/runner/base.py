"""What the CPU's runner and the GPU's share: requests take seats, and results become reports."""

import itertools
from collections.abc import Iterator

import numpy as np

from depthbatch.core.arrays import NO_INTS, Flags, Ints
from depthbatch.core.sampling import Samples
from depthbatch.engine.runner.batch import RowBatch, Seats
from depthbatch.engine.runner.rules.jit import compiled
from depthbatch.engine.runner.rules.state import DROPPED, RunnerState, count_in_flight
from depthbatch.engine.runner.rules.step import accept
from depthbatch.engine.steps import Drafting, Join, Layout, NewTokens, Plan, Writes


class BaseRunner:
    def __init__(self, layout: Layout, seats: Seats) -> None:
        self._layout, self._seats = layout, seats
        self._state = RunnerState(layout, seats.sampling)
        self._accept_tokens, self._count_in_flight = compiled(accept), compiled(count_in_flight)
        self._drafted = False  # in the last step

    def _change_seats(self, plan: Plan) -> None:
        if plan.leaves:
            self._state.leave(plan.leaves)
        for join in plan.joins:
            self._seat(join)

    def _seat(self, join: Join) -> None:
        seat, request, sampling = join.seat, join.request, self._seats.sampling
        planes, cached = join.cached_slots.shape
        self._state.join(join)
        self._seats.seat(seat, request)
        self._seats.table[seat, :planes, :cached] = join.cached_slots
        given = len(request.prompt) + len(request.forced)
        sampling.seat(seat, request.sampling, request.seed, request.stop_tokens, given)
        sampling.tokens[seat, len(request.prompt) : given] = request.forced
        sampling.tokens[seat, : len(join.tokens)] = join.tokens

    def _has_drafts(self, plan: Plan) -> bool:
        """Whether a plan grants drafts, or some may be left from an earlier one."""
        left = self._drafted and self._state.seats["chained"].any()
        return plan.chains is not None or bool(left)

    def _chain_lengths(self, plan: Plan, drafts: bool) -> Ints:
        self._drafted = drafts
        if not drafts:
            return NO_INTS
        return (plan.rows if plan.chains is None else plan.chains)[: plan.decodes]

    def _spans(self, rows: RowBatch, plan: Plan) -> Iterator[tuple[int, int, Flags]]:
        """The first and the end of each run of sublayers that has the same rows, and those rows.

        Rows join at their sublayer, and are parked at their seat's stop.
        """
        stop_of = self._state.seats["stop"]
        if plan.stops is not None:
            stop_of[plan.seats] = plan.stops
        starts, stops = rows.records["sublayer"], stop_of[rows.seats]
        for first, end in itertools.pairwise(np.union1d(starts, stops).tolist()):
            if (running := (starts <= first) & (end <= stops)).any():
                yield first, end, running

    def _state_writes(self, plan: Plan) -> Writes | None:
        if not self._layout.states:
            return None
        count = self._state.state_write_count
        seats, planes, positions, loops = self._state.state_writes[:, :count].copy()
        return Writes(seats, planes, positions, plan.states[:count], loops)

    def _accept(self, rows: RowBatch, chained: int, samples: Samples) -> NewTokens | None:
        """Take in what was drawn from these rows, the last `chained` of which are of chains."""
        count = self._accept_tokens(self._state, rows.records, chained, samples.tokens, 0)
        if not count:
            return None
        if chained:
            samples = Samples._make(array[self._state.made[4, :count]] for array in samples)
        return self._state.copy_tokens(count, samples)

    def _take_drafting(self) -> Drafting:
        state, dropped = self._state, RowBatch(self._state.rows(DROPPED).copy())
        totals = state.final_tokens, state.steady_loops
        drafting = Drafting(state.draft_counts.copy(), dropped.seats, dropped.positions, *totals)
        state.draft_counts[:] = state.counts[DROPPED] = state.final_tokens = state.steady_loops = 0
        return drafting
