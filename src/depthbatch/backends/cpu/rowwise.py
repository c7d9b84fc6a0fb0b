"""Operations on one row at a time: embedding, rotation angles and norms."""

import math
from typing import Any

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
    shorts,
)
from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES, STRIP
from depthbatch.backends.cpu.vectors import ONE, ZERO, fma, lane_sum, load, splat
from depthbatch.weights.formats import UNIT

ROWWISE = arguments(
    "x x_stride weights long_weights item_size tile scales size width add out stride",
    "scale epsilon growth floor",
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
def row_pieces(op: Record, most: int) -> int:
    """Into how many tasks each row is cut, if the rows are too few for the threads."""
    return int(max(1, min(most, op.threads // rowwise_tasks(op))))


@kernel
def task_piece(op: Record, task: int, most: int, items: int) -> tuple[range, range]:
    """Its rows, and its share of the `items` of each."""
    pieces = row_pieces(op, most)
    index, piece = divmod(task, pieces)
    return task_rows(op, index), range(items * piece // pieces, items * (piece + 1) // pieces)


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
        elif op.scales:
            first = 2 * (strip * ceil_div(op.width, 2) * STRIP + column)
            scale = floats(op.scales, strip * STRIP + column)[0]
            narrow, wide = octets(op.weights, 0), shorts(op.weights, 0)
            for i in range(op.width):
                at = first + i // 2 * 2 * STRIP + i % 2
                out[i] = np.float32(narrow[at] if op.item_size == 1 else wide[at]) * scale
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
def run_past_first_loop(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        floats(op.out, row * op.stride)[0] = (
            ONE if longs(batch_at(op.batch).loops, row)[0] else ZERO
        )


@kernel
def run_clip(op: Record, task: int) -> None:
    """`scale` is the greatest length."""
    for row in task_rows(op, task):
        length = np.float32(longs(batch_at(op.batch).positions, row)[0] + 1)
        growth = ONE + op.growth * np.log(max(ONE, length / op.floor))
        for at in range(row * op.stride, row * op.stride + op.width, op.size):
            x, out = floats(op.x, at), floats(op.out, at)
            scale = min(ONE, op.scale / (np.sqrt(dot(x, x, op.size)) + op.epsilon)) * growth
            for i in range(op.size):
                out[i] = x[i] * scale


@kernel
def normalize(x: Pointer, weight: Pointer, width: int, epsilon: float, out: Pointer) -> None:
    scale = ONE / np.sqrt(dot(x, x, width) / np.float32(width) + epsilon)
    for i in range(width):
        out[i] = x[i] * scale * weight[i]


@kernel
def norm_and_rotate(op: Record, row: int, x: Pointer, norm: int, half: int) -> None:
    """A head of an attention's row, in place. With no `norm`, it is only rotated."""
    if norm:
        normalize(x, floats(norm, 0), op.size, op.epsilon, x)
    turn = floats(op.rotation, row * op.rotation_stride)
    for i in range(half):
        a, b, cos, sin = x[i], x[half + i], turn[i], turn[half + i]
        x[i], x[half + i] = a * cos - b * sin, b * cos + a * sin


@kernel
def dot(x: Pointer, y: Pointer, width: int) -> Any:
    whole = width - width % LANES
    sums = splat(ZERO)
    for i in range(0, whole, LANES):
        sums = fma(load(x, i), load(y, i), sums)
    total = lane_sum(sums)
    for i in range(whole, width):
        total += x[i] * y[i]
    return total
