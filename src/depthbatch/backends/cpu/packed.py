"""Attention within whole sequences that lie end to end in a batch, with no cache.

Every cut below is counted from a sequence's own first row, so its bits never depend on the batch.
"""

import numpy as np

from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    ints,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.pairs import in_pairs, store_pairs
from depthbatch.backends.cpu.rowwise import norm_and_rotate
from depthbatch.backends.cpu.target import LANES, STRIP, TILE_ROWS
from depthbatch.backends.cpu.tiles import multiply_packed, strips_at_once, tile_height
from depthbatch.backends.cpu.vectors import (
    INFINITY,
    ONE,
    ZERO,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_bfloat16,
    where_less,
)
from depthbatch.core.arrays import Floats

# `item_size` is 2 if products are made on pairs of bfloat16, and else 4.
PACKED = arguments(
    "qkv qkv_stride rotation rotation_stride pairs out out_stride paired paired_stride"
    " query_norm key_norm query_heads heads size padded_size item_size causal biases reach",
    "epsilon scale",
)
packed_at = record_at(PACKED)

_KEYS = 256  # in a block; part of the arithmetic, so changing it changes the last bits
_TASK_ROWS = 258  # each task packs its keys anew, so it should have many queries


def scratch_floats(padded_size: int, queries_per_key: int) -> int:
    queries = _TASK_ROWS * queries_per_key
    blocks = (2 * _KEYS + 2) * padded_size + TILE_ROWS * _KEYS + LANES
    return blocks + queries * (2 * padded_size + 2)


def lay_biases(biases: Floats) -> Floats:
    """Kernels read whole vectors, which may reach past the last distance."""
    return np.pad(biases.ravel(), (0, LANES))


@kernel
def run_cutting(op: Record) -> None:
    """Write the count of runs of queries, then each one's first row and its sequence's end."""
    batch = batch_at(op.batch)
    positions, groups = longs(batch.positions, 0), longs(batch.groups, 0)
    count = first = 0
    for end in range(1, batch.rows + 1):
        if end == batch.rows or positions[end] == 0:
            for row in range(first, end, _TASK_ROWS):
                groups[1 + 2 * count], groups[2 + 2 * count] = row, end
                count += 1
            first = end
    groups[0] = count


@kernel
def packed_tasks(op: Record) -> int:
    return int(longs(batch_at(op.batch).groups, 0)[0] * op.heads)


@kernel
def run_packed(op: Record, task: int, scratch: int) -> None:
    """One run of rows with the query heads of one key head."""
    batch = batch_at(op.batch)
    group, head = divmod(task, op.heads)
    bounds = longs(batch.groups, 1 + 2 * group)
    first, rows = bounds[0], min(_TASK_ROWS, bounds[1] - bounds[0])
    position = longs(batch.positions, first)[0]
    length = position + (rows if op.causal else bounds[1] - first)
    shared, size = op.query_heads // op.heads, op.padded_size

    keys, values, spare = scratch, scratch + 4 * _KEYS * size, scratch + 8 * _KEYS * size
    scores = spare + 8 * size
    queries = scores + 4 * (TILE_ROWS * _KEYS + LANES)
    sums = queries + 4 * rows * shared * size
    state = sums + 4 * rows * shared * size  # each query's peak, and the sum of its weights
    for lane in range(LANES):
        floats(scores, TILE_ROWS * _KEYS)[lane] = lane

    for index in range(shared):
        for row in range(rows):
            x = _head(op, first + row, head * shared + index, op.query_norm, True, spare)
            _store_operand(op, x, op.scale, queries + 4 * (index * rows + row) * size)
    for start in range(0, length, _KEYS):
        count = min(_KEYS, length - start)
        _pack_keys(op, first - position + start, count, op.query_heads + head, keys, spare)
        value_head = op.query_heads + op.heads + head
        _pack_values(op, first - position + start, count, value_head, values, spare)
        for index in range(shared):
            row = max(0, start - position) if op.causal else 0
            while row < rows:
                height, query = tile_height(rows - row), index * rows + row
                offset = position + row - start  # of the tile's first query, from the first key
                seen = min(count, offset + height) if op.causal else count
                own = sums + 4 * query * size
                _multiply(op, height, queries + 4 * query * size, size, size, keys, size, seen,
                          scores, _KEYS, False)  # fmt: skip
                if op.biases:
                    _add_biases(op, head * shared + index, offset, height, seen, scores)
                _soften(op, height, seen, offset, start > 0, scores, state + 8 * query, own)
                _multiply(op, height, scores, _KEYS, seen, values, _KEYS, size, own, size,
                          start > 0)  # fmt: skip
                row += height
    for index in range(shared):
        for row in range(rows):
            query = index * rows + row
            inverse = ONE / floats(state, 2 * query)[1]
            _write(op, first + row, head * shared + index, floats(sums, query * size), inverse)


@kernel
def _head(op: Record, row: int, head: int, norm: int, turns: bool, spare: int) -> Pointer:
    """Normed, rotated and padded with zeros. If that changes it, the result is in `spare`."""
    x, half = floats(op.qkv, row * op.qkv_stride + head * op.size), op.pairs * turns
    if op.size == op.padded_size and not norm and not half:
        return x
    return _changed_head(op, row, x, norm, half, floats(spare, 0))


@kernel
def _changed_head(op: Record, row: int, x: Pointer, norm: int, half: int, y: Pointer) -> Pointer:
    for i in range(op.padded_size):
        y[i] = x[i] if i < op.size else ZERO
    norm_and_rotate(op, row, y, norm, half)
    return y


