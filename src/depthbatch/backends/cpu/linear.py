"""Matrix products, with bias, residual and gated activation fused in."""

from typing import Any

from depthbatch.backends.cpu.activations import ACTIVATION_FLOATS, activate, apply_gate
from depthbatch.backends.cpu.integers import SPAN_PAIRS
from depthbatch.backends.cpu.jit import (
    Record,
    arguments,
    batch_at,
    call_tile,
    ceil_div,
    floats,
    kernel,
    least_tasks,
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
from depthbatch.backends.cpu.vectors import (
    CACHE_LINE,
    NEAR_BYTES,
    ONE,
    ZERO,
    fma,
    load,
    prefetch,
    splat,
    store,
)

# `matrices` points at one `MATRIX`. For experts it points at many, and the batch names them.
# Quantized weights come with a `tile`, and their `inputs` count units. With `in_pairs`, the
# results are written in the form that the next product takes.
LINEAR = arguments(
    "x x_stride inputs matrices of_experts type tile twin_tile panel_bytes panels threads"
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
_PANEL_NEAR_BYTES = 1024 if LANES == 16 else NEAR_BYTES  # for a lone pass over two strips
SCRATCH_FLOATS = BLOCK_ROWS * PANEL


@kernel
def _blocks(op: Record) -> int:
    """Of rows. They are made smaller if a small matrix has too few panels for the threads."""
    batch = batch_at(op.batch)
    if op.of_experts:
        return int(longs(batch.groups, 0)[0])
    wanted = min(ceil_div(least_tasks(op.threads), op.panels), ceil_div(batch.rows, TILE_ROWS))
    return max(ceil_div(batch.rows, BLOCK_ROWS), wanted)


@kernel
def _block_tasks(op: Record, blocks: int) -> int:
    """One for each panel, but single rows take two panels at once, as evenly as threads allow."""
    if batch_at(op.batch).rows > blocks or op.panels * blocks < 4 * least_tasks(op.threads):
        return int(op.panels)
    sharers = ceil_div(op.threads, blocks)
    return int(ceil_div(op.panels, 2 * sharers) * sharers)


@kernel
def linear_tasks(op: Record) -> int:
    blocks = _blocks(op)
    return blocks * _block_tasks(op, blocks)


@kernel
def run_linear(op: Record, task: int, scratch: int) -> None:
    batch, blocks, matrix = batch_at(op.batch), _blocks(op), _matrix_at(op.matrices)
    tasks = _block_tasks(op, blocks)
    block, index = divmod(task, tasks)
    if op.of_experts:
        bounds = longs(batch.groups, 1 + 3 * block)
        first, rows = bounds[0], bounds[1]
        matrix = _matrix_at(op.matrices + bounds[2] * _MATRIX_BYTES)
    else:
        size = TILE_ROWS * ceil_div(batch.rows, blocks * TILE_ROWS)
        first, rows = block * size, min(size, batch.rows - block * size)
    if rows <= 0:
        return
    start, end = ceil_div(index * op.panels, tasks), ceil_div((index + 1) * op.panels, tasks)
    if end - start == 2:
        _run_twins(op, matrix, first, start, scratch)
    elif op.tile:
        weights, x = matrix.weights + start * op.panel_bytes, op.x + 4 * first * op.x_stride
        call_tile(op.tile, weights, op.inputs, x, op.x_stride, rows, scratch)
    else:
        _run_panel(op, matrix, first, rows, start, scratch)
    for panel in range(start, end):
        _finish(op, matrix, panel, first, rows, scratch + 4 * PANEL * (panel - start))


@kernel
def _run_twins(op: Record, matrix: Record, row: int, panel: int, scratch: int) -> None:
    """Two panels for a single row: memory serves a core faster in four streams than in two."""
    weights, strip_bytes = matrix.weights + panel * op.panel_bytes, op.panel_bytes // 2
    for strip in range(4, 8):  # so that this thread's next task doesn't begin with a wait
        for line in range(0, NEAR_BYTES, CACHE_LINE):
            prefetch(weights + strip * strip_bytes + line)
    if op.tile:
        call_tile(op.twin_tile, weights, op.inputs, op.x + 4 * row * op.x_stride, 0, 1, scratch)
    else:
        multiply_row(
            op.type, floats(op.x, row * op.x_stride), op.inputs, floats(scratch, 0),
            weights, strip_bytes, weights + NEAR_BYTES, _input_bytes(op),
        )  # fmt: skip


@kernel
def _run_panel(op: Record, matrix: Record, first: int, rows: int, panel: int, scratch: int) -> None:
    """One panel for one block of rows, a part of the inputs at a time.

    Sums are float32 in registers and in memory alike, so cutting the inputs changes no bit.
    """
    input_bytes, strips = _input_bytes(op), strips_at_once(rows)
    passes = 2 // strips * ceil_div(rows, TILE_ROWS)
    most = _FEW_ROWS_PART_BYTES // (2 * input_bytes) if rows <= _FEW_ROWS else _PART_INPUTS
    size = op.inputs if passes == 1 else op.inputs // ceil_div(op.inputs, most)
    if matrix.scales:  # integer sums become floats at fixed places
        size = ceil_div(size, SPAN_PAIRS) * SPAN_PAIRS
    start = 0
    while start < op.inputs:
        length = _part_length(op, start, size)
        weights = matrix.weights + panel * op.panel_bytes + start * input_bytes
        ahead, ahead_step = weights + _PANEL_NEAR_BYTES, input_bytes
        if passes > 1:
            # Fetch the next part evenly over this one's passes, so memory and arithmetic overlap.
            is_last = start + length == op.inputs
            ahead = weights + length * input_bytes + is_last * op.panel_bytes // 2
            next_length = _part_length(op, 0 if is_last else start + length, size)
            ahead_step = ceil_div(next_length * input_bytes, length * passes)
        word = start + start // SPAN_PAIRS if matrix.scales else start  # each span has its scale
        for strip in range(0, 2, strips):
            row = 0
            while row < rows:
                height = tile_height(rows - row)
                multiply_packed(
                    height, strips, op.type, floats(op.x, (first + row) * op.x_stride + word),
                    op.x_stride, length, floats(scratch, row * PANEL + strip * STRIP), PANEL,
                    start > 0, weights + strip * op.panel_bytes // 2, op.panel_bytes // 2,
                    ahead, ahead_step,
                )  # fmt: skip
                ahead += ahead_step * length
                row += height
        start += length


@kernel
def _part_length(op: Record, start: int, size: int) -> int:
    """The last part takes a short remainder too, which alone could not fetch a whole part."""
    return size if op.inputs - start >= size * 3 // 2 else int(op.inputs - start)


@kernel
def _input_bytes(op: Record) -> int:
    return int(STRIP * COLUMN_BYTES[op.type])


@kernel
def _column_factors(matrix: Record, column: int) -> tuple[Any, Any, Any]:
    scale = load(floats(matrix.scales, 0), column) if matrix.scales else splat(ONE)
    bias = load(floats(matrix.bias, 0), column) if matrix.bias else splat(ZERO)
    return scale, bias, load(floats(matrix.gain, 0), column) if matrix.gain else splat(ONE)


@kernel
def _finish(op: Record, matrix: Record, panel: int, first: int, rows: int, scratch: int) -> None:
    """From sums to results. Products can be short, so little is read in the inner loop."""
    out, add, stride, gated, in_pairs = op.out, op.add, op.out_stride, op.gated, op.in_pairs
    step = STRIP if gated else LANES
    column = op.first_output + panel * (STRIP if gated else PANEL)
    for i in range(0, PANEL, step):
        scale, bias, gain = _column_factors(matrix, panel * PANEL + i)
        up_scale, up_bias, up_gain = _column_factors(matrix, panel * PANEL + i + step - LANES)
        for row in range(rows):
            sums, at = floats(scratch, row * PANEL + i), (first + row) * stride
            y = fma(load(sums, 0), scale, bias) * gain
            if gated:
                y = apply_gate(op, y, fma(load(sums, LANES), up_scale, up_bias) * up_gain)
            else:
                y = activate(op, y)
            if add:
                y = y + load(floats(add, at), column)
            if in_pairs:
                store_pairs(out + 4 * at, column, y)
            else:
                store(floats(out, at), column, y)
        column += LANES
