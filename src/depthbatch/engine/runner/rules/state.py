"""All that a runner remembers: how far each seat has come, and the rows in flight."""

from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from numba.core import types
from numpy.typing import NDArray

from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.sampling import MAX_CHAIN, Samples, SamplingTable
from depthbatch.engine.runner.batch import ROW
from depthbatch.engine.runner.rules.jit import (
    Flags,
    Int32Grid,
    Int64Grid,
    Int64s,
    Shared,
    inlined,
    rule,
)
from depthbatch.engine.steps import Join, Layout, NewTokens, Writes

_SEAT_FIELDS = (
    "live",  # whether it has a request that has not ended
    "cursor",  # the next position to start
    "known",  # how many tokens have a depth that is known in advance: these are prefilled
    "length",  # how many tokens it has, the prompt's included
    "limit",  # of its length
    "scored",  # the prompt's length if its logprobs are wanted, else 0
    "full_depth",
    "last_loop_from",  # the position from which rows use only the last loop's planes
    "drafted",  # its length with drafts
    "chained",  # whether it was granted drafts when it last ran
    "start",  # the first position that runs
    "first_state",  # the recurrent state that this position writes
    "parting",  # two lengths at which its recurrent state is worth keeping
    "near_end",
    # The rest are of the current step.
    "granted",
    "allowed",  # how many tokens it may start, if it has none in flight
    "stop",  # the sublayer before which its rows are parked
    "chain",  # how many tokens it may have in flight, if it decodes in a step with drafts
    "drafting",  # whether its rows are sampled at whatever loop they are
    "starting",
    "in_flight",
    "looping",  # how many of those in flight have loops left
    "offset",  # of its next row in CHAINS
)
SEAT = np.dtype([(name, np.int64) for name in _SEAT_FIELDS], align=True)

# The lists of rows. A token is in flight from its prelude to its coda. The others are of one step:
# the rows of the prelude, the core, the coda's layers and the head's two passes; those of chains of
# drafts; and drafts that were dropped.
IN_FLIGHT, STARTED, LOOPING, LEAVING, SCORED, SAMPLED, CHAINS, DROPPED = _LISTS = range(8)

# One record, which compiled code reads by attribute.
Row: TypeAlias = Any
Seat: TypeAlias = Any
Rows = Annotated[NDArray[Any], numba.from_dtype(ROW)[:]]


