"""Which rows start, loop and leave, in the order of a step. A runner runs the stages in between."""

from depthbatch.core.sampling import FAILED, MAX_CHAIN
from depthbatch.engine.runner.rules.drafts import cut_chain, drop_cut_rows, verify
from depthbatch.engine.runner.rules.jit import Flags, Int32s, Int64s, rule
from depthbatch.engine.runner.rules.slots import claim_slots
from depthbatch.engine.runner.rules.state import (
    IN_FLIGHT,
    LEAVING,
    LOOPING,
    SAMPLED,
    SCORED,
    STARTED,
    Row,
    Rows,
    RunnerState,
    Seat,
    append,
    count_in_flight,
    empty,
    granted_seats,
    rows_of,
)
from depthbatch.engine.steps import BROKEN, FULL, RUNNING, STOPPED


@rule
def open_plan(state: RunnerState, seats: Int64s, allowed: Int64s, chains: Int64s) -> int:
    """Grant the plan's seats that are live, and return how many they are."""
    for seat in granted_seats(state):
        state.seats[seat].granted = state.seats[seat].drafting = False
    state.granted_count = state.write_count = 0
    for index, seat in enumerate(seats):
        own = state.seats[seat]
        if own.live:
            own.granted, own.allowed, own.stop = True, allowed[index], state.sublayers
            own.chain = chains[index] if index < len(chains) else 0
            state.granted[state.granted_count] = seat
            state.granted_count += 1
    return state.granted_count


@rule
def start_tokens(state: RunnerState, refill: bool) -> None:
    """Put new tokens in flight. But for drafts, a seat starts none while it has any there."""
    may_decode = not count_in_flight(state) or refill
    drafts = False
    for seat in granted_seats(state):
        own = state.seats[seat]
        starts = not own.in_flight and (may_decode or own.cursor < own.known)
        # A runner that works ahead of its reports can get to the limit before it sees the end.
        own.starting = own.allowed if starts and own.cursor < own.limit - 1 else 0
        if own.chain:
            own.starting, drafts = cut_chain(state, seat), True
    if drafts:
        drop_cut_rows(state)

    for row in rows_of(state, IN_FLIGHT):
        state.hidden_in_use[row.hidden] = True
    state.counts[STARTED] = hidden = 0
    for seat in granted_seats(state):
        own = state.seats[seat]
        for position in range(own.cursor, own.cursor + own.starting):
            while state.hidden_in_use[hidden]:
                hidden += 1
            row = state.lists[IN_FLIGHT, state.counts[IN_FLIGHT]]
            row.seat, row.position, row.hidden, row.loops = seat, position, hidden, 0
            row.sublayer = 0
            is_known = position < own.known
            row.depth = state.known_depths[seat, position] if is_known else own.full_depth
            row.least_loop = row.depth - 1 if position >= own.last_loop_from else 0
            state.counts[IN_FLIGHT] += 1
            append(state, STARTED, row)
            hidden += 1
        own.cursor += own.starting
        own.in_flight += own.starting
    for row in rows_of(state, IN_FLIGHT):
        state.hidden_in_use[row.hidden] = False
    claim_slots(state, rows_of(state, STARTED), False)


@rule
def find_looping(state: RunnerState) -> bool:
    """List the rows that have a loop to run, and say whether any of them is parked."""
    state.counts[LOOPING] = parked = 0
    for row in rows_of(state, IN_FLIGHT):
        if _loops(state, row):
            append(state, LOOPING, row)
            parked += row.sublayer
    return parked > 0


@rule
def end_loop(state: RunnerState, exits: Flags, reached: int) -> None:
    """The looping rows have run up to a sublayer, or to their seat's stop.

    Of those that ended their loop, the ones that `exits` marks run no more, if they decode.
    """
    state.counts[LOOPING] = 0
    for row in rows_of(state, IN_FLIGHT):
        if _loops(state, row):
            own = state.seats[row.seat]
            row.sublayer = max(row.sublayer, min(own.stop, reached))
            if row.sublayer == state.sublayers:
                row.loops, row.sublayer = row.loops + 1, 0
                if exits[state.counts[LOOPING]] and row.position >= own.known:
                    row.depth = row.loops
            append(state, LOOPING, row)


@rule
def take_leavers(state: RunnerState, min_batch: int, max_wait: float, forced: bool) -> bool:
    """Say whether the coda runs in this step. If so, list the rows that go on to it."""
    state.counts[LEAVING] = state.counts[SCORED] = state.counts[SAMPLED] = 0
    count_in_flight(state)
    ready = sampled = 0
    any_looping = chunk_is_due = False
    for row in rows_of(state, IN_FLIGHT):
        own = state.seats[row.seat]
        # A prefill chunk leaves together, since its coda layers attend to each other.
        if own.granted and own.looping:
            any_looping = True
        elif own.granted:
            ready += 1
            sampled += _is_last(own, row)
            # The scheduler counts on a chunk being gone after its last loop.
            needs_coda = state.outer_planes > 0 or _is_last(own, row) or _is_scored(own, row)
            chunk_is_due |= row.position < own.known and needs_coda
    if not (ready or forced):
        return False
    due = forced or chunk_is_due or not any_looping
    due |= sampled >= min_batch or state.coda_wait >= max_wait
    state.coda_wait = 0 if due else state.coda_wait + (sampled > 0)

    for row in empty(state, IN_FLIGHT):
        own = state.seats[row.seat]
        if not own.granted or own.looping or not (due or row.position < own.known):
            append(state, IN_FLIGHT, row)
            continue
        if state.outer_planes:
            append(state, LEAVING, row)
        if _is_scored(own, row):
            append(state, SCORED, row)
        if _is_last(own, row):
            append(state, SAMPLED, row)
    return due


@rule
def accept(state: RunnerState, rows: Rows, chained: int, tokens: Int32s, made: int) -> int:
    """Take in what was drawn from these rows, the last `chained` of which are of chains.

    The final tokens go into `state.made`, after the first `made`. Returns how many it then holds.
    """
    for index, row in enumerate(rows):
        own, token, position = state.seats[row.seat], tokens[index], row.position + 1
        outcome = _outcome(state, row, token)
        if index >= len(rows) - chained and not verify(state, row, token, outcome != RUNNING):
            continue
        state.tokens[row.seat, position] = token
        own.length, own.live = position + 1, outcome == RUNNING
        entry = state.made[:, made]
        entry[0], entry[1], entry[2] = row.seat, position, row.depth
        entry[3], entry[4] = outcome, index
        made += 1
    return made


@rule
def _outcome(state: RunnerState, row: Row, token: int) -> int:
    """The request's state, if this token follows the row."""
    if token == FAILED:
        return BROKEN
    for stop in state.stop_tokens[row.seat]:
        if stop < 0:
            break
        if stop == token:
            return STOPPED
    if state.complete[row.seat, (row.position + 1) % MAX_CHAIN]:
        return STOPPED
    return FULL if row.position + 2 == state.seats[row.seat].limit else RUNNING


@rule
def _loops(state: RunnerState, row: Row) -> bool:
    return bool(state.seats[row.seat].granted and row.loops < row.depth)


@rule
def _is_last(own: Seat, row: Row) -> bool:
    return bool(row.position == own.length - 1)


@rule
def _is_scored(own: Seat, row: Row) -> bool:
    """Whether the next token is a prompt's, and its logprob is wanted."""
    return bool(row.position < own.known and row.position + 1 < own.scored)
