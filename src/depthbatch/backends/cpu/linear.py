"""Matrix products, with bias, residual and gated activation fused in."""

from depthbatch.backends.cpu.integers import SUM_PAIRS
from depthbatch.backends.cpu.jit import (
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    kernel,
    record_at,
)
from depthbatch.backends.cpu.target import LANES, PANEL, STRIP, TILE_ROWS
from depthbatch.backends.cpu.tiles import (
    COLUMN_BYTES,
    multiply_packed,
    multiply_row,
    strips_at_once,
    tile_height,
)
from depthbatch.backends.cpu.vectors import ONE, ZERO, exp, load, splat, store

LINEAR = arguments(
    "x x_stride inputs weights item_size panels twins gated scales bias add out out_stride",
)
linear_at = record_at(LINEAR)

# A task's rows stay in the second-level cache while the panels pass by.
BLOCK_ROWS = 8 * TILE_ROWS
_PART_INPUTS = 1024  # so that a part's weights stay close at hand between passes
_FEW_ROWS = 4 * TILE_ROWS
_FEW_ROWS_PART_BYTES = 16 << 10  # memory is then the limit, and short parts keep it evenly busy
_NEAR_BYTES = 8192, 1024  # how far ahead a lone pass prefetches, reading one strip or two
_TWIN_NEAR_BYTES = 384  # and reading four
_LEAST_TWINS = 4  # for each thread, or twinning would leave some idle
SCRATCH_FLOATS = BLOCK_ROWS * PANEL


def count_twins(panels: int, threads: int) -> int:
    """How many tasks take two panels each when a batch has a single row."""
    return panels // 2 if panels // 2 >= _LEAST_TWINS * threads else 0


@kernel
def _twins(op: Record) -> int:
    return int(op.twins) if batch_at(op.batch).rows == 1 else 0


@kernel
def linear_tasks(op: Record) -> int:
    return int(op.panels * ceil_div(batch_at(op.batch).rows, BLOCK_ROWS) - _twins(op))


@kernel
def run_linear(op: Record, task: int, scratch: int) -> None:
    twins = _twins(op)
    if task < twins:
        _run_twins(op, 2 * task, scratch)
    else:
        block, panel = divmod(task + twins, op.panels)
        _run_panel(op, block, panel, scratch)


@kernel
def _run_twins(op: Record, panel: int, scratch: int) -> None:
    """Two panels for a single row: memory serves a core faster in four streams than in two."""
    input_bytes = _input_bytes(op)
    strip_bytes = op.inputs * input_bytes
    weights = op.weights + 2 * panel * strip_bytes
    multiply_row(
        op.item_size, floats(op.x, 0), op.inputs, floats(scratch, 0),
        weights, strip_bytes, weights + _TWIN_NEAR_BYTES, input_bytes,
    )  # fmt: skip
    for index in range(2):
        _finish(op, panel + index, 0, 1, scratch + 4 * PANEL * index)


@kernel
def _run_panel(op: Record, block: int, panel: int, scratch: int) -> None:
    """One panel of columns for one block of rows."""
    all_rows = batch_at(op.batch).rows
    blocks = ceil_div(all_rows, BLOCK_ROWS)
    block_rows = TILE_ROWS * ceil_div(all_rows, blocks * TILE_ROWS)
    first = block * block_rows
    rows = min(block_rows, all_rows - first)
    if rows <= 0:
        return

    # Sums are float32 in registers and in memory alike, so cutting the inputs changes no bit.
    most = _FEW_ROWS_PART_BYTES // (2 * _input_bytes(op)) if rows <= _FEW_ROWS else _PART_INPUTS
    parts = 1 if rows <= TILE_ROWS else ceil_div(op.inputs, most)
    length = ceil_div(op.inputs, parts)
    if op.scales:  # integer sums become floats at fixed places
        length = ceil_div(length, SUM_PAIRS) * SUM_PAIRS
    for start in range(0, op.inputs, length):
        _multiply(op, panel, first, rows, start, min(length, op.inputs - start), scratch)
    _finish(op, panel, first, rows, scratch)


@kernel
def _input_bytes(op: Record) -> int:
    return int(STRIP * COLUMN_BYTES[op.item_size])


@kernel
def _multiply(
    op: Record, panel: int, first: int, rows: int, start: int, length: int, scratch: int
) -> None:
    """Add the products of `length` inputs to the sums in `scratch`."""
    input_bytes = _input_bytes(op)
    strip_bytes = op.inputs * input_bytes
    strips, passes = strips_at_once(rows), ceil_div(rows, TILE_ROWS)
    # Fetch the next part evenly over this one's passes, so that memory and arithmetic overlap.
    lead = length * input_bytes + (strip_bytes if start + length == op.inputs else 0)
    ahead_step = ceil_div(input_bytes, passes)
    for strip in range(0, 2, strips):
        weights = op.weights + (2 * panel + strip) * strip_bytes + start * input_bytes
        ahead = weights + (lead if passes > 1 else _NEAR_BYTES[strips - 1])
        row = 0
        while row < rows:
            height = tile_height(rows - row)
            multiply_packed(
                height,
                strips,
                op.item_size,
                floats(op.x, (first + row) * op.x_stride + start),
                op.x_stride,
                length,
                floats(scratch, row * PANEL + strip * STRIP),
                PANEL,
                start > 0,
                weights,
                strip_bytes,
                ahead,
                ahead_step,
            )
            ahead += ahead_step * length
            row += height


@kernel
def _scale(op: Record, panel: int, first: int, rows: int, scratch: int) -> None:
    columns = floats(op.scales, panel * PANEL)
    for row in range(rows):
        sums = floats(scratch, row * PANEL)
        factor = splat(floats(op.x, (first + row + 1) * op.x_stride - 1)[0])
        for column in range(0, PANEL, LANES):
            store(sums, column, load(sums, column) * (load(columns, column) * factor))


@kernel
def _finish(op: Record, panel: int, first: int, rows: int, scratch: int) -> None:
    if op.scales:
        _scale(op, panel, first, rows, scratch)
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
