"""Advances rows: a token to its next loop, a request to its next token."""

from collections.abc import Callable

import numpy as np

from depthbatch.arrays import NO_INTS, Flags, Ints, ranges
from depthbatch.host import lazy_zeros
from depthbatch.kernels.sampling import FAILED, Samples
from depthbatch.runner.drafts import Chains
from depthbatch.runner.flight import Flight, Progress, Stages
from depthbatch.steps import (
    BROKEN,
    FULL,
    RUNNING,
    STOPPED,
    CodaRule,
    Join,
    Layout,
    NewTokens,
    Plan,
    Report,
    Scores,
    Writes,
)

_NO_ROWS = Flight.new(NO_INTS, NO_INTS, NO_INTS, NO_INTS)


class HostRunner:
    """A runner that keeps its tables in host memory, and reports at once."""

    def __init__(self, layout: Layout, stages: Stages, clock: Callable[[], float]) -> None:
        self.stages = stages
        self._layout = layout
        self._clock = clock
        self._flight = _NO_ROWS
        self._coda_wait = self._head_rows = 0
        self._at = Progress(layout.seats)
        self._chains = Chains(layout, self._at, stages.sampling.tokens)
        self._settled_depths = lazy_zeros((layout.seats, layout.max_length), np.int16)
        self._live = np.zeros(layout.seats, np.bool_)

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return None
        if plan.leaves:
            self._live[plan.leaves] = False
            self._chains.leave(plan.leaves)
            self._flight = self._flight[self._live[self._flight.seats]]
        for join in plan.joins:
            self._seat(join)
        live = self._live[plan.seats]
        seats = plan.seats[live]
        granted = self._by_seat(seats)
        slots = _Slots(plan.slots, self.stages.table)

        began = self._clock()
        counts = self._starts(seats, plan.rows[live], granted, plan.coda.refill)
        drafts = plan.chains is not None or self._chains.may_hold_drafts
        if drafts:
            lengths = (plan.rows if plan.chains is None else plan.chains)[: plan.streams]
            lengths = lengths[live[: plan.streams]]
            streams = slice(len(lengths))
            self._flight, counts[streams] = self._chains.begin(
                self._flight, seats[streams], lengths
            )
        self._prelude(seats, counts, slots)
        core_began = self._clock()
        core_rows = self._core(granted, slots)
        core_seconds = self._clock() - core_began
        tokens, scores = self._coda(granted, plan.coda, self._take_chains() if drafts else _NO_ROWS)
        return Report(
            seats,
            *slots.account(),
            tokens,
            mid_depth=bool(granted[self._flight.seats].any()),
            core_seconds=core_seconds,
            outer_seconds=self._clock() - began - core_seconds,
            scores=scores,
            drafting=self._chains.report() if drafts else None,
            core_rows=core_rows,
            head_rows=self._head_rows,
        )

    def _seat(self, join: Join) -> None:
        seat, request, at = join.seat, join.request, self._at
        planes, cached = join.cached_slots.shape
        self.stages.seat(seat, request)
        self.stages.table[seat, :planes, :cached] = join.cached_slots
        sampling = self.stages.sampling
        sampling.seat(
            seat, request.sampling, request.seed, request.stop_tokens, len(request.prompt)
        )
        sampling.tokens[seat, : len(join.tokens)] = join.tokens
        self._settled_depths[seat, : len(join.settled_depths)] = join.settled_depths
        at.cursor[seat], at.settled[seat] = cached, len(join.settled_depths)
        at.length[seat], at.limit[seat] = len(join.tokens), len(request.prompt) + request.max_tokens
        at.scored[seat] = len(request.prompt) * request.scores_prompt
        at.full_depth[seat], self._live[seat] = request.depth, True
        self._chains.seat(seat)

    def _starts(self, seats: Ints, counts: Ints, granted: Flags, refill: bool) -> Ints:
        """How many tokens each seat starts: none while it has any in flight."""
        starts = ~self._by_seat(self._flight.seats)[seats]
        if not refill and granted[self._flight.seats].any():
            starts &= self._at.cursor[seats] < self._at.settled[seats]
        return counts * starts

    def _prelude(self, seats: Ints, counts: Ints, slots: "_Slots") -> None:
        if not counts.any():
            return
        flight, at = self._flight, self._at
        positions = ranges(at.cursor[seats], counts)
        at.cursor[seats] += counts
        seats = np.repeat(seats, counts)
        settled = positions < at.settled[seats]
        depths = np.where(settled, self._settled_depths[seats, positions], at.full_depth[seats])
        free = np.ones(self._layout.places, np.bool_)
        free[flight.places] = False
        new = Flight.new(seats, positions, free.nonzero()[0][: len(seats)], depths)
        if self._layout.outer_planes:
            slots.fill(seats, np.zeros_like(seats), positions)
        self.stages.prelude(new)
        self._flight = flight + new

    def _core(self, granted: Flags, slots: "_Slots") -> int:
        """Says how many rows ran."""
        flight = self._flight
        running = (granted[flight.seats] & (flight.loops < flight.depths)).nonzero()[0]
        if not len(running):
            return 0
        rows = flight[running]
        planes = self._layout.outer_planes + rows.loops
        written = slots.fill(rows.seats, planes, rows.positions)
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

    def _take_chains(self) -> Flight:
        chained = self._chains.active[self._flight.seats]
        chains, self._flight = self._flight[chained], self._flight[~chained]
        return chains.in_order()

    def _coda(
        self, granted: Flags, rule: CodaRule, chains: Flight
    ) -> tuple[NewTokens | None, Scores | None]:
        flight, at, self._head_rows = self._flight, self._at, 0
        # A span leaves together, since its coda layers attend to each other.
        looping = granted & self._by_seat(flight.seats[flight.loops < flight.depths])
        ready = (granted & ~looping)[flight.seats]
        if not (ready.any() or len(chains)):
            return None, None
        last = flight.positions == at.length[flight.seats] - 1
        # The scheduler counts on a span being gone after its last loop.
        in_span = ready & (flight.positions < at.settled[flight.seats])
        scored = in_span & (flight.positions + 1 < at.scored[flight.seats])
        due = (
            len(chains)
            or not looping.any()
            or (in_span if self._layout.outer_planes else in_span & (last | scored)).any()
            or np.count_nonzero(ready & last) >= rule.min_batch
            or self._coda_wait >= rule.max_wait
        )
        if not due:
            self._coda_wait += bool((ready & last).any())
            self._flight = flight[~in_span]
            return None, None

        self._coda_wait = 0
        self._flight = flight[~ready]
        if self._layout.outer_planes:
            self.stages.coda(flight[ready] + chains)
        scores = self._score(flight[scored]) if scored.any() else None
        return self._sample(flight[ready & last], chains), scores

    def _score(self, rows: Flight) -> Scores:
        return Scores(rows.seats, rows.positions + 1, self.stages.sample(rows))

    def _sample(self, exited: Flight, chains: Flight) -> NewTokens | None:
        rows = exited + chains if len(chains) else exited
        self._head_rows = len(rows)
        if not len(rows):
            return None
        samples, table = self.stages.sample(rows), self.stages.sampling
        states = np.where(rows.positions + 2 == self._at.limit[rows.seats], FULL, RUNNING)
        states[table.is_stop(rows.seats, samples.tokens) | table.complete[rows.seats]] = STOPPED
        states[samples.tokens == FAILED] = BROKEN
        if len(chains):
            drawn, final = slice(len(exited), None), np.ones(len(rows), np.bool_)
            final[drawn], flying = self._chains.settle(
                chains, samples.tokens[drawn], states[drawn] != RUNNING
            )
            self._flight += flying
            if not final.any():
                return None
            rows, states = rows[final], states[final]
            samples = Samples._make(array[final] for array in samples)
        seats, positions = rows.seats, rows.positions + 1
        table.tokens[seats, positions] = samples.tokens
        self._at.length[seats] = positions + 1  # of a seat's several, the last one stays
        self._live[seats] = states == RUNNING
        return NewTokens(seats, positions, rows.depths, states, samples)

    def _by_seat(self, seats: Ints) -> Flags:
        flags = np.zeros(self._layout.seats, np.bool_)
        flags[seats] = True
        return flags


class _Slots:
    """Hands a plan's slots to the rows that run, and writes them into the table."""

    def __init__(self, granted: Ints, table: Ints) -> None:
        self._granted, self._table = granted, table
        self._where = np.empty((3, len(granted)), np.int64)
        self._used = 0

    def fill(self, seats: Ints, planes: Ints, positions: Ints) -> Ints:
        taken = slice(self._used, self._used + len(seats))
        self._used = taken.stop
        self._where[:, taken] = seats, planes, positions
        self._table[seats, planes, positions] = self._granted[taken]
        return self._granted[taken]

    def account(self) -> tuple[Writes, Ints]:
        seats, planes, positions = self._where[:, : self._used]
        used, unused = self._granted[: self._used], self._granted[self._used :]
        return Writes(seats, planes, positions, used), unused
