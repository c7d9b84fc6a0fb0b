"""Advances rows: a token to its next loop, a request to its next token."""

from collections.abc import Callable

import numpy as np

from depthbatch.arrays import ranges
from depthbatch.runner.base import NO_ROWS, BaseRunner, Grant
from depthbatch.runner.flight import Flight, Stages
from depthbatch.steps import Layout, NewTokens, Plan, Report, Scores


class HostRunner(BaseRunner):
    """A runner that keeps its tables in host memory, and reports at once."""

    def __init__(self, layout: Layout, stages: Stages, clock: Callable[[], float]) -> None:
        super().__init__(layout, stages)
        self.stages, self._clock = stages, clock

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return None
        grant = self._open(plan)
        began = self._clock()
        drafts = plan.chains is not None or self._chains.may_hold_drafts
        if new := self._start(grant, self._count_starts(grant, drafts)):
            self.stages.prelude(new)
        core_began = self._clock()
        core_rows = self._core(grant)
        core_seconds = self._clock() - core_began
        tokens, scores, head_rows = self._coda(grant, self._take_chains() if drafts else NO_ROWS)
        return Report(
            grant.seats,
            *grant.account(),
            tokens,
            mid_depth=self._is_mid_depth(grant),
            core_seconds=core_seconds,
            outer_seconds=self._clock() - began - core_seconds,
            scores=scores,
            drafting=self._chains.report() if drafts else None,
            core_rows=core_rows,
            head_rows=head_rows,
        )

    def _core(self, grant: Grant) -> int:
        """Says how many rows ran."""
        flight, running = self._flight, self._looping(grant)
        if not len(running):
            return 0
        rows = flight[running]
        planes = self._layout.outer_planes + rows.loops
        written = grant.fill(rows.seats, planes, rows.positions)
        exits = self.stages.core(rows) & (rows.positions >= self._at.settled[rows.seats])
        loops = rows.loops + 1
        flight.loops[running] = loops
        flight.depths[running] = depths = np.where(exits, loops, rows.depths)

        # The loops that a token skips read its last loop's slot, so they cost no copy or memory.
        skipped = np.where(loops == depths, self._at.full_depth[rows.seats] - loops, 0)
        if skipped.any():
            seats, positions, written = np.repeat([rows.seats, rows.positions, written], skipped, 1)
            self.stages.table[seats, ranges(planes + 1, skipped), positions] = written
        return len(rows)

    def _coda(self, grant: Grant, chains: Flight) -> tuple[NewTokens | None, Scores | None, int]:
        """Also says how many rows were drawn from."""
        leavers = self._take_leavers(grant.by_seat, grant.plan.coda, forced=bool(chains))
        if leavers is None:
            return None, None, 0
        if self._layout.outer_planes:
            self.stages.coda(leavers.coda + chains)
        tokens = scores = None
        if rows := leavers.scored:
            scores = Scores(rows.seats, rows.positions + 1, self.stages.sample(rows))
        if rows := leavers.sampled + chains if chains else leavers.sampled:
            tokens = self._accept(rows, len(chains), self.stages.sample(rows))
        return tokens, scores, len(rows)