class RunnerState(Shared):
    outer_planes: int
    loop_planes: int
    sublayers: int
    keeps_last_loop: int
    has_states: int
    seats: Annotated[NDArray[Any], numba.from_dtype(SEAT)[::1]]
    granted: Int64s  # the plan's seats that are live
    granted_count: int
    lists: Annotated[NDArray[Any], numba.from_dtype(ROW)[:, ::1]]  # [list, index]
    counts: Int64s  # by list
    hidden_in_use: Flags
    known_depths: Annotated[NDArray[Any], types.int16[:, :]]  # [seat, position]
    coda_wait: int  # steps for which tokens have waited for the coda

    # These four are the sampler's.
    tokens: Int32Grid
    stop_tokens: Int32Grid
    complete: Annotated[NDArray[Any], types.bool_[:, ::1]]
    forced: Int32Grid

    writes: Int64Grid  # [seat | plane | position | loop, index in the plan's slots]
    write_count: int
    recent_states: Int64Grid  # [seat, position modulo its width]: the state after that token
    state_writes: Int64Grid  # as `writes`
    state_write_count: int
    made: Int64Grid  # [seat | position | depth | state | the row it was drawn from, index]

    # As in `Drafting`.
    draft_counts: Int64Grid
    final_tokens: int
    steady_loops: int
    steady_since: Int64s  # by hidden state: the loop from which its draft has not changed

    def __init__(self, layout: Layout, sampling: SamplingTable, spare: int = 0) -> None:
        """It has room for one step's writes and tokens, and `spare` more."""
        most = 2 * layout.hidden_states  # drafts are dropped twice a step
        super().__init__(
            outer_planes=layout.outer_planes,
            loop_planes=layout.loop_planes,
            sublayers=layout.sublayers,
            keeps_last_loop=layout.keeps_last_loop,
            has_states=layout.states > 0,
            seats=np.zeros(layout.seats, SEAT),
            granted=np.zeros(layout.seats, np.int64),
            lists=lazy_zeros((len(_LISTS), most), ROW),
            counts=np.zeros(len(_LISTS), np.int64),
            hidden_in_use=np.zeros(layout.hidden_states, np.bool_),
            known_depths=lazy_zeros((layout.seats, layout.max_length), np.int16),
            tokens=sampling.tokens,
            stop_tokens=sampling.stop_tokens,
            complete=sampling.complete,
            forced=sampling.forced,
            writes=lazy_zeros((most * len(layout.groups) + spare, 4), np.int64).T,
            recent_states=np.zeros((layout.seats, 2 * MAX_CHAIN), np.int64),
            state_writes=lazy_zeros((most, 4), np.int64).T,
            made=lazy_zeros((most + spare, 5), np.int64).T,
            draft_counts=np.zeros((2, layout.seats), np.int64),
            steady_since=np.zeros(layout.hidden_states, np.int64),
        )

    def join(self, join: Join) -> None:
        request, known, own = join.request, len(join.known_depths), self.seats[join.seat]
        own["live"], own["cursor"], own["known"] = True, join.cached_slots.shape[1], known
        own["length"], own["limit"] = len(join.tokens), join.limit
        own["scored"] = len(request.prompt) * request.scores_prompt
        own["full_depth"], own["drafted"] = request.depth, 0
        own["last_loop_from"] = len(request.prompt) if self.keeps_last_loop else join.limit
        self.known_depths[join.seat, :known] = join.known_depths
        own["start"], own["first_state"] = own["cursor"], join.state.target
        own["parting"], own["near_end"] = join.state.snapshot_at
        self.recent_states[join.seat] = join.state.source

    def leave(self, seats: list[int]) -> None:
        live = self.seats["live"]
        live[seats] = self.seats["chained"][seats] = False
        if len(rows := self.rows(IN_FLIGHT)):
            self.set_in_flight(rows[live[rows["seat"]] != 0])

    def rows(self, which: int) -> Rows:
        return self.lists[which, : self.counts[which]]

    def set_in_flight(self, rows: Rows) -> None:
        self.lists[IN_FLIGHT, : len(rows)], self.counts[IN_FLIGHT] = rows, len(rows)

    def copy_writes(self, slots: Ints) -> Writes:
        """`slots` are those that the step used."""
        where = self.writes[:, : len(slots)].copy()
        return Writes(where[0], where[1], where[2], slots, where[3])

    def copy_tokens(self, count: int, samples: Samples) -> NewTokens:
        made = self.made[:4, :count].copy()
        return NewTokens(made[0], made[1], made[2], made[3], samples)


@inlined
def rows_of(state: RunnerState, which: int) -> Rows:
    return state.lists[which, : state.counts[which]]


@inlined
def granted_seats(state: RunnerState) -> Int64s:
    return state.granted[: state.granted_count]


@inlined
def empty(state: RunnerState, which: int) -> Rows:
    """Empty a list, and give its rows. A loop over them may append each to it again."""
    rows = rows_of(state, which)
    state.counts[which] = 0
    return rows


@rule
def append(state: RunnerState, which: int, row: Row) -> None:
    state.lists[which, state.counts[which]] = row
    state.counts[which] += 1


@rule
def count_in_flight(state: RunnerState) -> int:
    """Count each granted seat's rows, and return how many they have in all."""
    for seat in granted_seats(state):
        state.seats[seat].in_flight = state.seats[seat].looping = 0
    total = 0
    for row in rows_of(state, IN_FLIGHT):
        own = state.seats[row.seat]
        if own.granted:
            own.in_flight += 1
            own.looping += row.loops < row.depth
            total += 1
    return total
