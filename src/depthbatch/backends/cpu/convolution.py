"""A short convolution over time, token by token, with its last inputs in the recurrent state."""

from depthbatch.backends.cpu.activations import ACTIVATION_FLOATS, activate
from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import ZERO, load, store

CONVOLUTION = arguments(
    "x x_stride extra extra_stride run out stride states state_stride width taps weights"
    " activation",
    ACTIVATION_FLOATS,
)
convolution_at = record_at(CONVOLUTION)

_TASK_CHANNELS = 512


@kernel
def row_states(op: Record, row: int, offset: int) -> tuple[Pointer, Pointer]:
    """The one that a row reads, and the one that it writes."""
    batch = batch_at(op.batch)
    source, target = longs(batch.sources, row)[0], longs(batch.targets, row)[0]
    return (
        floats(op.states, source * op.state_stride + offset),
        floats(op.states, target * op.state_stride + offset),
    )


@kernel
def convolution_tasks(op: Record) -> int:
    return ceil_div(op.width, _TASK_CHANNELS)


@kernel
def run_convolution(op: Record, task: int) -> None:
    """Some channels of all rows, in order."""
    first = task * _TASK_CHANNELS
    count = min(_TASK_CHANNELS, op.width - first)
    for row in range(batch_at(op.batch).rows):
        x, out = floats(op.x, row * op.x_stride + first), floats(op.out, row * op.stride + first)
        for i in range(count):
            out[i] = ZERO
        for tap in range(op.taps):
            weights = floats(op.weights, tap * op.width + first)
            earlier = row_states(op, row, tap * op.width + first)[0] if tap + 1 < op.taps else x
            for i in range(count):
                out[i] += weights[i] * earlier[i]
            if op.extra:
                extra = floats(op.extra, row * op.extra_stride + op.taps - 1 - tap)
                for run in range(first // op.run, ceil_div(first + count, op.run)):
                    start = run * op.run - first
                    for i in range(max(start, 0), min(start + op.run, count)):
                        out[i] += extra[run * op.taps] * earlier[i]
            if tap:
                kept = row_states(op, row, (tap - 1) * op.width + first)[1]
                for i in range(count):
                    kept[i] = earlier[i]
        for i in range(0, count, LANES):
            store(out, i, activate(op, load(out, i)))
