"""Advances rows: a token to its next loop, a request to its next token."""

from collections.abc import Callable

import numpy as np

from depthbatch.arrays import NO_INTS, Flags, Ints, ranges
from depthbatch.host import lazy_zeros
from depthbatch.kernels.sampling import FAILED
from depthbatch.runner.flight import Flight, Stages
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
    Writes,
)


class HostRunner:
    """A runner that keeps its tables in host memory, and reports at once."""

    def __init__(self, layout: Layout, stages: Stages, clock: Callable[[], float]) -> None:
        self.stages = stages
        self._layout = layout
        self._clock = clock
        self._flight = Flight.new(NO_INTS, NO_INTS, NO_INTS, NO_INTS)
        self._coda_wait = 0
        # By seat: the next position to start; how many tokens are settled, known and allowed.
        self._cursor, self._settled, self._length, self._limit = np.zeros((4, layout.seats), int)
        self._full_depth = np.zeros(layout.seats, int)
        self._settled_depths = lazy_zeros((layout.seats, layout.max_length), np.int16)
        self._live = np.zeros(layout.seats, np.bool_)

    def run(self, plan: Plan | None) -> Report | None:
        if plan is None:
            return None
        if plan.leaves:
            self._live[plan.leaves] = False
            self._flight = self._flight[self._live[self._flight.seats]]
        for join in plan.joins:
            self._seat(join)
        live = self._live[plan.seats]
        seats = plan.seats[live]
        granted = self._by_seat(seats)
        slots = _Slots(plan.slots, self.stages.table)

        began = self._clock()
        self._prelude(seats, plan.rows[live], plan.coda.refill, slots)
        core_began = self._clock()
        self._core(granted, slots)
        core_seconds = self._clock() - core_began
        tokens = self._coda(granted, plan.coda)
        outer_seconds = self._clock() - began - core_seconds
        mid_depth = len(self._flight) > 0
        return Report(seats, *slots.account(), tokens, mid_depth, core_seconds, outer_seconds)

    def _seat(self, join: Join) -> None:
        seat, request = join.seat, join.request
        planes, cached = join.cached_slots.shape
        self.stages.seat(seat, request)
        self.stages.table[seat, :planes, :cached] = join.cached_slots
        sampling = self.stages.sampling
        sampling.seat(
            seat, request.sampling, request.seed, request.stop_tokens, len(request.prompt)
        )
        sampling.tokens[seat, : len(join.tokens)] = join.tokens
        self._settled_depths[seat, : len(join.settled_depths)] = join.settled_depths
        self._cursor[seat], self._settled[seat] = cached, len(join.settled_depths)
        self._length[seat] = len(join.tokens)
        self._limit[seat] = len(request.prompt) + request.max_tokens
        self._full_depth[seat], self._live[seat] = request.depth, True

    def _prelude(self, seats: Ints, counts: Ints, refill: bool, slots: "_Slots") -> None:
        """Start the next tokens of the seats that have none in flight."""
        flight = self._flight
        starts = ~self._by_seat(flight.seats)[seats]
        if len(flight) and not refill:
            starts &= self._cursor[seats] < self._settled[seats]
        if not starts.any():
            return
        seats, counts = seats[starts], counts[starts]
        positions = ranges(self._cursor[seats], counts)
        self._cursor[seats] += counts
        seats = np.repeat(seats, counts)
        settled = positions < self._settled[seats]
        depths = np.where(settled, self._settled_depths[seats, positions], self._full_depth[seats])
        free = np.ones(self._layout.rows, np.bool_)
        free[flight.places] = False
        new = Flight.new(seats, positions, free.nonzero()[0][: len(seats)], depths)
        if self._layout.outer_planes:
            slots.fill(seats, np.zeros_like(seats), positions)
        self.stages.prelude(new)
        self._flight = flight + new

    def _core(self, granted: Flags, slots: "_Slots") -> None:
        flight = self._flight
        running = (granted[flight.seats] & (flight.loops < flight.depths)).nonzero()[0]
        if not len(running):
            return
        rows = flight[running]
        planes = self._layout.outer_planes + rows.loops
        written = slots.fill(rows.seats, planes, rows.positions)
        exits = self.stages.core(rows) & (rows.positions >= self._settled[rows.seats])
        loops = rows.loops + 1
        flight.loops[running] = loops
        flight.depths[running] = depths = np.where(exits, loops, rows.depths)

        # The loops that a token skips read its last loop's slot, so they cost no copy or memory.
        skipped = np.where(loops == depths, self._full_depth[rows.seats] - loops, 0)
        if skipped.any():
            seats, positions, written = np.repeat([rows.seats, rows.positions, written], skipped, 1)
            self.stages.table[seats, ranges(planes + 1, skipped), positions] = written

    def _coda(self, granted: Flags, rule: CodaRule) -> NewTokens | None:
        flight = self._flight
        # A span leaves together, since its coda layers attend to each other.
        looping = granted & self._by_seat(flight.seats[flight.loops < flight.depths])
        ready = (granted & ~looping)[flight.seats]
        if not ready.any():
            return None
        last = flight.positions == self._length[flight.seats] - 1
        # The scheduler counts on a span being gone after its last loop.
        in_span = ready & (flight.positions < self._settled[flight.seats])
        due = (
            not looping.any()
            or (in_span if self._layout.outer_planes else in_span & last).any()
            or np.count_nonzero(ready & last) >= rule.min_batch
            or self._coda_wait >= rule.max_wait
        )
        if not due:
            self._coda_wait += bool((ready & last).any())
            self._flight = flight[~in_span]
            return None

        self._coda_wait = 0
        self._flight = flight[~ready]
        if self._layout.outer_planes:
            self.stages.coda(flight[ready])
        rows = flight[ready & last]
        return self._sample(rows) if len(rows) else None

    def _sample(self, rows: Flight) -> NewTokens:
        samples, table = self.stages.sample(rows), self.stages.sampling
        seats, positions, tokens = rows.seats, rows.positions + 1, samples.tokens
        table.tokens[seats, positions] = tokens
        self._length[seats] = positions + 1
        states = np.where(positions + 1 == self._limit[seats], FULL, RUNNING)
        states[table.is_stop(seats, tokens)] = STOPPED
        states[tokens == FAILED] = BROKEN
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
