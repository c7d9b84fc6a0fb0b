"""A runner that computes nothing, and moves a clock by what each step would cost."""

from collections.abc import Callable

import numpy as np

from depthbatch.arrays import NO_INTS, Floats, Ints
from depthbatch.host import lazy_zeros
from depthbatch.kernels.sampling import Samples
from depthbatch.planning.machine import Machine
from depthbatch.planning.stepper import SEAT, TOTALS, Tables, run_steps
from depthbatch.protocol import Request
from depthbatch.steps import FULL, Join, NewTokens, Plan, Report, Writes

_MOST_TOKENS, _MOST_WRITES = 1 << 15, 1 << 18  # in one report


class SimulatedRunner:
    def __init__(self, machine: Machine, grant: Callable[[int], Ints]) -> None:
        """`grant` gives the slots for the steps after a plan's first."""
        self._machine, self._grant, layout = machine, grant, machine.layout
        self._replayed = np.array(machine.options.replay_depths or [], np.int64)
        self._exit_starts: dict[object, int] = {}
        exits = self._replayed
        for key, depths in machine.exits.items():
            self._exit_starts[key], exits = len(exits), np.append(exits, depths)
        by_position = layout.seats, layout.max_length
        self._tables = Tables(
            seats=np.zeros(layout.seats, SEAT),
            totals=np.zeros(1, TOTALS),
            depths=lazy_zeros(by_position, np.int16),
            times=lazy_zeros(by_position, np.float64),
            exits=exits,
            writes=np.empty((3, _MOST_WRITES + 2 * layout.rows), np.int64),
            tokens=np.empty((4, _MOST_TOKENS + layout.seats), np.int64),
        )
        self._no_samples = Samples.zeros(0)
        self._zeros = np.zeros(self._tables.tokens.shape[1], np.int32)
        self._seated: dict[int, tuple[int, int]] = {}  # by seat: a request, and its first token
        self._seat_of: dict[int, int] = {}
        self._earlier_times: dict[int, Floats] = {}  # from before a preemption
        self.now = 0.0
        self.codas = 0  # in the last report

    def run(self, plan: Plan, most_steps: int, spare_slots: int, until: float) -> Report:
        tables = self._tables
        for seat in plan.leaves:
            if seat in self._seated:
                request_id = self._seated[seat][0]
                self._earlier_times[request_id] = self.take_times(request_id)
        for join in plan.joins:
            self._seat(join)
        tables.totals["now"] = self.now
        rule = int(plan.coda.min_batch), float(plan.coda.max_wait), plan.coda.refill
        mid_depth = run_steps(
            tables,
            self._machine.costs,
            self._machine.layout.outer_planes,
            plan.seats,
            plan.rows,
            rule,
            most_steps,
            min(len(plan.slots) + spare_slots, _MOST_WRITES),
            until,
        )
        steps, used, made, self.codas, _, self.now, core, outer = tables.totals.item(0)
        slots = plan.slots
        if used > len(slots):
            slots = np.concatenate([slots, self._grant(used - len(slots))])
        seats, planes, positions = tables.writes[:, :used]
        writes = Writes(seats, planes, positions, slots[:used])
        tokens = None
        if made:
            seats, positions, depths, last = tables.tokens[:, :made]
            samples = Samples(self._zeros[:made], *self._no_samples[1:])
            tokens = NewTokens(seats, positions, depths, last * FULL, samples)
        return Report(plan.seats, writes, slots[used:], tokens, mid_depth, core, outer, steps=steps)

    def take_times(self, request_id: int) -> Floats:
        """When each of a request's tokens was made. Call it once, at its end."""
        earlier = self._earlier_times.pop(request_id, NO_INTS)
        if (seat := self._seat_of.pop(request_id, None)) is None:
            return earlier.astype(float)
        _, first = self._seated.pop(seat)
        latest = self._tables.times[seat, first : self._tables.seats[seat]["length"]]
        return np.concatenate([earlier, latest])

    def _seat(self, join: Join) -> None:
        seat, request, settled = join.seat, join.request, len(join.settled_depths)
        self._tables.depths[seat, :settled] = join.settled_depths
        cached, length = join.cached_slots.shape[1], len(join.tokens)
        limit = len(request.prompt) + request.max_tokens
        progress = cached, 0, 0, 0, settled, length, limit
        self._tables.seats[seat] = *progress, request.depth, *self._exits(request), request.id
        self._seated[seat], self._seat_of[request.id] = (request.id, length), seat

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
