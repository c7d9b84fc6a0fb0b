"""Matrix products, with bias, residual and gated activation fused in."""

from depthbatch.backends.cpu.activations import ACTIVATION_FLOATS, GELU, activate, apply_gate
from depthbatch.backends.cpu.integers import SUM_PAIRS
from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    arguments,
    batch_at,
    call_tile,
    ceil_div,
    floats,
    kernel,
    longs,
    record_at,
    record_type,
)
from depthbatch.backends.cpu.pairs import store_pairs
from depthbatch.backends.cpu.target import LANES, PANEL, STRIP, TILE_ROWS
from depthbatch.backends.cpu.tiles import (
    COLUMN_BYTES,
    multiply_packed,
    multiply_row,
    strips_at_once,
    tile_height,
)
from depthbatch.backends.cpu.vectors import gelu, load, splat, store

# `matrices` points at one `MATRIX`. For experts it points at many, and the batch names them.
# Quantized weights come with a `tile`, and their `inputs` count units. With `in_pairs`, the
# results are written in the form that the next product takes.
LINEAR = arguments(
    "x x_stride inputs matrices of_experts item_size tile panel_bytes panels twins"
    " add out out_stride first_output activation gated in_pairs",
    ACTIVATION_FLOATS,
)
MATRIX = record_type("weights scales bias gain")
linear_at, _matrix_at, _MATRIX_BYTES = record_at(LINEAR), record_at(MATRIX), MATRIX.itemsize

# A task's rows stay in the second-level cache while the panels pass by.
BLOCK_ROWS = 8 * TILE_ROWS
_PART_INPUTS = 1024  # so that a part's weights stay close at hand between passes
_FEW_ROWS = 4 * TILE_ROWS
_FEW_ROWS_PART_BYTES = 16 << 10  # memory is then the limit, and short parts keep it evenly busy
_NEAR_BYTES = 8192, 1024  # how far ahead a lone pass prefetches, reading one strip or two
_TWIN_NEAR_BYTES = 384  # and reading four
_LEAST_TWINS = 4  # for each thread, or twinning would leave some idle
SCRATCH_FLOATS = BLOCK_ROWS * PANEL


def count_twins(panels: int, blocks: int, threads: int) -> int:
    """How many of a block's tasks take two panels each, when every block has a single row."""
    return panels // 2 if panels // 2 * blocks >= _LEAST_TWINS * threads else 0


@kernel
def _blocks(op: Record) -> int:
    batch = batch_at(op.batch)
    return int(longs(batch.groups, 0)[0] if op.of_experts else ceil_div(batch.rows, BLOCK_ROWS))


@kernel
def _twins(op: Record) -> int:
    return int(op.twins) if batch_at(op.batch).rows == _blocks(op) else 0


@kernel
def linear_tasks(op: Record) -> int:
    return int(_blocks(op) * (op.panels - _twins(op)))


@kernel
def run_linear(op: Record, task: int, scratch: int) -> None:
    batch, twins, matrix = batch_at(op.batch), _twins(op), _matrix_at(op.matrices)
    block, index = divmod(task, op.panels - twins)
    if op.of_experts:
        bounds = longs(batch.groups, 1 + 3 * block)
        first, rows = bounds[0], bounds[1]
        matrix = _matrix_at(op.matrices + bounds[2] * _MATRIX_BYTES)
    else:
        size = TILE_ROWS * ceil_div(batch.rows, _blocks(op) * TILE_ROWS)
        first, rows = block * size, min(size, batch.rows - block * size)
    if index < twins:
        _run_twins(op, matrix, first, 2 * index, scratch)
    elif rows > 0 and op.tile:
        weights, x = matrix.weights + index * op.panel_bytes, op.x + 4 * first * op.x_stride
        call_tile(op.tile, weights, op.inputs, x, op.x_stride, rows, scratch)
        _finish(op, matrix, index, first, rows, scratch)
    elif rows > 0:
        _run_panel(op, matrix, first, rows, index + twins, scratch)


@kernel
def _run_twins(op: Record, matrix: Record, row: int, panel: int, scratch: int) -> None:
    """Two panels for a single row: memory serves a core faster in four streams than in two."""
    input_bytes = _input_bytes(op)
    strip_bytes = op.inputs * input_bytes
    weights = matrix.weights + 2 * panel * strip_bytes
    multiply_row(
        op.item_size, floats(op.x, row * op.x_stride), op.inputs, floats(scratch, 0),
        weights, strip_bytes, weights + _TWIN_NEAR_BYTES, input_bytes,
    )  # fmt: skip
    for index in range(2):
        _finish(op, matrix, panel + index, row, 1, scratch + 4 * PANEL * index)


