"""Attention over the slot table, with one path for prompts and outputs.

Keys are read in blocks of absolute position and merged in order, and never past a task's last
row: what lies in other slots, NaN included, is not touched.
"""

import numpy as np

from depthbatch.backends.cpu import splits
from depthbatch.backends.cpu.jit import (
    Pointer,
    Record,
    batch_at,
    ceil_div,
    floats,
    ints,
    kernel,
    least_tasks,
    longs,
)
from depthbatch.backends.cpu.pairs import in_pairs, store_pairs
from depthbatch.backends.cpu.slots import gather_keys, head_address, key_words, widen_block
from depthbatch.backends.cpu.splits import SPLIT_KEYS
from depthbatch.backends.cpu.target import LANES, STRIP
from depthbatch.backends.cpu.tiles import add_gathered, multiply_packed, strips_at_once, tile_height
from depthbatch.backends.cpu.vectors import (
    INFINITY,
    ONE,
    ZERO,
    exp,
    fma,
    lane_max,
    load,
    maximum,
    splat,
    store,
    store_bfloat16,
)
from depthbatch.core.arrays import Floats
from depthbatch.core.groups import KEY_BLOCK

BLOCK = KEY_BLOCK  # part of the arithmetic, so changing it changes the last bits of answers
TASK_QUERIES = 96


def scratch_floats(padded_size: int, queries_per_key: int) -> int:
    queries = max(TASK_QUERIES, queries_per_key)
    return BLOCK * (3 * padded_size + 1) + queries * (3 * padded_size + BLOCK + 2 * LANES + 2)


