"""Rounds activations to the integers that quantized weights are multiplied by."""

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.integers import LARGEST_INPUT, measure, store_shorts, with_fault
from depthbatch.backends.cpu.jit import (
    I8,
    INT,
    VOID,
    Pointer,
    Record,
    arguments,
    batch_at,
    floats,
    instruction,
    ints,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.quantized import LARGEST_BYTE
from depthbatch.backends.cpu.rowwise import row_pieces, rowwise_tasks, task_piece
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import (
    VECTOR,
    ZERO,
    emit_store_rounded,
    lane_sum,
    load,
    rounded,
    splat,
)
from depthbatch.weights.formats import UNIT

# With `orders`, the inputs are taken in that order. Experts have one each, `order_stride` apart.
NARROWING = arguments("x x_stride width bits orders order_stride out stride threads")
narrowing_at = record_at(NARROWING)

_LEAST_PIECE = 2048  # inputs: fewer take less time than waking another thread


@instruction(VOID, INT, VECTOR)
def store_bytes(b: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    emit_store_rounded(b, address, x, I8)


@kernel
def narrowing_tasks(op: Record) -> int:
    return rowwise_tasks(op) * row_pieces(op, op.width // _LEAST_PIECE)


@kernel
def run_narrowing(op: Record, task: int, scratch: int) -> None:
    rows, units = task_piece(op, task, op.width // _LEAST_PIECE, op.width // UNIT)
    for row in rows:
        for unit in units:
            x = floats(op.x, row * op.x_stride + unit * UNIT)
            if op.orders:
                first = longs(batch_at(op.batch).planes, row)[0] * op.order_stride + unit * UNIT
                x = floats(scratch, 0)
                for i in range(UNIT):
                    x[i] = floats(op.x, row * op.x_stride)[ints(op.orders, first)[i]]
            _narrow(x, op.bits, op.out + 4 * (row * op.stride + unit * (op.bits + 4)))


@kernel
def _narrow(x: Pointer, bits: int, out: int) -> None:
    peak, squares = measure(x, UNIT)
    scale = peak / (np.float32(LARGEST_BYTE) if bits == 8 else LARGEST_INPUT)
    factor, low, high = splat(np.float32(1) / scale), splat(ZERO), splat(ZERO)
    for i in range(0, UNIT, LANES):
        values = rounded(load(x, i) * factor)
        if i < UNIT // 2:
            low = low + values
        else:
            high = high + values
        if bits == 8:
            store_bytes(out + i, values)
        else:
            store_shorts(out + 2 * i, values)
    numbers = floats(out, bits)
    numbers[2], numbers[3] = lane_sum(low) * scale, lane_sum(high) * scale
    numbers[1] = numbers[2] + numbers[3]
    numbers[0] = with_fault(scale, squares)
