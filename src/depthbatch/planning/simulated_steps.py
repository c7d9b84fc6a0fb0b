"""The runner's own rules, with a cost in place of each stage. Many steps run in one call."""

from typing import Annotated, Any

from numba.core import types
from numpy.typing import NDArray

from depthbatch.engine.runner.rules.jit import (
    DoubleGrid,
    Flags,
    Int32s,
    Int64Grid,
    Int64s,
    Shared,
    rule,
)
from depthbatch.engine.runner.rules.slots import claim_slots
from depthbatch.engine.runner.rules.state import (
    LEAVING,
    LOOPING,
    SAMPLED,
    STARTED,
    Row,
    RunnerState,
    rows_of,
)
from depthbatch.engine.runner.rules.step import (
    accept,
    end_loop,
    find_looping,
    open_plan,
    start_tokens,
    take_leavers,
)
from depthbatch.engine.steps import RUNNING
from depthbatch.planning.costs import CODA, CORE, HEAD, PRELUDE

MOST_TOKENS = 1 << 15  # in one report

Doubles = Annotated[NDArray[Any], types.float64[:]]


class SimulatedModel(Shared):
    """What stands for the model: its costs, its exits, and a clock."""

    by_rows: DoubleGrid  # as in `Costs`
    by_context: DoubleGrid  # [decode or prefill, stage]
    host_seconds: float
    sending_seconds: float
    sublayer_shares: Doubles  # of a loop's cost
    exit_depths: Int64s
    exit_draws: Int64Grid  # [seat]: the start and count of its `exit_depths`, and a key
    exits: Flags  # by row of the core
    tokens: Int32s  # all zeros
    times: DoubleGrid  # [seat, position]: when that token was made
    now: float

    # At each boundary between the sublayers of the current step:
    joining: DoubleGrid  # [rows | seconds for their context]: those that join, less those parked
    elapsed: Doubles  # since the core began
    may_stop: Flags  # whether the real runner would ask

    # Of the current plan:
    steps: int
    codas: int
    made: int
    core_seconds: float
    outer_seconds: float


def run_steps(
    state: RunnerState,
    model: SimulatedModel,
    seats: Int64s,
    allowed: Int64s,
    stops: Int64s,
    min_batch: int,
    max_wait: float,
    refill: bool,
    most_steps: int,
    most_writes: int,
    until: float,
    can_stop: bool,
) -> bool:
    """Run a plan once, and again until a request ends or a bound is reached.

    Returns True if it has left a step for `end_step`, since that can stop and runs past `until`.
    """
    open_plan(state, seats, allowed, seats[:0])
    for index, stop in enumerate(stops):
        state.seats[seats[index]].stop = stop
    model.steps = model.codas = model.made = step_writes = 0
    model.core_seconds = model.outer_seconds = 0.0
    for count in allowed:
        step_writes += count * (state.outer_planes + state.loop_planes)
    while True:
        _begin_step(state, model, refill)
        if can_stop and model.now + model.elapsed[state.sublayers] >= until:
            return True
        has_ended = end_step(state, model, state.sublayers, min_batch, max_wait)
        if has_ended or model.steps >= most_steps or model.now >= until:
            return False
        if state.write_count + step_writes > most_writes or model.made > MOST_TOKENS:
            return False


@rule
def _begin_step(state: RunnerState, model: SimulatedModel, refill: bool) -> None:
    start_tokens(state, refill)
    find_looping(state)
    claim_slots(state, rows_of(state, LOOPING), True)
    prelude = _cost(state, model, PRELUDE, STARTED)
    model.outer_seconds += prelude
    model.now += model.host_seconds + prelude
    _time_sublayers(state, model)


@rule
def _time_sublayers(state: RunnerState, model: SimulatedModel) -> None:
    """Each costs its share of a loop, for the rows that have joined and are not yet parked."""
    for boundary in range(state.sublayers + 1):
        model.joining[0, boundary] = model.joining[1, boundary] = 0.0
        model.may_stop[boundary] = True
    for row in rows_of(state, LOOPING):
        stop, seconds = state.seats[row.seat].stop, _context_cost(state, model, CORE, row)
        for boundary, sign in ((row.sublayer, 1), (stop, -1)):
            model.joining[0, boundary] += sign
            model.joining[1, boundary] += sign * seconds
            model.may_stop[boundary] = False
    rows = context = 0.0
    for sublayer, share in enumerate(model.sublayer_shares):
        rows, context = rows + model.joining[0, sublayer], context + model.joining[1, sublayer]
        seconds = share * (model.by_rows[CORE, int(rows)] + context)
        model.elapsed[sublayer + 1] = model.elapsed[sublayer] + seconds
        model.may_stop[sublayer] &= rows > 0


@rule
def end_step(
    state: RunnerState, model: SimulatedModel, reached: int, min_batch: int, max_wait: float
) -> bool:
    """The core has run up to a sublayer. Says whether a request has ended."""
    for index, row in enumerate(rows_of(state, LOOPING)):
        model.exits[index] = _exits_now(model, row)
    end_loop(state, model.exits, reached)
    outer = 0.0
    if take_leavers(state, min_batch, max_wait, False):
        outer = _cost(state, model, CODA, LEAVING) + model.by_rows[HEAD, state.counts[SAMPLED]]
    first = model.made
    model.made = accept(state, rows_of(state, SAMPLED), 0, model.tokens, first)

    # The scheduler paces prompts by the stages' own time, of which sending is no part.
    model.now += model.elapsed[reached] + outer + model.sending_seconds * (model.made - first)
    model.core_seconds += model.elapsed[reached]
    model.outer_seconds += outer
    model.steps += 1
    model.codas += model.made > first
    has_ended = False
    for index in range(first, model.made):
        model.times[state.made[0, index], state.made[1, index]] = model.now
        has_ended |= state.made[3, index] != RUNNING
    return has_ended


@rule
def _cost(state: RunnerState, model: SimulatedModel, stage: int, which: int) -> float:
    seconds = model.by_rows[stage, state.counts[which]]
    for row in rows_of(state, which):
        seconds += _context_cost(state, model, stage, row)
    return float(seconds)


@rule
def _context_cost(state: RunnerState, model: SimulatedModel, stage: int, row: Row) -> float:
    return float(row.position * model.by_context[int(state.seats[row.seat].in_flight > 1), stage])


@rule
def _exits_now(model: SimulatedModel, row: Row) -> bool:
    """It depends on the request and the position alone, so every policy sees the same exits."""
    draw = model.exit_draws[row.seat]
    start, count, key = draw[0], draw[1], draw[2]
    if not count:
        return False
    bits = (key * 1_000_003 + row.position) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D
    return bool(row.loops + 1 >= model.exit_depths[start + (bits >> 32 & 0x7FFFFFFF) % count])
