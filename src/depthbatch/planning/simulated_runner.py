"""A runner that computes nothing, and moves a clock by what each step would cost."""

from collections.abc import Callable

import numpy as np

from depthbatch.core.arrays import NO_INTS, Floats, Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.engine.runner.rules.jit import compiled
from depthbatch.engine.runner.rules.state import RunnerState, count_in_flight
from depthbatch.engine.steps import Join, Plan, Report
from depthbatch.planning.machine import Machine
from depthbatch.planning.simulated_steps import MOST_TOKENS, SimulatedModel, end_step, run_steps

_MOST_WRITES = 1 << 18  # in one report


class SimulatedRunner:
    def __init__(self, machine: Machine, grant: Callable[[int], Ints]) -> None:
        """`grant` gives the slots for the steps after a plan's first."""
        self._machine, self._grant = machine, grant
        layout, costs = machine.served_layout, machine.costs
        self._replayed = np.array(machine.options.replay_depths or [], np.int64)
        self._exit_starts: dict[object, int] = {}
        depths = self._replayed
        for key, seen in machine.exits.items():
            self._exit_starts[key], depths = len(depths), np.append(depths, seen)
        sampling = SamplingTable(layout.seats, layout.max_length)
        self._state = RunnerState(layout, sampling, spare=_MOST_WRITES)
        self._model = SimulatedModel(
            by_rows=costs.by_rows,
            by_context=np.array([costs.decode_context, costs.prompt_context], np.float64),
            host_seconds=costs.host,
            sending_seconds=costs.sending,
            sublayer_shares=np.diff(layout.sublayer_bounds),
            joining=np.zeros((2, layout.sublayers + 1)),
            elapsed=np.zeros(layout.sublayers + 1),
            may_stop=np.zeros(layout.sublayers + 1, np.bool_),
            exit_depths=depths,
            exit_draws=np.zeros((layout.seats, 3), np.int64),
            exits=np.zeros(layout.rows, np.bool_),
            tokens=np.zeros(MOST_TOKENS + layout.seats, np.int32),
            times=lazy_zeros((layout.seats, layout.max_length), np.float64),
        )
        self._run_steps, self._end_step = compiled(run_steps), compiled(end_step)
        self._count_in_flight = compiled(count_in_flight)
        self._no_samples = Samples.zeros(0)
        self._seated: dict[int, tuple[int, int]] = {}  # by seat: a request, and its first token
        self._seat_of: dict[int, int] = {}
        self._earlier_times: dict[int, Floats] = {}  # from before a preemption
        self.now = 0.0

    @property
    def codas(self) -> int:
        """In the last report."""
        return self._model.codas

    def run(self, plan: Plan, most_steps: int, spare_slots: int, until: float) -> Report:
        state, model, slots = self._state, self._model, plan.slots
        for seat in plan.leaves:
            if seat in self._seated:
                request_id = self._seated[seat][0]
                self._earlier_times[request_id] = self.take_times(request_id)
        if plan.leaves:
            state.leave(plan.leaves)
        for join in plan.joins:
            self._seat(join)
        rows = plan.seats, plan.rows, NO_INTS if plan.stops is None else plan.stops
        bounds = most_steps, min(len(slots) + spare_slots, _MOST_WRITES), until
        model.now, stopped_at = self.now, 0
        is_open = self._run_steps(state, model, *rows, *plan.coda, *bounds, bool(plan.should_stop))
        if is_open and plan.should_stop:
            stopped_at = self._first_stop(plan.should_stop, until)
            self._end_step(state, model, stopped_at or state.sublayers, *plan.coda[:2])
        self.now, used = model.now, state.write_count
        if used > len(slots):
            slots = np.concatenate([slots, self._grant(used - len(slots))])
        tokens = None
        if made := model.made:
            tokens = state.copy_tokens(made, Samples(model.tokens[:made], *self._no_samples[1:]))
        return Report(
            plan.seats,
            state.copy_writes(slots[:used]),
            slots[used:],
            tokens,
            mid_depth=self._count_in_flight(state) > 0,
            core_seconds=model.core_seconds,
            outer_seconds=model.outer_seconds,
            stopped_at=stopped_at,
            steps=model.steps,
        )

    def _first_stop(self, should_stop: Callable[[], bool], until: float) -> int:
        """The sublayer before which the open step stops, or 0. Nothing happens before `until`."""
        times = self._model.now + self._model.elapsed[:-1]
        for sublayer in np.flatnonzero(self._model.may_stop[:-1] & (times >= until)).tolist():
            self.now = float(times[sublayer])
            if should_stop():
                return int(sublayer)
        return 0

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
