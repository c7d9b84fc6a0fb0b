"""Tokens that start before the one ahead of them is known.

A request's tokens in flight form a *chain*. The first is known, and each later one is a draft:
what the one ahead would give if it stopped now, what a grammar forces, or what followed the same
words earlier in the text. Every token of a chain is sampled in every step, with the noise of its
position. A draft that disagrees is dropped with all behind it, so what is left at the end is the
undrafted answer.
"""

from depthbatch.core.sampling import FAILED
from depthbatch.engine.runner.rules.jit import Int64s, rule
from depthbatch.engine.runner.rules.state import (
    CHAINS,
    DROPPED,
    IN_FLIGHT,
    Row,
    RunnerState,
    append,
    count_in_flight,
    empty,
    granted_seats,
)

# By how many tokens match: the more do, the more of what followed them is worth trying.
_DRAFTS_BY_MATCH = (0, 0, 0, 2, 2, 4, 4, 4, 7)


@rule
def cut_chain(state: RunnerState, seat: int) -> int:
    """Cut a seat's chain to the length granted, and return how many tokens it starts."""
    own, tokens = state.seats[seat], state.tokens[seat]
    end = min(own.length - 1 + own.chain, own.limit - 1)
    own.drafted = min(max(own.drafted, own.length), end)
    own.drafting = own.chained = own.chain > 1
    if own.drafting and own.full_depth == 1:
        count = min(_forced(state, seat), end - own.length)
        for index in range(count):
            tokens[own.length + index] = state.forced[seat, 2 + index]
        source, most = _look_up(state, seat, own.length + count)
        for index in range(min(most, end - own.length - count)):
            # One by one, since a repeating text copies its own drafts.
            tokens[own.length + count] = tokens[source + index]
            count += 1
        own.drafted, own.drafting = own.length + count, count > 0
    own.cursor = min(own.cursor, end)
    state.draft_counts[0, seat] = own.drafted - max(own.cursor, own.length)
    return int(own.drafted - own.cursor)


@rule
def drop_cut_rows(state: RunnerState) -> None:
    for row in empty(state, IN_FLIGHT):
        append(state, IN_FLIGHT if row.position < state.seats[row.seat].cursor else DROPPED, row)


@rule
def take_chains(state: RunnerState) -> int:
    """Move the rows of chains to their own list, seat by seat, and return how many they are."""
    count_in_flight(state)
    total = 0
    for seat in granted_seats(state):
        own = state.seats[seat]
        own.offset = total
        total += own.in_flight * own.drafting
    for row in empty(state, IN_FLIGHT):
        own = state.seats[row.seat]
        if own.drafting:
            state.lists[CHAINS, own.offset] = row
            own.offset += 1
        else:
            append(state, IN_FLIGHT, row)
    state.counts[CHAINS] = total
    return total


@rule
def verify(state: RunnerState, row: Row, token: int, ends: bool) -> bool:
    """Compare a row's token with the draft that follows it, and say whether the token is final.

    If it is not, the row goes back in flight, unless a row ahead of it has disagreed.
    """
    own, position = state.seats[row.seat], row.position + 1
    if row.position >= own.cursor:
        append(state, DROPPED, row)
        return False
    holds = position < own.drafted and state.tokens[row.seat, position] == token
    if not holds or row.loops == 1:
        state.steady_since[row.hidden] = row.loops
    is_final = position == own.length and row.loops == row.depth
    if is_final:
        state.draft_counts[1, row.seat] += holds and position < own.cursor
        state.final_tokens += 1
        state.steady_loops += min(state.steady_since[row.hidden], row.loops)
    else:
        append(state, IN_FLIGHT, row)
    if not holds or (is_final and ends):
        state.tokens[row.seat, position] = max(token, 0)
        own.drafted, own.cursor = position + (token != FAILED), position
    return bool(is_final)


def any_repeats(state: RunnerState, seats: Int64s) -> bool:
    """Whether a grammar or a lookup has a draft for any of these texts."""
    found = 0
    for seat in seats:
        found = found or _forced(state, seat) or _look_up(state, seat, state.seats[seat].length)[1]
    return found > 0


@rule
def _forced(state: RunnerState, seat: int) -> int:
    return int(state.forced[seat, 1] if state.forced[seat, 0] == state.seats[seat].length else 0)


@rule
def _look_up(state: RunnerState, seat: int, length: int) -> tuple[int, int]:
    """Find the latest of the best matches of a text's ending.

    Returns the position that follows it, and how many drafts to take from there.
    """
    tokens = state.tokens[seat]
    source = most = 0
    for end in range(length - 1, 0, -1):
        match, longest = 0, min(end, len(_DRAFTS_BY_MATCH) - 1)
        while match < longest and tokens[end - 1 - match] == tokens[length - 1 - match]:
            match += 1
        if match and _DRAFTS_BY_MATCH[match] > most:
            source, most = end, _DRAFTS_BY_MATCH[match]
    return source, most
