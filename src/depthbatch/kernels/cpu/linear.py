"""Matrix products, with bias, residual and gated activation fused in."""

from depthbatch.kernels.cpu.jit import (
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    kernel,
    record_at,
)
from depthbatch.kernels.cpu.target import LANES, PANEL, STRIP, TILE_ROWS
from depthbatch.kernels.cpu.tiles import multiply_packed, strips_at_once, tile_height
from depthbatch.kernels.cpu.vectors import ONE, ZERO, exp, load, splat, store

LINEAR = arguments(
    "x x_stride inputs weights item_size panels gated bias add out out_stride",
)
linear_at = record_at(LINEAR)

# A task's rows stay in the second-level cache while the panels pass by.
BLOCK_ROWS = 16 * TILE_ROWS
_NEAR_BYTES = 1024  # how far ahead a lone pass prefetches
SCRATCH_FLOATS = BLOCK_ROWS * PANEL


@kernel
def linear_tasks(op: Record) -> int:
    return int(op.panels * ceil_div(batch_at(op.batch).rows, BLOCK_ROWS))


@kernel
def run_linear(op: Record, task: int, scratch: int) -> None:
    """One panel of columns for one block of rows."""
    block, panel = divmod(task, op.panels)
    all_rows = batch_at(op.batch).rows
    blocks = ceil_div(all_rows, BLOCK_ROWS)
    block_rows = TILE_ROWS * ceil_div(all_rows, blocks * TILE_ROWS)
    first = block * block_rows
    rows = min(block_rows, all_rows - first)
    if rows <= 0:
        return

    strip_bytes = op.inputs * STRIP * op.item_size
    weights = op.weights + panel * 2 * strip_bytes
    strips = strips_at_once(rows)
    # Fetch the next panel evenly over this one's passes, so that memory and arithmetic overlap.
    passes = ceil_div(rows, TILE_ROWS) * (2 // strips)
    ahead = weights + (2 * strip_bytes if passes > 1 else _NEAR_BYTES)
    ahead_step = ceil_div(PANEL * op.item_size, passes * strips)
    for strip in range(0, 2, strips):
        row = 0
        while row < rows:
            height = tile_height(rows - row)
            multiply_packed(
                height,
                strips,
                op.item_size,
                floats(op.x, (first + row) * op.x_stride),
                op.x_stride,
                op.inputs,
                floats(scratch, row * PANEL + strip * STRIP),
                PANEL,
                weights + strip * strip_bytes,
                ahead,
                ahead_step,
            )
            ahead += ahead_step * op.inputs
            row += height
    _finish(op, panel, first, rows, scratch)


@kernel
def _finish(op: Record, panel: int, first: int, rows: int, scratch: int) -> None:
    width = STRIP if op.gated else PANEL
    for row in range(rows):
        sums = floats(scratch, row * PANEL)
        at = (first + row) * op.out_stride + panel * width
        for column in range(0, width, LANES):
            if op.gated:
                gate, up = load(sums, 2 * column), load(sums, 2 * column + LANES)
                y = gate / (splat(ONE) + exp(splat(ZERO) - gate)) * up
            else:
                y = load(sums, column)
            if op.bias:
                y = y + load(floats(op.bias, panel * width), column)
            if op.add:
                y = y + load(floats(op.add, at), column)
            store(floats(op.out, at), column, y)
