"""The books that every runner keeps: which rows start, loop and leave, and in which slots."""

from typing import NamedTuple

import numpy as np

from depthbatch.arrays import NO_INTS, Flags, Ints, ranges
from depthbatch.host import lazy_zeros
from depthbatch.kernels.sampling import FAILED, Samples
from depthbatch.runner.drafts import Chains
from depthbatch.runner.flight import Flight, Progress, Seats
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
    Writes,
)

NO_ROWS = Flight.new(NO_INTS, NO_INTS, NO_INTS, NO_INTS)


class Grant:
    """A plan's seats that still run. Hands out its slots, and writes them into the table."""

    def __init__(self, plan: Plan, live: Flags, table: Ints) -> None:
        self.plan, self._table = plan, table
        self.live = live[plan.seats]
        self.seats = plan.seats[self.live]
        self.by_seat = np.zeros_like(live)
        self.by_seat[self.seats] = True
        self._where = np.empty((3, len(plan.slots)), np.int64)
        self._used = 0

    def fill(self, seats: Ints, planes: Ints | int, positions: Ints) -> Ints:
        taken = slice(self._used, self._used + len(seats))
        self._used = taken.stop
        where = self._where[:, taken]
        where[0], where[1], where[2] = seats, planes, positions
        self._table[seats, planes, positions] = self.plan.slots[taken]
        return self.plan.slots[taken]

    def account(self) -> tuple[Writes, Ints]:
        seats, planes, positions = self._where[:, : self._used]
        used, unused = self.plan.slots[: self._used], self.plan.slots[self._used :]
        return Writes(seats, planes, positions, used), unused


class Leavers(NamedTuple):
    """What the rows that leave the core in a step go on to."""

    coda: Flight  # all of them, if there are layers after the loop
    scored: Flight  # those before a prompt token whose logprob is wanted
    sampled: Flight


