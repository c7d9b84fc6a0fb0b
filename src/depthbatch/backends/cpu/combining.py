"""Operations that make one value of several: end to end, or as a weighted mean."""

import math

from depthbatch.backends.cpu.jit import Record, arguments, floats, kernel, longs, record_at
from depthbatch.backends.cpu.rowwise import dot, task_rows
from depthbatch.backends.cpu.vectors import INFINITY, ZERO

# `parts`, `widths` and `strides` are arrays of `count`.
COMBINING = arguments("parts widths strides count query width out stride")
combining_at = record_at(COMBINING)


@kernel
def run_concat(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        at = row * op.stride
        for part in range(op.count):
            x = floats(longs(op.parts, part)[0], row * longs(op.strides, part)[0])
            out, width = floats(op.out, at), longs(op.widths, part)[0]
            for i in range(width):
                out[i] = x[i]
            at += width


@kernel
def run_blend(op: Record, task: int, scratch: int) -> None:
    weights, parts = floats(scratch, 0), longs(op.parts, 0)
    for row in task_rows(op, task):
        at, peak, total = row * op.stride, -INFINITY, ZERO
        for part in range(op.count):
            weights[part] = dot(floats(parts[part], at), floats(op.query, 0), op.width)
            peak = max(peak, weights[part])
        for part in range(op.count):
            weights[part] = math.exp(weights[part] - peak)
            total += weights[part]
        out = floats(op.out, at)
        for i in range(op.width):
            out[i] = ZERO
        for part in range(op.count):
            x, weight = floats(parts[part], at), weights[part] / total
            for i in range(op.width):
                out[i] += weight * x[i]
