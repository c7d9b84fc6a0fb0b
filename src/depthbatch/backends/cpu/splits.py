"""Attention sums each *split* of a context by itself, and then merges the splits in order.

So threads can share the long context of a few rows, and give the bits that one thread would. A
*partial* is a query's weighted values, then a vector of its total weight, then its highest score.
"""

from typing import Any

import numpy as np

from depthbatch.backends.cpu.jit import Pointer, Record, batch_at, floats, kernel, longs
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import ONE, ZERO, exp, fma, lane_sum, load, splat, store
from depthbatch.core.groups import KEY_BLOCK

SPLIT_KEYS = 8 * KEY_BLOCK  # by absolute position. Changing it changes the last bits of answers.
SHARED_ROWS = 32  # the most whose splits are kept for merging
NO_PEAK = np.float32(-1e30)  # finite, since a query may see none of a block


def kept_floats(padded_size: int, query_heads: int, max_length: int) -> int:
    return (max_length // SPLIT_KEYS + 1) * SHARED_ROWS * query_heads * (padded_size + LANES + 1)


@kernel
def sharers(op: Record) -> int:
    """How many tasks share a context. It follows the bounds of the batch's groups."""
    groups = longs(batch_at(op.batch).groups, 0)
    return int(groups[groups[0] + 2])


@kernel
def first_split(op: Record, position: int) -> int:
    return int(max(0, position + 1 - op.window) // SPLIT_KEYS)


@kernel
def partial_at(op: Record, address: int, index: int) -> Pointer:
    return floats(address, index * (op.padded_size + LANES + 1))


@kernel
def kept_partial(op: Record, split: int, row: int, head: int) -> Pointer:
    index = (split * batch_at(op.batch).rows + row) * op.query_heads + head
    return partial_at(op, op.partials, index)


@kernel
def clear(op: Record, partial: Pointer) -> None:
    for i in range(0, op.padded_size + LANES, LANES):
        store(partial, i, splat(ZERO))
    partial[op.padded_size + LANES] = NO_PEAK


@kernel
def merge(op: Record, partial: Pointer, sums: Pointer, total: Any, peak: Any) -> None:
    """A split that its query doesn't see changes nothing. Into a clear partial, it is a copy."""
    size = op.padded_size
    top = max(partial[size + LANES], peak)
    old, new = exp(splat(partial[size + LANES] - top)), exp(splat(peak - top))
    for i in range(0, size, LANES):
        store(partial, i, fma(load(sums, i), new, load(partial, i) * old))
    store(partial, size, fma(total, new, load(partial, size) * old))
    partial[size + LANES] = top


@kernel
def write_result(op: Record, partial: Pointer, row: int, head: int) -> None:
    mass = lane_sum(load(partial, op.padded_size))
    if op.sinks:
        sink = floats(op.sinks, row * op.sinks_stride)[head]
        mass += np.exp(sink - partial[op.padded_size + LANES])
    out, inverse = floats(op.out, row * op.out_stride + head * op.size), ONE / mass
    for i in range(op.size):
        out[i] = partial[i] * inverse


@kernel
def merging_tasks(op: Record) -> int:
    return int(batch_at(op.batch).rows * op.heads) if sharers(op) > 1 else 0


@kernel
def run_merging(op: Record, task: int, scratch: int) -> None:
    """One row, with the query heads of one key head."""
    row, key_head = divmod(task, op.heads)
    position, shared = longs(batch_at(op.batch).positions, row)[0], op.query_heads // op.heads
    merged, size = floats(scratch, 0), op.padded_size
    for head in range(key_head * shared, (key_head + 1) * shared):
        clear(op, merged)
        for split in range(first_split(op, position), position // SPLIT_KEYS + 1):
            kept = kept_partial(op, split, row, head)
            merge(op, merged, kept, load(kept, size), kept[size + LANES])
        write_result(op, merged, row, head)
