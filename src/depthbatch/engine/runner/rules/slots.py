"""Which plane of the slot table a row uses, and which slot it gets. No other rule knows planes."""

from typing import Annotated, Any

from numba.core import types
from numpy.typing import NDArray

from depthbatch.engine.runner.rules.jit import Int32s, rule
from depthbatch.engine.runner.rules.state import Rows, RunnerState

SlotTable = Annotated[NDArray[Any], types.int32[:, :, :]]  # [seat, plane, position]

OUTER = -1  # in place of a loop, for the layers before and after the loop


@rule
def plane_of(outer_planes: int, loop: int) -> int:
    return 0 if loop == OUTER else outer_planes + loop


@rule
def claim_slots(state: RunnerState, rows: Rows, in_core: bool) -> int:
    """Give rows the plan's next slots, if their stage has layers. Returns how many are used."""
    if in_core or state.outer_planes:
        for row in rows:
            write = state.writes[:, state.write_count]
            write[0], write[2] = row.seat, row.position
            write[1] = plane_of(state.outer_planes, row.loops if in_core else OUTER)
            state.write_count += 1
    return state.write_count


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
            last = slots[plane_of(state.outer_planes, row.loops - 1)]
            for loop in range(row.loops, state.seats[row.seat].full_depth):
                slots[plane_of(state.outer_planes, loop)] = last