@kernel
def _store_operand(op: Record, x: Pointer, scale: np.float32, place: int) -> None:
    paired, factor = in_pairs(op.item_size), splat(scale)
    for i in range(0, op.padded_size, STRIP):
        low, high = load(x, i) * factor, load(x, i + LANES) * factor
        if paired:
            store_bfloat16(place + 2 * i, low, high)
        else:
            store(floats(place, 0), i, low)
            store(floats(place, 0), i + LANES, high)


@kernel
def _words(op: Record, inputs: int) -> int:
    return (inputs + 1) // 2 if in_pairs(op.item_size) else inputs


@kernel
def _pack_keys(op: Record, first: int, count: int, head: int, keys: int, spare: int) -> None:
    """As a matrix with a column for each key."""
    words, staged = _words(op, op.padded_size), spare + 4 * op.padded_size
    last_strip = floats(keys, (count - 1) // STRIP * words * STRIP)
    for i in range(0, words * STRIP, LANES):
        store(last_strip, i, splat(ZERO))
    for key in range(count):
        _store_operand(op, _head(op, first + key, head, op.key_norm, True, spare), ONE, staged)
        column = keys + 4 * (key // STRIP * words * STRIP + key % STRIP)
        for run in range(0, words, LANES):
            source, target = ints(staged, run), ints(column, run * STRIP)
            for i in range(LANES):
                target[i * STRIP] = source[i]


@kernel
def _pack_values(op: Record, first: int, count: int, head: int, values: int, spare: int) -> None:
    """As a matrix with an input for each key."""
    paired, size, strip_words = in_pairs(op.item_size), op.padded_size, _words(op, _KEYS) * STRIP
    for word in range(_words(op, count)):
        key = 2 * word if paired else word
        x = y = _head(op, first + key, head, 0, False, spare)
        if paired:  # an odd last value pairs with itself, at a weight of zero
            y = _head(op, first + min(key + 1, count - 1), head, 0, False, spare + 4 * size)
        for i in range(0, size, LANES):
            at = i // STRIP * strip_words + word * STRIP + i % STRIP
            if paired:
                store_bfloat16(values + 4 * at, load(x, i), load(y, i))
            else:
                store(floats(values, 0), at, load(x, i))


@kernel
def _multiply(
    op: Record, rows: int, x: int, x_stride: int, inputs: int, matrix: int, most_inputs: int,
    columns: int, out: int, out_stride: int, adds: bool,
) -> None:  # fmt: skip
    strips, step = ceil_div(columns, STRIP), strips_at_once(rows)
    strip_bytes = 4 * STRIP * _words(op, most_inputs)
    for strip in range(0, strips, step):
        multiply_packed(
            rows, min(step, strips - strip), op.item_size, floats(x, 0), x_stride,
            _words(op, inputs), floats(out, strip * STRIP), out_stride, adds,
            matrix + strip * strip_bytes, strip_bytes, matrix, 0,
        )  # fmt: skip


@kernel
def _add_biases(op: Record, head: int, offset: int, rows: int, count: int, scores: int) -> None:
    for row in range(rows):
        own = floats(scores, row * _KEYS)
        biases = floats(op.biases, head * (2 * op.reach + 1) + op.reach - offset - row)
        for i in range(0, count, LANES):
            store(own, i, load(own, i) + load(biases, i))


@kernel
def _soften(
    op: Record, rows: int, count: int, offset: int, goes_on: bool, scores: int, state: int,
    sums: int,
) -> None:  # fmt: skip
    """Turn scores into weights, and bring the sums of earlier blocks to the new peak."""
    lanes, paired = load(floats(scores, TILE_ROWS * _KEYS), 0), in_pairs(op.item_size)
    for row in range(rows):
        own, kept = floats(scores, row * _KEYS), floats(state, 2 * row)
        seen = min(count, offset + row + 1) if op.causal else count
        for i in range(seen // LANES * LANES, count, LANES):
            limit = splat(np.float32(seen - i))
            store(own, i, where_less(lanes, limit, load(own, i), splat(-INFINITY)))
        highest = splat(kept[0] if goes_on else -INFINITY)
        for i in range(0, count, LANES):
            highest = maximum(highest, load(own, i))
        peak = lane_max(highest)
        if goes_on:
            decay, total = exp(splat(kept[0] - peak)), floats(sums, row * op.padded_size)
            for i in range(0, op.padded_size, LANES):
                store(total, i, load(total, i) * decay)
            kept[1] *= lane_max(decay)
        else:
            kept[1] = ZERO
        kept[0] = peak
    # A loop of its own, so that no query's exponentials wait for its peak.
    for row in range(rows):
        own, kept = floats(scores, row * _KEYS), floats(state, 2 * row)
        top, mass = splat(kept[0]), splat(ZERO)
        for i in range(0, count, LANES):
            weights = exp(load(own, i) - top)
            mass = mass + weights
            if paired:
                store_pairs(scores + 4 * row * _KEYS, i, weights)
            else:
                store(own, i, weights)
        kept[1] += lane_sum(mass)


@kernel
def _write(op: Record, row: int, head: int, total: Pointer, inverse: float) -> None:
    out, size = floats(op.out, row * op.out_stride + head * op.size), op.size
    whole, paired = size // LANES * LANES, op.paired and op.paired + 4 * row * op.paired_stride
    for i in range(0, whole, LANES):
        y = load(total, i) * splat(inverse)
        store(out, i, y)
        if paired:
            store_pairs(paired, head * size + i, y)
    for i in range(whole, size):
        out[i] = total[i] * inverse