@kernel
def _run_panel(op: Record, matrix: Record, first: int, rows: int, panel: int, scratch: int) -> None:
    """One panel of columns for one block of rows."""
    # Sums are float32 in registers and in memory alike, so cutting the inputs changes no bit.
    most = _FEW_ROWS_PART_BYTES // (2 * _input_bytes(op)) if rows <= _FEW_ROWS else _PART_INPUTS
    parts = 1 if rows <= TILE_ROWS else ceil_div(op.inputs, most)
    length = ceil_div(op.inputs, parts)
    if matrix.scales:  # integer sums become floats at fixed places
        length = ceil_div(length, SUM_PAIRS) * SUM_PAIRS
    for start in range(0, op.inputs, length):
        _multiply(op, matrix, panel, first, rows, start, min(length, op.inputs - start), scratch)
    _finish(op, matrix, panel, first, rows, scratch)


@kernel
def _input_bytes(op: Record) -> int:
    return int(STRIP * COLUMN_BYTES[op.item_size])


@kernel
def _multiply(
    op: Record, matrix: Record, panel: int, first: int, rows: int, start: int, length: int,
    scratch: int,
) -> None:  # fmt: skip
    """Add the products of `length` inputs to the sums in `scratch`."""
    input_bytes = _input_bytes(op)
    strip_bytes = op.inputs * input_bytes
    strips, passes = strips_at_once(rows), ceil_div(rows, TILE_ROWS)
    # Fetch the next part evenly over this one's passes, so that memory and arithmetic overlap.
    lead = length * input_bytes + (strip_bytes if start + length == op.inputs else 0)
    ahead_step = ceil_div(input_bytes, passes)
    for strip in range(0, 2, strips):
        weights = matrix.weights + (2 * panel + strip) * strip_bytes + start * input_bytes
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
def _finish(op: Record, matrix: Record, panel: int, first: int, rows: int, scratch: int) -> None:
    is_plain = not (matrix.scales or matrix.gain or op.gated)
    if is_plain and matrix.bias and (not op.activation or op.activation == GELU):
        _finish_with_bias(op, floats(matrix.bias, panel * PANEL), panel, first, rows, scratch)
        return
    width = STRIP if op.gated else PANEL
    for row in range(rows):
        sums = floats(scratch, row * PANEL)
        if matrix.scales:
            factor = splat(floats(op.x, (first + row + 1) * op.x_stride - 1)[0])
            for i in range(0, PANEL, LANES):
                scales = load(floats(matrix.scales, panel * PANEL), i)
                store(sums, i, load(sums, i) * (scales * factor))
        if matrix.bias:
            for i in range(0, PANEL, LANES):
                store(sums, i, load(sums, i) + load(floats(matrix.bias, panel * PANEL), i))
        if matrix.gain:
            for i in range(0, PANEL, LANES):
                store(sums, i, load(sums, i) * load(floats(matrix.gain, panel * PANEL), i))
        at = (first + row) * op.out_stride + op.first_output + panel * width
        for column in range(0, width, LANES):
            if op.gated:
                y = apply_gate(op, load(sums, 2 * column), load(sums, 2 * column + LANES))
            else:
                y = activate(op, load(sums, column))
            if op.add:
                y = y + load(floats(op.add, at), column)
            if op.in_pairs:
                store_pairs(op.out + 4 * (first + row) * op.out_stride, panel * PANEL + column, y)
            else:
                store(floats(op.out, at), column, y)


@kernel
def _finish_with_bias(
    op: Record, bias: Pointer, panel: int, first: int, rows: int, scratch: int
) -> None:
    """An encoder's usual case. Its products are short, so reading `op` in the loop would show."""
    out, add, stride, column = op.out, op.add, op.out_stride, op.first_output + panel * PANEL
    is_gelu, in_pairs = op.activation == GELU, op.in_pairs
    for row in range(rows):
        at = (first + row) * stride
        for i in range(0, PANEL, LANES):
            y = load(floats(scratch, row * PANEL), i) + load(bias, i)
            if is_gelu:
                y = gelu(y)
            if add:
                y = y + load(floats(add, at), column + i)
            if in_pairs:
                store_pairs(out + 4 * at, column + i, y)
            else:
                store(floats(out, at), column + i, y)
