"""Which planes of the slot table a row uses, and which slots and recurrent states it gets."""

from typing import Annotated, Any

from numba.core import types
from numpy.typing import NDArray

from depthbatch.engine.runner.rules.jit import Int32s, rule
from depthbatch.engine.runner.rules.state import IN_FLIGHT, STARTED, Rows, RunnerState, rows_of
from depthbatch.engine.steps import REPLY_SNAPSHOT_TOKENS

SlotTable = Annotated[NDArray[Any], types.int32[:, :, :]]  # [seat, plane, position]

OUTER = -1  # in place of a loop, for the layers before and after the loop


@rule
def first_plane(state: RunnerState, loop: int) -> int:
    return 0 if loop == OUTER else state.outer_planes + loop * state.loop_planes


@rule
def claim_slots(state: RunnerState, rows: Rows, in_core: bool) -> int:
    """Give rows the plan's next slots, one cache group after another. Returns how many are used."""
    for group in range(state.loop_planes if in_core else state.outer_planes):
        for row in rows:
            if row.sublayer:  # it got them when it began this loop
                continue
            write = state.writes[:, state.write_count]
            write[0], write[2] = row.seat, row.position
            write[1] = (
                first_plane(state, max(row.loops, row.least_loop) if in_core else OUTER) + group
            )
            write[3] = row.loops + 1 if in_core and not group else 0
            state.write_count += 1
    return state.write_count


@rule
def claim_states(state: RunnerState, fresh: Int32s, snapshots: int) -> None:
    """Give the rows that start the recurrent states that they read and write, at all loops."""
    count, width = 0, state.recent_states.shape[1]
    first = state.counts[IN_FLIGHT] - state.counts[STARTED]
    for index, row in enumerate(rows_of(state, STARTED)):
        own, position = state.seats[row.seat], row.position
        row.source = row.target = state.recent_states[row.seat, (position - 1) % width]
        is_draft = own.drafting and position >= own.length
        is_kept = position == own.parting or position == own.near_end
        is_kept |= position >= own.known and position % REPLY_SNAPSHOT_TOKENS == 0
        if position == own.start:
            row.target = own.first_state
        elif is_draft or (is_kept and snapshots > 0):
            snapshots -= not is_draft
            row.target = fresh[count]
            state.state_writes[0, count], state.state_writes[2, count] = row.seat, position
            count += 1
        state.recent_states[row.seat, position % width] = row.target
        state.lists[IN_FLIGHT, first + index] = row
    state.state_write_count = count


@rule
def fill_table(state: RunnerState, table: SlotTable, slots: Int32s) -> None:
    """Write the slots that were claimed."""
    for index in range(state.write_count):
        write = state.writes[:, index]
        table[write[0], write[1], write[2]] = slots[index]


@rule
def share_last_slots(state: RunnerState, table: SlotTable, rows: Rows) -> None:
    """The loops that a token skips read its last loop's slot, so they cost no copy or memory."""
    for row in rows:
        if row.loops == row.depth:
            slots = table[row.seat, :, row.position]
            for plane in range(
                first_plane(state, row.loops), first_plane(state, state.seats[row.seat].full_depth)
            ):
                slots[plane] = slots[plane - state.loop_planes]
