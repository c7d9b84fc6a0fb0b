"""Operations on one row at a time: embedding, rotation angles and the norm."""

import math

import numpy as np

from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    arguments,
    batch_at,
    call_tile,
    ceil_div,
    floats,
    ints,
    kernel,
    longs,
    octets,
    record_at,
)
from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES, STRIP
from depthbatch.backends.cpu.vectors import ONE, ZERO, fma, lane_sum, load, splat
from depthbatch.weights.formats import UNIT

ROWWISE = arguments(
    "x x_stride weights long_weights item_size tile scales width add out stride", "scale epsilon"
)
rowwise_at = record_at(ROWWISE)

# Under this many rows, handing work to another thread costs more than doing it.
TASK_ROWS = 4


@kernel
def rowwise_tasks(op: Record) -> int:
    return ceil_div(batch_at(op.batch).rows, TASK_ROWS)


@kernel
def task_rows(op: Record, task: int) -> range:
    return range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, batch_at(op.batch).rows))


@kernel
def run_embed(op: Record, task: int) -> None:
    """Read a column of a packed matrix, so that a tied head needs no second copy."""
    for row in task_rows(op, task):
        strip, column = divmod(longs(batch_at(op.batch).tokens, row)[0], STRIP)
        out = floats(op.out, row * op.stride)
        if op.tile:
            token, place = strip * STRIP + column, op.out + 4 * row * op.stride
            call_tile(op.tile, op.weights, op.width // UNIT, token, 0, 0, place)
        elif op.item_size == 4:
            table = floats(op.weights, strip * op.width * STRIP + column)
            for i in range(op.width):
                out[i] = table[i * STRIP]
        elif op.item_size == 1:
            pairs = octets(op.weights, 2 * (strip * ceil_div(op.width, 2) * STRIP + column))
            scale = floats(op.scales, strip * STRIP + column)[0]
            for i in range(op.width):
                out[i] = np.float32(pairs[i // 2 * 2 * STRIP + i % 2]) * scale
        elif BFLOAT16_DOT:
            words = ints(op.weights, strip * ceil_div(op.width, 2) * STRIP + column)
            bits = ints(op.out, row * op.stride)
            for i in range(op.width):
                word = words[i // 2 * STRIP]
                bits[i] = word & -65536 if i % 2 else word << 16
        else:
            words = ints(op.weights, strip * op.width * LANES + column % LANES)
            bits = ints(op.out, row * op.stride)
            for i in range(op.width):
                bits[i] = words[i * LANES] << 16 if column < LANES else words[i * LANES] & -65536
        for i in range(op.width):
            out[i] *= op.scale


@kernel
def run_rotation(op: Record, task: int) -> None:
    half, batch = op.width // 2, batch_at(op.batch)
    for row in task_rows(op, task):
        position = np.float32(longs(batch.positions, row)[0])
        frequencies = floats(
            op.long_weights if longs(batch.long_context, row)[0] else op.weights, 0
        )
        out = floats(op.out, row * op.stride)
        for i in range(half):
            angle = position * frequencies[i]
            out[i], out[half + i] = math.cos(angle) * op.scale, math.sin(angle) * op.scale


@kernel
def run_norm(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        at = row * op.stride
        out = floats(op.out, at)
        normalize(floats(op.x, at), floats(op.weights, 0), op.width, op.epsilon, out)
        if op.add:
            add = floats(op.add, at)
            for i in range(op.width):
                out[i] += add[i]


@kernel
def normalize(x: Pointer, weight: Pointer, width: int, epsilon: float, out: Pointer) -> None:
    whole = width - width % LANES
    squares = splat(ZERO)
    for i in range(0, whole, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    total = lane_sum(squares)
    for i in range(whole, width):
        total += x[i] * x[i]
    scale = ONE / np.sqrt(total / np.float32(width) + epsilon)
    for i in range(width):
        out[i] = x[i] * scale * weight[i]
