"""Rounds activations to the integers that quantized weights are multiplied by."""

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.integers import LARGEST_INPUT, measure, store_shorts, with_fault
from depthbatch.backends.cpu.jit import (
    I8,
    INT,
    VOID,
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
from depthbatch.backends.cpu.rowwise import task_rows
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
NARROWING = arguments("x x_stride width bits orders order_stride out stride")
narrowing_at = record_at(NARROWING)


@instruction(VOID, INT, VECTOR)
def store_bytes(b: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    emit_store_rounded(b, address, x, I8)


@kernel
def run_narrowing(op: Record, task: int, scratch: int) -> None:
    largest = np.float32(LARGEST_BYTE) if op.bits == 8 else LARGEST_INPUT
    for row in task_rows(op, task):
        x, out = floats(op.x, row * op.x_stride), op.out + 4 * row * op.stride
        if op.orders:
            order = ints(op.orders, longs(batch_at(op.batch).planes, row)[0] * op.order_stride)
            ordered = floats(scratch, 0)
            for i in range(op.width):
                ordered[i] = x[order[i]]
            x = ordered
        for first in range(0, op.width, UNIT):
            peak, squares = measure(x, first, first + UNIT)
            scale = peak / largest
            factor, low, high = splat(np.float32(1) / scale), splat(ZERO), splat(ZERO)
            for i in range(0, UNIT, LANES):
                values = rounded(load(x, first + i) * factor)
                if i < UNIT // 2:
                    low = low + values
                else:
                    high = high + values
                if op.bits == 8:
                    store_bytes(out + i, values)
                else:
                    store_shorts(out + 2 * i, values)
            numbers = floats(out, op.bits)
            numbers[2], numbers[3] = lane_sum(low) * scale, lane_sum(high) * scale
            numbers[1] = numbers[2] + numbers[3]
            numbers[0] = with_fault(scale, squares)
            out += 4 * (op.bits + 4)
