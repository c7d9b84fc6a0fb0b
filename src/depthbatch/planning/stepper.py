"""The rules of `runner.runner`, with a cost in place of each stage, compiled for speed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from depthbatch.arrays import Floats, Ints
from depthbatch.planning.costs import CODA, CORE, HEAD, PRELUDE, Costs

SEAT = np.dtype(
    [
        (name, np.int64)
        for name in (
            "cursor",  # the next position to start
            "flying",  # how many tokens before the cursor are in flight
            "loop",  # that they have run
            "depth",  # that the deepest of them will run
            "settled",
            "length",
            "limit",
            "full_depth",
            "first_exit",  # its exits are drawn from `exit_count` entries of `exits`
            "exit_count",
            "key",
        )
    ]
)
TOTALS = np.dtype(
    [(name, np.int64) for name in ("steps", "writes", "tokens", "codas", "coda_wait")]
    + [(name, np.float64) for name in ("now", "core_seconds", "outer_seconds")]
)


class Tables(NamedTuple):
    seats: np.ndarray  # of SEAT
    totals: np.ndarray  # one of TOTALS
    depths: Ints  # [seat, position]
    times: Floats  # [seat, position]: when that token was made
    exits: Ints
    writes: Ints  # [seat | plane | position, index]
    tokens: Ints  # [seat | position | depth | whether it is the last, index]


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compiled(function: _Function) -> _Function:
    try:
        return cast(_Function, numba.njit(function, cache=True, inline="always"))
    except RuntimeError:  # there is no folder that its cache could be written to
        return cast(_Function, numba.njit(function, inline="always"))


@_compiled
def run_steps(
    tables: Tables,
    costs: Costs,
    outer_planes: int,
    seats: Ints,
    rows: Ints,
    rule: tuple[int, float, bool],
    most_steps: int,
    most_writes: int,
    until: float,
) -> bool:
    """Run a plan once, and again until a request ends or a bound is reached.

    Says whether any of its rows is left between loops.
    """
    totals = tables.totals[0]
    totals.steps = totals.writes = totals.tokens = totals.codas = 0
    totals.core_seconds = totals.outer_seconds = 0.0
    step_writes = rows.sum() * (1 + outer_planes)
    while True:
        outer = _prelude(tables, costs, outer_planes, seats, rows, rule[2])
        core = _core(tables, costs, outer_planes, seats)
        first_token = totals.tokens
        outer += _coda(tables, costs, outer_planes, seats, rule[0], rule[1])
        totals.now += costs.host + core + outer
        totals.core_seconds += core
        totals.outer_seconds += outer
        totals.steps += 1
        ended = False
        for index in range(first_token, totals.tokens):
            tables.times[tables.tokens[0, index], tables.tokens[1, index]] = totals.now
            ended |= tables.tokens[3, index] > 0
        if (
            ended
            or totals.steps >= most_steps
            or totals.now >= until
            or totals.writes + step_writes > most_writes
            or totals.tokens + len(seats) > tables.tokens.shape[1]
        ):
            return _mid_depth(tables, seats)


@_compiled
def _mid_depth(tables: Tables, seats: Ints) -> bool:
    flying = 0
    for seat in seats:
        flying += tables.seats[seat].flying
    return flying > 0


@_compiled
def _prelude(
    tables: Tables, costs: Costs, outer_planes: int, seats: Ints, rows: Ints, refill: bool
) -> float:
    may_generate = refill or not _mid_depth(tables, seats)
    count, seconds = 0, 0.0
    for index, seat in enumerate(seats):
        own = tables.seats[seat]
        if own.flying or not (may_generate or own.cursor < own.settled):
            continue
        own.flying, own.loop, own.depth = rows[index], 0, 0
        for position in range(own.cursor, own.cursor + own.flying):
            if position >= own.settled:
                tables.depths[seat, position] = _draw_depth(tables, seat, position)
            own.depth = max(own.depth, tables.depths[seat, position])
            if outer_planes:
                _write(tables, seat, 0, position)
        own.cursor += own.flying
        count += own.flying
        seconds += _context_seconds(tables, costs, PRELUDE, seat)
    return seconds + float(costs.by_rows[PRELUDE, count])


@_compiled
def _core(tables: Tables, costs: Costs, outer_planes: int, seats: Ints) -> float:
    count, seconds = 0, 0.0
    for seat in seats:
        own = tables.seats[seat]
        if not own.flying or own.loop == own.depth:
            continue
        slope = costs.prompt_context if own.flying > 1 else costs.stream_context
        for position in range(own.cursor - own.flying, own.cursor):
            if own.loop < tables.depths[seat, position]:
                _write(tables, seat, outer_planes + own.loop, position)
                count += 1
                seconds += position * slope[CORE]
        own.loop += 1
    return seconds + float(costs.by_rows[CORE, count])


@_compiled
def _coda(
    tables: Tables, costs: Costs, outer_planes: int, seats: Ints, min_batch: int, max_wait: float
) -> float:
    totals = tables.totals[0]
    looping = ready = last = 0
    span_is_due = False
    for seat in seats:
        own = tables.seats[seat]
        if own.flying and own.loop < own.depth:
            looping += 1
        elif own.flying:
            ready += 1
            last += own.cursor == own.length
            if own.cursor <= own.settled:
                span_is_due |= outer_planes > 0 or own.cursor == own.length
    if not ready:
        return 0.0
    due = not looping or span_is_due or last >= min_batch or totals.coda_wait >= max_wait
    totals.coda_wait = 0 if due else totals.coda_wait + (last > 0)
    count, seconds = 0, 0.0
    for seat in seats:
        own = tables.seats[seat]
        if not own.flying or own.loop < own.depth or not (due or own.cursor <= own.settled):
            continue
        count += own.flying
        seconds += _context_seconds(tables, costs, CODA, seat)
        own.flying = 0
        if own.cursor == own.length:
            own.length += 1
            tables.tokens[0, totals.tokens] = seat
            tables.tokens[1, totals.tokens] = own.cursor
            tables.tokens[2, totals.tokens] = tables.depths[seat, own.cursor - 1]
            tables.tokens[3, totals.tokens] = own.length == own.limit
            totals.tokens += 1
    if not due:
        return 0.0
    totals.codas += last > 0
    return seconds + float(costs.by_rows[CODA, count] + costs.by_rows[HEAD, last])


@_compiled
def _context_seconds(tables: Tables, costs: Costs, stage: int, seat: int) -> float:
    own = tables.seats[seat]
    slope = costs.prompt_context if own.flying > 1 else costs.stream_context
    return float(slope[stage] * own.flying * (own.cursor - (own.flying + 1) / 2))


@_compiled
def _write(tables: Tables, seat: int, plane: int, position: int) -> None:
    totals = tables.totals[0]
    tables.writes[0, totals.writes] = seat
    tables.writes[1, totals.writes] = plane
    tables.writes[2, totals.writes] = position
    totals.writes += 1


@_compiled
def _draw_depth(tables: Tables, seat: int, position: int) -> int:
    """It depends on the request and the position alone, so every policy sees the same exits."""
    own = tables.seats[seat]
    if not own.exit_count:
        return int(own.full_depth)
    bits = (own.key * 1_000_003 + position) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D
    drawn = tables.exits[own.first_exit + (bits >> 32 & 0x7FFFFFFF) % own.exit_count]
    return int(min(drawn, own.full_depth))
