"""A runner that computes nothing, and moves a clock by what each step would cost.

Its rules are the engine's own. Here they run many steps in one compiled call.
"""

from collections.abc import Callable

import numpy as np

from depthbatch.core.arrays import NO_INTS, Floats, Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.engine.runner.rules.jit import (
    DoubleGrid,
    Flags,
    Int32s,
    Int64Grid,
    Int64s,
    Shared,
    compiled,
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
    count_in_flight,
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
from depthbatch.engine.steps import RUNNING, Join, Plan, Report
from depthbatch.planning.costs import CODA, CORE, HEAD, PRELUDE
from depthbatch.planning.machine import Machine

_MOST_TOKENS, _MOST_WRITES = 1 << 15, 1 << 18  # in one report


class _Model(Shared):
    """What stands for the model: its costs, its exits, and a clock."""

    by_rows: DoubleGrid  # as in `Costs`
    by_context: DoubleGrid  # [decode or prefill, stage]
    host_seconds: float
    exit_depths: Int64s
    exit_draws: Int64Grid  # [seat]: the start and count of its `exit_depths`, and a key
    exits: Flags  # by row of the core
    tokens: Int32s  # all zeros
    times: DoubleGrid  # [seat, position]: when that token was made


class SimulatedRunner:
    def __init__(self, machine: Machine, grant: Callable[[int], Ints]) -> None:
        """`grant` gives the slots for the steps after a plan's first."""
        self._machine, self._grant, layout, costs = machine, grant, machine.layout, machine.costs
        self._replayed = np.array(machine.options.replay_depths or [], np.int64)
        self._exit_starts: dict[object, int] = {}
        depths = self._replayed
        for key, seen in machine.exits.items():
            self._exit_starts[key], depths = len(depths), np.append(depths, seen)
        sampling = SamplingTable(layout.seats, layout.max_length)
        self._state = RunnerState(layout, sampling, spare=_MOST_WRITES)
        self._model = _Model(
            by_rows=costs.by_rows,
            by_context=np.array([costs.decode_context, costs.prompt_context], np.float64),
            host_seconds=costs.host,
            exit_depths=depths,
            exit_draws=np.zeros((layout.seats, 3), np.int64),
            exits=np.zeros(layout.rows, np.bool_),
            tokens=np.zeros(_MOST_TOKENS + layout.seats, np.int32),
            times=lazy_zeros((layout.seats, layout.max_length), np.float64),
        )
        self._run_steps = compiled(_run_steps)
        self._no_samples = Samples.zeros(0)
        self._seated: dict[int, tuple[int, int]] = {}  # by seat: a request, and its first token
        self._seat_of: dict[int, int] = {}
        self._earlier_times: dict[int, Floats] = {}  # from before a preemption
        self.now = 0.0
        self.codas = 0  # in the last report

    def run(self, plan: Plan, most_steps: int, spare_slots: int, until: float) -> Report:
        state, slots = self._state, plan.slots
        for seat in plan.leaves:
            if seat in self._seated:
                request_id = self._seated[seat][0]
                self._earlier_times[request_id] = self.take_times(request_id)
        if plan.leaves:
            state.leave(plan.leaves)
        for join in plan.joins:
            self._seat(join)
        bounds = most_steps, min(len(slots) + spare_slots, _MOST_WRITES), until
        steps, used, made, self.codas, mid_depth, self.now, core, outer = self._run_steps(
            state, self._model, plan.seats, plan.rows, *plan.coda, self.now, *bounds
        )
        if used > len(slots):
            slots = np.concatenate([slots, self._grant(used - len(slots))])
        writes, tokens = state.copy_writes(slots[:used]), None
        if made:
            samples = Samples(self._model.tokens[:made], *self._no_samples[1:])
            tokens = state.copy_tokens(made, samples)
        return Report(plan.seats, writes, slots[used:], tokens, mid_depth, core, outer, steps=steps)

    def take_times(self, request_id: int) -> Floats:
        """When each of a request's tokens was made. Call it once, at its end."""
        earlier = self._earlier_times.pop(request_id, NO_INTS)
        if (seat := self._seat_of.pop(request_id, None)) is None:
            return earlier.astype(float)
        _, first = self._seated.pop(seat)
        latest = self._model.times[seat, first : self._state.seats[seat]["length"]]
        return np.concatenate([earlier, latest])

    def _seat(self, join: Join) -> None:
        seat, request = join.seat, join.request
        self._state.join(join)
        self._model.exit_draws[seat] = *self._exits(request), request.id
        self._seated[seat], self._seat_of[request.id] = (request.id, len(join.tokens)), seat

    def _exits(self, request: Request) -> tuple[int, int]:
        """Where the depths that it draws from start, and how many they are."""
        if len(self._replayed) or (rule := request.exit_rule) is None:
            return 0, len(self._replayed)
        # Overload moves a threshold to values between those that were measured.
        nearest = min(
            self._machine.exits,
            key=lambda key: (
                (key[0], key[1].criterion) != (request.depth, rule.criterion),
                key[1].min_depth != rule.min_depth,
                abs(key[1].threshold - rule.threshold),
            ),
        )
        return self._exit_starts[nearest], len(self._machine.exits[nearest])


def _run_steps(
    state: RunnerState,
    model: _Model,
    seats: Int64s,
    allowed: Int64s,
    min_batch: int,
    max_wait: float,
    refill: bool,
    now: float,
    most_steps: int,
    most_writes: int,
    until: float,
) -> tuple[int, int, int, int, bool, float, float, float]:
    """Run a plan once, and again until a request ends or a bound is reached."""
    open_plan(state, seats, allowed, seats[:0])
    steps = made = codas = step_writes = 0
    core_seconds = outer_seconds = 0.0
    for count in allowed:
        step_writes += count * (state.outer_planes + state.loop_planes)
    while True:
        start_tokens(state, refill)
        find_looping(state)
        used = claim_slots(state, rows_of(state, LOOPING), True)
        outer, core = _cost(state, model, PRELUDE, STARTED), _cost(state, model, CORE, LOOPING)
        for index, row in enumerate(rows_of(state, LOOPING)):
            model.exits[index] = _exits_now(model, row)
        end_loop(state, model.exits, state.sublayers)
        if take_leavers(state, min_batch, max_wait, False):
            outer += _cost(state, model, CODA, LEAVING) + model.by_rows[HEAD, state.counts[SAMPLED]]
        first, made = made, accept(state, rows_of(state, SAMPLED), 0, model.tokens, made)

        now += model.host_seconds + core + outer
        core_seconds, outer_seconds = core_seconds + core, outer_seconds + outer
        steps, codas = steps + 1, codas + (made > first)
        stop = steps >= most_steps or now >= until
        stop |= used + step_writes > most_writes or made > _MOST_TOKENS
        for index in range(first, made):
            model.times[state.made[0, index], state.made[1, index]] = now
            stop |= state.made[3, index] != RUNNING
        if stop:
            mid_depth = count_in_flight(state) > 0
            return steps, used, made, codas, mid_depth, now, core_seconds, outer_seconds


@rule
def _cost(state: RunnerState, model: _Model, stage: int, which: int) -> float:
    seconds = model.by_rows[stage, state.counts[which]]
    for row in rows_of(state, which):
        seconds += row.position * model.by_context[int(state.seats[row.seat].in_flight > 1), stage]
    return float(seconds)


@rule
def _exits_now(model: _Model, row: Row) -> bool:
    """It depends on the request and the position alone, so every policy sees the same exits."""
    draw = model.exit_draws[row.seat]
    start, count, key = draw[0], draw[1], draw[2]
    if not count:
        return False
    bits = (key * 1_000_003 + row.position) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D
    return bool(row.loops + 1 >= model.exit_depths[start + (bits >> 32 & 0x7FFFFFFF) % count])
