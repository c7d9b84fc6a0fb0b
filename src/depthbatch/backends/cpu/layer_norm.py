"""What only encoders do to a row: learned positions, and the norm that takes the mean away."""

import numpy as np

from depthbatch.backends.cpu.jit import (
    Record,
    arguments,
    batch_at,
    floats,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.pairs import store_pairs
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import ONE, ZERO, fma, lane_sum, load, splat, store

LAYER_NORM = arguments("x weights bias width out stride paired paired_stride", "epsilon")
layer_norm_at = record_at(LAYER_NORM)


@kernel
def run_places(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        place = floats(op.weights, longs(batch_at(op.batch).places, row)[0] * op.width)
        x, out = floats(op.x, row * op.stride), floats(op.out, row * op.stride)
        for i in range(op.width):
            out[i] = x[i] + place[i]


@kernel
def run_layer_norm(op: Record, task: int) -> None:
    width, weights, bias = op.width, floats(op.weights, 0), floats(op.bias, 0)
    whole = width - width % LANES
    for row in task_rows(op, task):
        x, out = floats(op.x, row * op.stride), floats(op.out, row * op.stride)
        sums = squares = splat(ZERO)
        for i in range(0, whole, LANES):
            sums = sums + load(x, i)
        total = lane_sum(sums)
        for i in range(whole, width):
            total += x[i]
        mean = total / np.float32(width)
        for i in range(0, whole, LANES):
            centred = load(x, i) - splat(mean)
            squares = fma(centred, centred, squares)
        total = lane_sum(squares)
        for i in range(whole, width):
            total += (x[i] - mean) * (x[i] - mean)
        scale = ONE / np.sqrt(total / np.float32(width) + op.epsilon)
        paired = op.paired and op.paired + 4 * row * op.paired_stride
        for i in range(0, whole, LANES):
            y = fma((load(x, i) - splat(mean)) * splat(scale), load(weights, i), load(bias, i))
            store(out, i, y)
            if paired:
                store_pairs(paired, i, y)
        for i in range(whole, width):
            out[i] = (x[i] - mean) * scale * weights[i] + bias[i]
