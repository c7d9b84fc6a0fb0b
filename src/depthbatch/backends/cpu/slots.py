"""Keys and values into their slots, and keys out of them.

A cell of the cache (see `Banks`) is one head's key or value, padded to whole strips. In an 8-bit
cache its scale follows it, and attention widens each block to floats before it reads it.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.cache_codes import CODINGS, decode, encode
from depthbatch.backends.cpu.jit import (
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
from depthbatch.backends.cpu.pairs import in_pairs
from depthbatch.backends.cpu.rowwise import (
    norm_and_rotate,
    normalize,
    row_pieces,
    rowwise_tasks,
    task_piece,
)
from depthbatch.backends.cpu.target import LANES, STRIP
from depthbatch.backends.cpu.vectors import (
    CACHE_LINE,
    WORDS,
    ZERO,
    emit_address,
    emit_load,
    emit_store,
    emit_widen,
    load,
    prefetch,
    store_bfloat16,
)
from depthbatch.core.arrays import round_up
from depthbatch.weights.formats import numpy_type

ATTENTION = arguments(
    "qkv qkv_stride rotation rotation_stride pairs out out_stride query_norm key_norm value_norm"
    " relative relative_stride features distances extent sinks sinks_stride"
    " query_gain period stores query_heads heads size padded_size window"
    " cache item_size coding cell_bytes bank_bytes slot_bytes first_cell bank_cells"
    " table table_stride partials threads",
    "epsilon scale growth",
)
attention_at = record_at(ATTENTION)

_LARGEST_VALUE = np.float32(1e38)


def cell_bytes(head_size: int, kind: str) -> int:
    padded = round_up(head_size, STRIP)
    return padded + 4 if kind in CODINGS else padded * numpy_type(kind).itemsize


@kernel
def head_address(op: Record, head: int, is_value: int) -> int:
    """Of slot 0."""
    bank, rank = divmod(op.first_cell + 2 * head + is_value, op.bank_cells)
    return int(op.cache + bank * op.bank_bytes + rank * op.cell_bytes)


@kernel
def cache_write_tasks(op: Record) -> int:
    return rowwise_tasks(op) * row_pieces(op, op.heads)


@kernel
def run_cache_write(op: Record, task: int, scratch: int) -> None:
    """Norm and rotate queries and keys in place, and store keys and values in their slots."""
    batch, shared = batch_at(op.batch), op.query_heads // op.heads
    rows, heads = task_piece(op, task, op.heads, op.heads)
    for row in rows:
        for head in heads:
            for query in range(head * shared, (head + 1) * shared):
                x = _turn_head(op, row, query, op.query_norm)
                if op.query_gain:
                    for i in range(op.size):
                        x[i] *= floats(op.query_gain, query * op.size)[i]
            if not op.stores:
                continue
            key = _turn_head(op, row, op.query_heads + head, op.key_norm if op.query_norm else 0)
            at = row * op.qkv_stride + (op.query_heads + op.heads + head) * op.size
            value = floats(op.qkv, at)
            if op.value_norm:
                normalize(value, floats(op.value_norm, 0), op.size, op.epsilon, value)
            _contain_nan(key, value, op.size)
            plane, position = longs(batch.planes, row)[0], longs(batch.positions, row)[0]
            offset = ints(op.table, plane * op.table_stride)[position] * op.slot_bytes
            _store_cell(op, key, head_address(op, head, 0) + offset, floats(scratch, 0))
            _store_cell(op, value, head_address(op, head, 1) + offset, floats(scratch, 0))


@kernel
def _turn_head(op: Record, row: int, index: int, norm: int) -> Pointer:
    x = floats(op.qkv, row * op.qkv_stride + index * op.size)
    norm_and_rotate(op, row, x, norm, op.pairs)
    return x


@kernel
def _store_cell(op: Record, x: Pointer, place: int, padded: Pointer) -> None:
    target = padded if op.item_size == 2 or op.coding else floats(place, 0)
    for i in range(op.size):
        target[i] = x[i]
    for i in range(op.size, op.padded_size):
        target[i] = ZERO
    if op.coding:
        encode(op.coding, padded, op.padded_size, place)
    elif op.item_size == 2:
        for i in range(0, op.padded_size, STRIP):
            store_bfloat16(place + 2 * i, load(padded, i), load(padded, i + LANES))


@kernel
def _contain_nan(key: Pointer, value: Pointer, size: int) -> None:
    """Move a fault from a value to its key, where it reaches only the rows that may see it.

    Earlier rows of a chunk weigh this value by zero. NaN would pass that, into the prefix cache.
    """
    sound = True
    for i in range(size):
        sound &= abs(value[i]) < _LARGEST_VALUE
    if not sound:
        key[0] = np.nan
        for i in range(size):
            value[i] = ZERO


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
def _turn_words(b: ir.IRBuilder, out: ir.Value, *source: Any) -> None:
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
def key_words(op: Record) -> int:
    """The length of a gathered key, and of a query."""
    return int(op.padded_size // 2 if in_pairs(op.item_size) else op.padded_size)


@kernel
def widen_block(
    op: Record, cells: int, slots: Pointer, upcoming: Pointer, length: int, out: int
) -> None:
    """Of an 8-bit cache: a head's keys or values as floats, while the next block's are fetched."""
    for index in range(length):
        for line in range(0, op.cell_bytes + CACHE_LINE - 4, CACHE_LINE):
            prefetch(cells + upcoming[index] * op.slot_bytes + line)
        cell = cells + slots[index] * op.slot_bytes
        decode(op.coding, cell, op.padded_size, floats(out, index * op.padded_size))


@kernel
def gather_keys(
    op: Record, keys: int, values: int, slot_bytes: int, slots: Pointer, length: int, out: int
) -> None:
    """Lay a block's keys out as packed weights, a key to a column, and fetch its values."""
    size = key_words(op)
    for key in range(0, ceil_div(length, STRIP) * STRIP, LANES):
        for ahead in range(key, min(key + LANES, length)):
            for line in range(0, op.padded_size * op.item_size, CACHE_LINE):
                prefetch(values + slots[ahead] * slot_bytes + line)
        # Columns past the end repeat the last key; their scores are masked.
        source = min(key, length - 1)
        lanes, last = _skip(slots, source), length - 1 - source
        at = key // STRIP * size * STRIP + key % STRIP
        if op.item_size == 2 and not in_pairs(op.item_size):
            for i in range(0, size, STRIP):
                _turn_bfloat16(floats(out, at + i * STRIP), keys + 2 * i, lanes, last, slot_bytes)
        else:
            for i in range(0, size, LANES):
                _turn_words(floats(out, at + i * STRIP), keys + 4 * i, lanes, last, slot_bytes)