@kernel
def run_grouping(op: Record) -> None:
    """Cut the batch into runs of rows that read the same keys: their count, then their bounds.

    If they are too few for the threads, several tasks share each one's context.
    """
    batch, wanted = batch_at(op.batch), ceil_div(least_tasks(op.threads), op.heads)
    planes, groups = longs(batch.planes, 0), longs(batch.groups, 0)
    longest = max(1, TASK_QUERIES // (op.query_heads // op.heads))
    may_share = batch.rows <= splits.SHARED_ROWS
    if not may_share:
        longest = min(longest, ceil_div(batch.rows, wanted))
    count = farthest = 0
    for row in range(batch.rows):
        farthest = max(farthest, longs(batch.positions, row)[0])
        if row == 0 or planes[row] != planes[row - 1] or row - groups[count] == longest:
            count += 1
            groups[count] = row
    groups[0], groups[count + 1] = count, batch.rows
    groups[count + 2] = min(ceil_div(wanted, count), farthest // SPLIT_KEYS + 1) if may_share else 1


@kernel
def attention_tasks(op: Record) -> int:
    return int(longs(batch_at(op.batch).groups, 0)[0] * op.heads * splits.sharers(op))


@kernel
def run_attention(op: Record, task: int, scratch: int) -> None:
    """One group of rows with the query heads of one key head, over its share of the splits."""
    batch, sharers = batch_at(op.batch), splits.sharers(op)
    groups = longs(batch.groups, 0)
    head, group = divmod(task // sharers, groups[0])
    first, rows = groups[group + 1], groups[group + 2] - groups[group + 1]
    shared, size = op.query_heads // op.heads, op.padded_size
    count, positions = rows * shared, longs(batch.positions, first)

    queries = scratch + 4 * BLOCK * (3 * size + 1)  # after a block's keys and values
    sums = queries + 4 * count * size
    scores = sums + 4 * count * size
    totals = floats(scores, count * BLOCK)  # a vector each, summed across only at the end
    peaks = floats(scores, count * (BLOCK + LANES))
    merged = scores + 4 * count * (BLOCK + LANES + 1)
    for query in range(count):
        row, index = divmod(query, shared)
        _scale_query(op, first + row, head * shared + index, queries + 4 * query * size)
        splits.clear(op, splits.partial_at(op, merged, query))

    begin, end = max(0, positions[0] + 1 - op.window) // BLOCK * BLOCK, positions[rows - 1] + 1
    lowest = splits.first_split(op, positions[0])
    seen, share = ceil_div(end, SPLIT_KEYS) - lowest, task % sharers
    for split in range(lowest + seen * share // sharers, lowest + seen * (share + 1) // sharers):
        for query in range(count):
            for i in range(0, size, LANES):
                store(floats(sums, query * size), i, splat(ZERO))
            store(totals, query * LANES, splat(ZERO))
            peaks[query] = splits.NO_PEAK
        split_end = min(end, (split + 1) * SPLIT_KEYS)
        for start in range(max(begin, split * SPLIT_KEYS), split_end, BLOCK):
            _add_block(op, head, first, rows, start, scratch, queries, scores, totals, peaks, sums)
        for query in range(count):
            partial = splits.partial_at(op, merged, query)
            if sharers > 1:
                row, index = divmod(query, shared)
                partial = splits.kept_partial(op, split, first + row, head * shared + index)
                splits.clear(op, partial)
            total = load(totals, query * LANES)
            splits.merge(op, partial, floats(sums, query * size), total, peaks[query])

    if sharers == 1:
        for query in range(count):
            row, index = divmod(query, shared)
            partial = splits.partial_at(op, merged, query)
            splits.write_result(op, partial, first + row, head * shared + index)


@kernel
def _scale_query(op: Record, row: int, head: int, place: int) -> None:
    scale = op.scale
    if op.growth:
        position = longs(batch_at(op.batch).positions, row)[0]
        scale *= ONE + op.growth * np.log(np.float32(1 + position // op.period))
    x, scaled = floats(op.qkv, row * op.qkv_stride + head * op.size), floats(place, 0)
    for i in range(op.size):
        scaled[i] = x[i] * scale
    for i in range(op.size, op.padded_size):
        scaled[i] = ZERO
    if in_pairs(op.item_size):  # in strips, so that its pairs are the keys'
        for i in range(0, op.padded_size, STRIP):
            store_bfloat16(place + 2 * i, load(scaled, i), load(scaled, i + LANES))


@kernel
def _add_block(
    op: Record, head: int, first: int, rows: int, start: int, keys: int, queries: int, scores: int,
    totals: Pointer, peaks: Pointer, sums: int,
) -> None:  # fmt: skip
    """Weigh the block of keys at position `start`, and add its values to the sums."""
    batch, shared, size = batch_at(op.batch), op.query_heads // op.heads, op.padded_size
    positions, count = longs(batch.positions, first), rows * shared
    table = op.table + 4 * longs(batch.planes, first)[0] * op.table_stride
    end = positions[rows - 1] + 1
    length = min(BLOCK, end - start)
    slots, upcoming = ints(table, start), ints(table, min(start + BLOCK, end - length))
    stored, values, slot_bytes = head_address(op, head, 0), head_address(op, head, 1), op.slot_bytes
    if op.coding:
        widened = keys + 4 * BLOCK * size
        widen_block(op, stored, slots, upcoming, length, widened)
        widen_block(op, values, slots, upcoming, length, widened + 4 * BLOCK * size)
        stored, values, slot_bytes = widened, widened + 4 * BLOCK * size, 4 * size
        slots = upcoming = ints(keys, 3 * BLOCK * size)
        for index in range(length):
            slots[index] = index
    gather_keys(op, stored, values, slot_bytes, slots, length, keys)
    _score(op, count, queries, keys, length, scores)
    for row in range(rows):
        after = positions[row] + 1 - start
        for query in range(row * shared, (row + 1) * shared):
            if op.distances and after - BLOCK < op.extent:
                index = head * shared + query - row * shared
                _add_bias(op, first + row, index, after, floats(scores, query * BLOCK))
            _mask(floats(scores, query * BLOCK), after - op.window, after)
    _soften(op, count, scores, peaks, totals, sums)
    _add_values(op, stored, values, slot_bytes, slots, upcoming, length, count, scores, sums)


@kernel
def _score(op: Record, count: int, queries: int, keys: int, length: int, scores: int) -> None:
    all_strips, step = ceil_div(length, STRIP), strips_at_once(count)
    size = key_words(op)
    strip_bytes = 4 * size * STRIP
    for strip in range(0, all_strips, step):
        query = 0
        while query < count:
            height = tile_height(count - query)
            multiply_packed(
                height,
                min(step, all_strips - strip),
                2 if in_pairs(op.item_size) else 4,
                floats(queries, query * op.padded_size),
                op.padded_size,
                size,
                floats(scores, query * BLOCK + strip * STRIP),
                BLOCK,
                False,
                keys + strip * strip_bytes,
                strip_bytes,
                keys,
                0,
            )
            query += height


def lay_distances(distances: Floats) -> Floats:
    """Backwards, as keys come, and with zeros where a block reaches past either end."""
    return np.pad(distances[:, ::-1], [(0, 0), (BLOCK, BLOCK + TASK_QUERIES)])


@kernel
def _add_bias(op: Record, row: int, head: int, after: int, scores: Pointer) -> None:
    """To a block whose first key is `after - 1` positions back."""
    features = floats(op.relative, row * op.relative_stride + head * op.features)
    for i in range(0, BLOCK, LANES):
        total = load(scores, i)
        for feature in range(op.features):
            line = feature * (op.extent + 2 * BLOCK + TASK_QUERIES)
            biases = floats(op.distances, line + BLOCK + op.extent - after)
            total = fma(splat(features[feature]), load(biases, i), total)
        store(scores, i, total)


@kernel
def _mask(scores: Pointer, begin: int, end: int) -> None:
    for i in range(min(begin, BLOCK)):
        scores[i] = -INFINITY
    for i in range(max(end, 0), BLOCK):
        scores[i] = -INFINITY


@kernel
def _soften(
    op: Record, count: int, scores: int, peaks: Pointer, totals: Pointer, sums: int
) -> None:
    """Turn each query's scores into weights, and rescale its sums if its peak rises."""
    for query in range(count):
        row, highest = floats(scores, query * BLOCK), splat(peaks[query])
        for i in range(0, BLOCK, LANES):
            highest = maximum(highest, load(row, i))
        top = lane_max(highest)
        if top != peaks[query]:
            decay, own = exp(splat(peaks[query] - top)), floats(sums, query * op.padded_size)
            for i in range(0, op.padded_size, LANES):
                store(own, i, load(own, i) * decay)
            store(totals, query * LANES, load(totals, query * LANES) * decay)
            peaks[query] = top
    # A loop of its own, so that no query's exponentials wait for its peak.
    paired = in_pairs(op.item_size)
    for query in range(count):
        row, peak = floats(scores, query * BLOCK), splat(peaks[query])
        total = load(totals, query * LANES)
        for i in range(0, BLOCK, LANES):
            weights = exp(load(row, i) - peak)
            total = total + weights
            if paired:
                store_pairs(scores + 4 * query * BLOCK, i, weights)
            else:
                store(row, i, weights)
        store(totals, query * LANES, total)


@kernel
def _add_values(
    op: Record,
    keys: int,
    values: int,
    slot_bytes: int,
    slots: Pointer,
    upcoming: Pointer,
    length: int,
    count: int,
    weights: int,
    sums: int,
) -> None:
    """Add a block's weighted values to the sums, while the upcoming block's keys are fetched."""
    size = op.padded_size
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
                slot_bytes,
                keys + strip * STRIP * op.item_size,
                upcoming,
            )
            query += height
