"""Gated DeltaNet, token by token, so that a prompt cut anywhere gives the same bits.

A head's state is a matrix of [key, value], stored in panels of columns. Columns are independent, so
both passes over a panel find it in the first-level cache.
"""

import math
from typing import Any

import numpy as np

from depthbatch.backends.cpu.convolution import row_states
from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    arguments,
    batch_at,
    floats,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.rowwise import normalize
from depthbatch.backends.cpu.target import LANES, PANEL
from depthbatch.backends.cpu.vectors import ONE, ZERO, exp, fma, lane_sum, load, splat, store

DELTA = arguments(
    "x x_stride gates gates_stride z out stride states state_stride weights"
    " key_heads value_heads key_size value_size matrix_floats decay_rates decay_biases",
    "epsilon",
)
delta_at = record_at(DELTA)

_LENGTH_EPSILON = np.float32(1e-6)


def scratch_floats(key_size: int, value_size: int) -> int:
    return 2 * key_size + 2 * (value_size + PANEL)


@kernel
def delta_tasks(op: Record) -> int:
    return int(batch_at(op.batch).rows * op.value_heads)


@kernel
def run_delta(op: Record, task: int, scratch: int) -> None:
    """One head. The task of a sequence's first row does all of its rows, and the others nothing."""
    batch = batch_at(op.batch)
    head, row = divmod(task, batch.rows)
    planes = longs(batch.planes, 0)
    if row and planes[row] == planes[row - 1]:
        return
    plane = planes[row]
    while row < batch.rows and planes[row] == plane:
        _step(op, row, head, scratch)
        row += 1


@kernel
def _step(op: Record, row: int, head: int, scratch: int) -> None:
    size, at = op.key_size, row * op.x_stride
    key_head = head // (op.value_heads // op.key_heads)
    query, key = floats(scratch, 0), floats(scratch, size)
    value, result = floats(scratch, 2 * size), floats(scratch, 2 * size + op.value_size + PANEL)
    _to_length(floats(op.x, at + key_head * size), size, ONE / np.sqrt(np.float32(size)), query)
    _to_length(floats(op.x, at + (op.key_heads + key_head) * size), size, ONE, key)
    given = floats(op.x, at + 2 * op.key_heads * size + head * op.value_size)
    for i in range(op.value_size):
        value[i] = given[i]
    for i in range(op.value_size, op.value_size + PANEL):
        value[i] = ZERO

    gates = floats(op.gates, row * op.gates_stride + head)
    strength = ONE / (ONE + math.exp(-gates[0]))
    step = gates[op.value_heads] + floats(op.decay_biases, head)[0]
    softplus = max(step, ZERO) + math.log1p(math.exp(-abs(step)))
    decay = math.exp(floats(op.decay_rates, head)[0] * softplus)
    for column in range(0, op.value_size, PANEL):
        old, new = row_states(op, row, head * op.matrix_floats + column * size)
        _update_panel(old, new, query, key, size, value, result, column, strength, decay)

    normalize(result, floats(op.weights, 0), op.value_size, op.epsilon, result)
    at = row * op.stride + head * op.value_size
    z, out = floats(op.z, at), floats(op.out, at)
    for i in range(op.value_size):
        value[i] = z[i]
    for i in range(0, op.value_size, LANES):
        store(value, i, load(value, i) / (splat(ONE) + exp(splat(ZERO) - load(value, i))))
    for i in range(op.value_size):
        out[i] = result[i] * value[i]


@kernel
def _to_length(x: Pointer, size: int, length: Any, out: Pointer) -> None:
    whole, squares = size - size % LANES, splat(ZERO)
    for i in range(0, whole, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    total = lane_sum(squares)
    for i in range(whole, size):
        total += x[i] * x[i]
    factor = length / np.sqrt(total + _LENGTH_EPSILON)
    for i in range(size):
        out[i] = x[i] * factor


@kernel
def _update_panel(
    old: Pointer, new: Pointer, query: Pointer, key: Pointer, size: int,
    value: Pointer, result: Pointer, column: int, strength: Any, decay: Any,
) -> None:  # fmt: skip
    """`new = decay * old + key * strength * (value - decay * key @ old)`, and `query @ new`."""
    a = b = c = d = splat(ZERO)
    for i in range(size):
        k, at = splat(key[i]), i * PANEL
        a, b = fma(k, load(old, at), a), fma(k, load(old, at + LANES), b)
        c, d = fma(k, load(old, at + 2 * LANES), c), fma(k, load(old, at + 3 * LANES), d)
    fade, rate = splat(decay), splat(strength)
    fix_a = (load(value, column) - fade * a) * rate
    fix_b = (load(value, column + LANES) - fade * b) * rate
    fix_c = (load(value, column + 2 * LANES) - fade * c) * rate
    fix_d = (load(value, column + 3 * LANES) - fade * d) * rate
    a = b = c = d = splat(ZERO)
    for i in range(size):
        k, q, at = splat(key[i]), splat(query[i]), i * PANEL
        a = fma(q, _write(old, new, at, fade, k, fix_a), a)
        b = fma(q, _write(old, new, at + LANES, fade, k, fix_b), b)
        c = fma(q, _write(old, new, at + 2 * LANES, fade, k, fix_c), c)
        d = fma(q, _write(old, new, at + 3 * LANES, fade, k, fix_d), d)
    store(result, column, a)
    store(result, column + LANES, b)
    store(result, column + 2 * LANES, c)
    store(result, column + 3 * LANES, d)


@kernel
def _write(old: Pointer, new: Pointer, at: int, fade: Any, key: Any, fix: Any) -> Any:
    state = fma(key, fix, load(old, at) * fade)
    store(new, at, state)
    return state