class BaseRunner:
    """The parts of a step, in order. A subclass runs the stages between them."""

    def __init__(self, layout: Layout, seats: Seats) -> None:
        self._layout, self._seats = layout, seats
        self._flight = NO_ROWS
        self._coda_wait = 0
        self._at = Progress(layout.seats)
        self._chains = Chains(layout, self._at, seats.sampling.tokens)
        self._settled_depths = lazy_zeros((layout.seats, layout.max_length), np.int16)
        self._live = np.zeros(layout.seats, np.bool_)

    def _open(self, plan: Plan) -> Grant:
        if plan.leaves:
            self._live[plan.leaves] = False
            self._chains.leave(plan.leaves)
            self._flight = self._flight[self._live[self._flight.seats]]
        for join in plan.joins:
            self._seat(join)
        return Grant(plan, self._live, self._seats.table)

    def _seat(self, join: Join) -> None:
        seat, request, at = join.seat, join.request, self._at
        planes, cached = join.cached_slots.shape
        self._seats.seat(seat, request)
        self._seats.table[seat, :planes, :cached] = join.cached_slots
        sampling = self._seats.sampling
        given = len(request.prompt) + len(request.forced)
        sampling.seat(seat, request.sampling, request.seed, request.stop_tokens, given)
        sampling.tokens[seat, len(request.prompt) : given] = request.forced
        sampling.tokens[seat, : len(join.tokens)] = join.tokens
        self._settled_depths[seat, : len(join.settled_depths)] = join.settled_depths
        at.cursor[seat], at.settled[seat] = cached, len(join.settled_depths)
        at.length[seat], at.limit[seat] = len(join.tokens), len(request.prompt) + request.max_tokens
        at.scored[seat] = len(request.prompt) * request.scores_prompt
        at.full_depth[seat], self._live[seat] = request.depth, True
        self._chains.seat(seat)

    def _count_starts(self, grant: Grant, drafts: bool) -> Ints:
        """How many tokens each seat starts: but for drafts, none while it has any in flight."""
        plan, seats = grant.plan, grant.seats
        starts = ~self._by_seat(self._flight.seats)[seats]
        if not plan.coda.refill and self._is_mid_depth(grant):
            starts &= self._at.cursor[seats] < self._at.settled[seats]
        counts: Ints = plan.rows[grant.live] * starts
        if drafts:
            lengths = (plan.rows if plan.chains is None else plan.chains)[: plan.streams]
            lengths = lengths[grant.live[: plan.streams]]
            streams = slice(len(lengths))
            self._flight, counts[streams] = self._chains.begin(
                self._flight, seats[streams], lengths
            )
        return counts

    def _start(self, grant: Grant, counts: Ints) -> Flight:
        """Put new tokens in flight. They are the rows of the prelude."""
        if not counts.any():
            return NO_ROWS
        flight, at = self._flight, self._at
        positions = ranges(at.cursor[grant.seats], counts)
        at.cursor[grant.seats] += counts
        seats = np.repeat(grant.seats, counts)
        settled = positions < at.settled[seats]
        depths = np.where(settled, self._settled_depths[seats, positions], at.full_depth[seats])
        free = np.ones(self._layout.places, np.bool_)
        free[flight.places] = False
        new = Flight.new(seats, positions, free.nonzero()[0][: len(seats)], depths)
        if self._layout.outer_planes:
            grant.fill(seats, 0, positions)
        self._flight = flight + new
        return new

    def _looping(self, grant: Grant) -> Ints:
        """Which rows of the flight have a loop to run."""
        flight = self._flight
        return np.flatnonzero(grant.by_seat[flight.seats] & (flight.loops < flight.depths))

    def _take_chains(self) -> Flight:
        chained = self._chains.active[self._flight.seats]
        chains, self._flight = self._flight[chained], self._flight[~chained]
        return chains.in_order()

    def _take_leavers(self, granted: Flags, rule: CodaRule, forced: bool) -> Leavers | None:
        """None if the coda is not to run in this step."""
        flight, at = self._flight, self._at
        # A span leaves together, since its coda layers attend to each other.
        looping = granted & self._by_seat(flight.seats[flight.loops < flight.depths])
        ready = (granted & ~looping)[flight.seats]
        if not (ready.any() or forced):
            return None
        last = flight.positions == at.length[flight.seats] - 1
        # The scheduler counts on a span being gone after its last loop.
        in_span = ready & (flight.positions < at.settled[flight.seats])
        scored = in_span & (flight.positions + 1 < at.scored[flight.seats])
        due = (
            forced
            or not looping.any()
            or (in_span if self._layout.outer_planes else in_span & (last | scored)).any()
            or np.count_nonzero(ready & last) >= rule.min_batch
            or self._coda_wait >= rule.max_wait
        )
        if not due:
            self._coda_wait += bool((ready & last).any())
            self._flight = flight[~in_span]
            return None
        self._coda_wait = 0
        self._flight = flight[~ready]
        return Leavers(
            flight[ready] if self._layout.outer_planes else NO_ROWS,
            flight[scored] if scored.any() else NO_ROWS,
            flight[ready & last],
        )

    def _accept(self, rows: Flight, chained: int, samples: Samples) -> NewTokens | None:
        """Take in what was drawn from these rows, the last `chained` of which are of chains."""
        table = self._seats.sampling
        states = np.where(rows.positions + 2 == self._at.limit[rows.seats], FULL, RUNNING)
        states[table.is_stop(rows.seats, samples.tokens) | table.complete[rows.seats]] = STOPPED
        states[samples.tokens == FAILED] = BROKEN
        if chained:
            drawn, final = np.arange(len(rows) - chained, len(rows)), np.ones(len(rows), np.bool_)
            final[drawn], flying = self._chains.settle(
                rows[drawn], samples.tokens[drawn], states[drawn] != RUNNING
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

    def _is_mid_depth(self, grant: Grant) -> bool:
        return bool(grant.by_seat[self._flight.seats].any())

    def _by_seat(self, seats: Ints) -> Flags:
        flags = np.zeros(self._layout.seats, np.bool_)
        flags[seats] = True
        return flags
