"""Attention over the slot table, with one path for prompts and outputs.

A layer's cache is [head][key or value][slot][padded head size], in strips. Keys are read in
blocks of absolute position and merged in order, and never past a task's last row: what lies in
other slots, NaN included, is not touched.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from depthbatch.kernels.cpu.jit import (
    FLOAT_POINTER,
    I64,
    INT,
    INT32_POINTER,
    VOID,
    Pointer,
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    instruction,
    ints,
    kernel,
    longs,
    record_at,
)
from depthbatch.kernels.cpu.rowwise import normalize, task_rows
from depthbatch.kernels.cpu.target import LANES, STRIP
from depthbatch.kernels.cpu.tiles import add_gathered, multiply_packed, strips_at_once, tile_height
from depthbatch.kernels.cpu.vectors import (
    CACHE_LINE,
    INFINITY,
    ONE,
    WORDS,
    ZERO,
    emit_address,
    emit_load,
    emit_store,
    emit_widen,
    exp,
    first_lane,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    splat,
    store,
    store_bfloat16,
)

ATTENTION = arguments(
    "qkv qkv_stride rotation rotation_stride out out_stride query_norm key_norm"
    " query_heads heads size padded_size window cache item_size slots table table_stride",
    "epsilon",
)
attention_at = record_at(ATTENTION)

BLOCK = 64  # keys; part of the arithmetic, so changing it changes the last bits of answers
TASK_QUERIES = 96


def scratch_floats(padded_size: int, queries_per_key: int) -> int:
    queries = max(TASK_QUERIES, queries_per_key)
    return BLOCK * padded_size + queries * (2 * padded_size + BLOCK + 2)


@kernel
def _head_address(op: Record, head: int, is_value: int) -> int:
    return int(op.cache + (2 * head + is_value) * op.slots * op.padded_size * op.item_size)


@kernel
def run_cache_write(op: Record, task: int, scratch: int) -> None:
    """Norm and rotate queries and keys in place, and store keys and values in their slots."""
    batch, half = batch_at(op.batch), op.size // 2
    for row in task_rows(op, task):
        turn = floats(op.rotation, row * op.rotation_stride)
        for head in range(op.query_heads + op.heads):
            x = floats(op.qkv, row * op.qkv_stride + head * op.size)
            if op.query_norm:
                weight = op.query_norm if head < op.query_heads else op.key_norm
                normalize(x, floats(weight, 0), op.size, op.epsilon, x)
            for i in range(half):
                a, b, cos, sin = x[i], x[half + i], turn[i], turn[half + i]
                x[i], x[half + i] = a * cos - b * sin, b * cos + a * sin

        plane, position = longs(batch.planes, row)[0], longs(batch.positions, row)[0]
        slot = ints(op.table, plane * op.table_stride)[position]
        padded = floats(scratch, 0)
        for index in range(2 * op.heads):
            x = floats(op.qkv, row * op.qkv_stride + (op.query_heads + index) * op.size)
            is_value, head = divmod(index, op.heads)
            place = _head_address(op, head, is_value) + slot * op.padded_size * op.item_size
            target = padded if op.item_size == 2 else floats(place, 0)
            for i in range(op.size):
                target[i] = x[i]
            for i in range(op.size, op.padded_size):
                target[i] = ZERO
            if op.item_size == 2:
                for i in range(0, op.padded_size, STRIP):
                    store_bfloat16(place + 2 * i, load(padded, i), load(padded, i + LANES))


@kernel
def run_grouping(op: Record) -> None:
    """Cut the batch into runs of rows that read the same keys: their count, then their bounds."""
    batch = batch_at(op.batch)
    planes, groups = longs(batch.planes, 0), longs(batch.groups, 0)
    longest = max(1, TASK_QUERIES // (op.query_heads // op.heads))
    count = 0
    for row in range(batch.rows):
        if row == 0 or planes[row] != planes[row - 1] or row - groups[count] == longest:
            count += 1
            groups[count] = row
    groups[0], groups[count + 1] = count, batch.rows


@kernel
def attention_tasks(op: Record) -> int:
    return int(longs(batch_at(op.batch).groups, 0)[0] * op.heads)


@kernel
def run_attention(op: Record, task: int, scratch: int) -> None:
    """One group of rows with the query heads of one key head."""
    batch = batch_at(op.batch)
    groups = longs(batch.groups, 0)
    head, group = divmod(task, groups[0])
    first, rows = groups[group + 1], groups[group + 2] - groups[group + 1]
    positions = longs(batch.positions, first)
    table = op.table + 4 * longs(batch.planes, first)[0] * op.table_stride
    shared, size = op.query_heads // op.heads, op.padded_size
    count = rows * shared

    keys = scratch
    queries = keys + 4 * BLOCK * size
    sums = queries + 4 * count * size
    scores = sums + 4 * count * size
    peaks = floats(scores, count * BLOCK)
    totals = floats(scores, count * BLOCK + count)

    scale = ONE / np.sqrt(np.float32(op.size))
    for query in range(count):
        row, index = divmod(query, shared)
        x = floats(op.qkv, (first + row) * op.qkv_stride + (head * shared + index) * op.size)
        scaled, total = floats(queries, query * size), floats(sums, query * size)
        for i in range(op.size):
            scaled[i] = x[i] * scale
        for i in range(0, size, LANES):
            store(total, i, splat(ZERO))
        peaks[query], totals[query] = -INFINITY, ZERO

    end = positions[rows - 1] + 1
    for start in range(max(0, positions[0] + 1 - op.window) // BLOCK * BLOCK, end, BLOCK):
        length = min(BLOCK, end - start)
        _gather_keys(op, head, ints(table, start), length, end - start, keys)
        _score(count, queries, op.size, size, keys, length, scores)
        for row in range(rows):
            last = positions[row] - start
            for query in range(row * shared, (row + 1) * shared):
                weights, total = floats(scores, query * BLOCK), floats(sums, query * size)
                peaks[query], totals[query] = _soften(
                    weights, last + 1 - op.window, last + 1, length, peaks[query], totals[query],
                    total, size,
                )  # fmt: skip
        _add_values(op, head, ints(table, start), length, count, scores, sums)

    for query in range(count):
        row, index = divmod(query, shared)
        out = floats(op.out, (first + row) * op.out_stride + (head * shared + index) * op.size)
        total, inverse = floats(sums, query * size), ONE / totals[query]
        for i in range(op.size):
            out[i] = total[i] * inverse


def _emit_transposed(
    b: ir.IRBuilder, base: ir.Value, slots: ir.Value, last: ir.Value, slot_bytes: ir.Value
) -> list[ir.Value]:
    """Load a vector of words from each of LANES slots, and turn them so that lanes are slots."""
    vectors = []
    for lane in range(LANES):
        index = b.select(b.icmp_signed("<", last, I64(lane)), last, I64(lane))
        slot = b.sext(b.load(b.gep(slots, [index])), I64)
        vectors.append(emit_load(b, emit_address(b, b.add(base, b.mul(slot, slot_bytes))), WORDS))
    step = LANES // 2
    while step:
        # Swap the off-diagonal corners of every square of twice this size.
        low = WORDS([LANES + i - step if i & step else i for i in range(LANES)])
        high = WORDS([LANES + i if i & step else i + step for i in range(LANES)])
        for i in range(LANES):
            if not i & step:
                pair = vectors[i], vectors[i + step]
                vectors[i] = b.shuffle_vector(*pair, low)
                vectors[i + step] = b.shuffle_vector(*pair, high)
        step //= 2
    return vectors


@instruction(VOID, FLOAT_POINTER, INT, INT32_POINTER, INT, INT)
def _turn_float32(b: ir.IRBuilder, out: ir.Value, *source: Any) -> None:
    for i, words in enumerate(_emit_transposed(b, *source)):
        emit_store(b, b.gep(out, [I64(i * STRIP)]), words)


@instruction(VOID, FLOAT_POINTER, INT, INT32_POINTER, INT, INT)
def _turn_bfloat16(b: ir.IRBuilder, out: ir.Value, *source: Any) -> None:
    for i, words in enumerate(_emit_transposed(b, *source)):
        for half, vector in enumerate(emit_widen(b, words)):
            emit_store(b, b.gep(out, [I64((half * LANES + i) * STRIP)]), vector)


@instruction(INT32_POINTER, INT32_POINTER, INT)
def _skip(b: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    return b.gep(pointer, [count])


@kernel
def _gather_keys(op: Record, head: int, slots: Pointer, length: int, left: int, out: int) -> None:
    """Lay a block's keys out as packed float32 weights, a key to a column."""
    size, slot_bytes = op.padded_size, op.padded_size * op.item_size
    keys, values = _head_address(op, head, 0), _head_address(op, head, 1)
    for key in range(0, ceil_div(length, STRIP) * STRIP, LANES):
        for ahead in range(key, min(key + LANES, length)):
            for line in range(0, slot_bytes, CACHE_LINE):
                prefetch(values + slots[ahead] * slot_bytes + line)
                if ahead + BLOCK < left:
                    prefetch(keys + slots[ahead + BLOCK] * slot_bytes + line)
        # Columns past the end repeat the last key; their scores are masked.
        source = min(key, length - 1)
        lanes, last = _skip(slots, source), length - 1 - source
        at = key // STRIP * size * STRIP + key % STRIP
        if op.item_size == 2:
            for i in range(0, size, STRIP):
                _turn_bfloat16(floats(out, at + i * STRIP), keys + 2 * i, lanes, last, slot_bytes)
        else:
            for i in range(0, size, LANES):
                _turn_float32(floats(out, at + i * STRIP), keys + 4 * i, lanes, last, slot_bytes)


@kernel
def _score(
    count: int, queries: int, size: int, padded_size: int, keys: int, length: int, scores: int
) -> None:
    all_strips = ceil_div(length, STRIP)
    # A tile finds its second strip `size` inputs on, which holds only without padding.
    step = strips_at_once(count) if size == padded_size else 1
    for strip in range(0, all_strips, step):
        query = 0
        while query < count:
            height = tile_height(count - query)
            multiply_packed(
                height,
                min(step, all_strips - strip),
                4,
                floats(queries, query * padded_size),
                padded_size,
                size,
                floats(scores, query * BLOCK + strip * STRIP),
                BLOCK,
                keys + 4 * strip * padded_size * STRIP,
                keys,
                0,
            )
            query += height


@kernel
def _soften(
    scores: Pointer,
    begin: int,
    end: int,
    length: int,
    peak: np.float32,
    total: np.float32,
    sums: Pointer,
    size: int,
) -> tuple[np.float32, np.float32]:
    """Turn the scores of keys `begin` to `end` into weights, and the others into exact zeros.

    Returns the new peak and total, and rescales `sums` to that peak.
    """
    width = ceil_div(length, LANES) * LANES
    if end <= 0 or begin >= length:
        for i in range(0, width, LANES):
            store(scores, i, splat(ZERO))
        return peak, total
    for i in range(begin):
        scores[i] = -INFINITY
    for i in range(end, width):
        scores[i] = -INFINITY

    highest = splat(peak)
    for i in range(0, width, LANES):
        highest = maximum(highest, load(scores, i))
    new_peak = lane_max(highest)
    if new_peak != peak:
        decay = exp(splat(peak - new_peak))
        total *= first_lane(decay)
        for i in range(0, size, LANES):
            store(sums, i, load(sums, i) * decay)
    added = splat(ZERO)
    for i in range(0, width, LANES):
        weights = exp(load(scores, i) - splat(new_peak))
        store(scores, i, weights)
        added = added + weights
    return new_peak, total + lane_sum(added)


@kernel
def _add_values(
    op: Record, head: int, slots: Pointer, length: int, count: int, weights: int, sums: int
) -> None:
    size, values = op.padded_size, _head_address(op, head, 1)
    all_strips, step = size // STRIP, strips_at_once(count)
    for strip in range(0, all_strips, step):
        query = 0
        while query < count:
            height = tile_height(count - query)
            add_gathered(
                height,
                min(step, all_strips - strip),
                op.item_size,
                floats(weights, query * BLOCK),
                BLOCK,
                length,
                floats(sums, query * size + strip * STRIP),
                size,
                values + strip * STRIP * op.item_size,
                slots,
                size * op.item_size,
            )
            query += height
