"""The innermost loops: a few rows times a few strips of columns, summed in registers.

Each output is one chain of multiply-adds in order of input. A tile's shape decides only which
chains run side by side, so a row gets the same bits in any batch.
"""

import functools
from collections.abc import Callable
from itertools import chain, product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from depthbatch.backends.cpu.integers import (
    SPAN_PAIRS,
    emit_add_pairs,
    emit_input_pair,
    emit_weight_pairs,
)
from depthbatch.backends.cpu.jit import (
    FLOAT_POINTER,
    I64,
    INT,
    INT32_POINTER,
    VOID,
    Pointer,
    instruction,
    kernel,
)
from depthbatch.backends.cpu.pairs import emit_dot, emit_paired, in_pairs
from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES, PANEL_TILE_ROWS, STRIP, TILE_ROWS
from depthbatch.backends.cpu.vectors import (
    FLOATS,
    WORDS,
    emit_address,
    emit_fma,
    emit_load,
    emit_prefetches,
    emit_splat,
    emit_store,
    emit_widen,
)

_SHAPES = [(rows, 1) for rows in range(1, TILE_ROWS + 1)]
_SHAPES += [(rows, 2) for rows in range(1, PANEL_TILE_ROWS + 1)]

# The type of the right operand. A float type's number is its size, as a cache gives it.
INT8, BFLOAT16, INT16, FLOAT32 = 1, 2, 3, 4
TYPE_NUMBERS = {"int8": INT8, "bfloat16": BFLOAT16, "int16": INT16, "float32": FLOAT32}

# Given (input index, strip, type), emit the two vectors of that strip's columns.
_Read = Callable[[ir.Value, int, int], list[ir.Value]]

# By type. Where inputs go in pairs, a pair counts as one input.
COLUMN_BYTES = 0, 2, 4 if BFLOAT16_DOT else 2, 4, 4


def _emit_tiles(
    b: ir.IRBuilder,
    common: list[ir.Value],
    kinds: list[int],
    shapes: list[tuple[int, int]],
    read: _Read,
    adds: ir.Value,
) -> None:
    """Emit a loop for each shape and type, and a jump to the one asked for."""
    rows, strips, chosen, x, x_stride, inputs, out, out_stride = common
    done = b.append_basic_block()
    choice = b.add(b.add(b.mul(chosen, I64(64)), b.mul(strips, I64(8))), rows)
    switch = b.switch(choice, done)
    for kind, (height, width) in product(kinds, shapes):
        block = b.append_basic_block()
        switch.add_case(I64(kind * 64 + width * 8 + height), block)
        b.position_at_end(block)
        x_rows = [b.gep(x, [b.mul(x_stride, I64(r))]) for r in range(height)]
        places = [
            [b.gep(out, [b.add(b.mul(out_stride, I64(r)), I64(v))]) for v in _vectors(width)]
            for r in range(height)
        ]
        columns = functools.partial(_emit_columns, read, width, kind)
        if kind in (INT8, INT16):
            _emit_integer_tile(b, x_rows, inputs, places, columns, adds)
        else:
            multiply_add = emit_dot if BFLOAT16_DOT and kind == BFLOAT16 else emit_fma
            _emit_float_tile(b, x_rows, inputs, places, columns, adds, multiply_add)
        b.branch(done)
    b.position_at_end(done)


def _emit_columns(read: _Read, strips: int, kind: int, index: ir.Value) -> list[ir.Value]:
    return [vector for strip in range(strips) for vector in read(index, strip, kind)]


def _emit_float_tile(
    b: ir.IRBuilder,
    x_rows: list[ir.Value],
    inputs: ir.Value,
    places: list[list[ir.Value]],
    columns: Callable[[ir.Value], list[ir.Value]],
    adds: ir.Value,
    multiply_add: Callable[..., ir.Value],
) -> None:
    sums = [
        [cgutils.alloca_once_value(b, b.select(adds, emit_load(b, at), FLOATS(0.0))) for at in row]
        for row in places
    ]
    with cgutils.for_range(b, inputs) as loop:
        _emit_products(b, x_rows, loop.index, columns(loop.index), sums, emit_splat, multiply_add)
    for place, total in zip(chain(*places), chain(*sums), strict=True):
        emit_store(b, place, b.load(total))


def _emit_integer_tile(
    b: ir.IRBuilder,
    x_rows: list[ir.Value],
    pairs: ir.Value,
    places: list[list[ir.Value]],
    columns: Callable[[ir.Value], list[ir.Value]],
    adds: ir.Value,
) -> None:
    """A pair of inputs is one word of `x`. Each span of them follows its scale."""
    with cgutils.for_range_slice(b, I64(0), pairs, I64(SPAN_PAIRS)) as (first, span):
        sums = [[cgutils.alloca_once_value(b, WORDS(0)) for _ in row] for row in places]
        end = b.add(first, I64(SPAN_PAIRS))
        end = b.select(b.icmp_signed("<", end, pairs), end, pairs)
        inputs = [b.gep(x, [b.add(span, I64(1))]) for x in x_rows]
        with cgutils.for_range(b, end, start=first) as loop:
            weights = columns(loop.index)
            _emit_products(b, inputs, loop.index, weights, sums, emit_input_pair, emit_add_pairs)
        goes_on = b.or_(adds, b.icmp_signed(">", span, I64(0)))
        for x, own_places, totals in zip(x_rows, places, sums, strict=True):
            scale = emit_splat(b, b.load(b.gep(x, [b.add(first, span)])))
            for place, total in zip(own_places, totals, strict=True):
                before = b.select(goes_on, emit_load(b, place), FLOATS(0.0))
                emit_store(b, place, emit_fma(b, b.sitofp(b.load(total), FLOATS), scale, before))


def _emit_products(
    b: ir.IRBuilder,
    x_rows: list[ir.Value],
    index: ir.Value,
    columns: list[ir.Value],
    sums: list[list[ir.Value]],
    spread: Callable[..., ir.Value],
    multiply_add: Callable[..., ir.Value],
) -> None:
    """Add one input of each row, times the columns, to that row's sums."""
    for x, totals in zip(x_rows, sums, strict=True):
        factor = spread(b, b.load(b.gep(x, [index])))
        for total, column in zip(totals, columns, strict=True):
            b.store(multiply_add(b, factor, column, b.load(total)), total)


def _vectors(strips: int) -> range:
    return range(0, strips * STRIP, LANES)


def _emit_strip(b: ir.IRBuilder, address: ir.Value, column_bytes: int) -> list[ir.Value]:
    if column_bytes == 2:
        return emit_widen(b, emit_load(b, emit_address(b, address), WORDS))
    return [emit_load(b, emit_address(b, b.add(address, I64(4 * v)))) for v in _vectors(1)]


_COMMON = INT, INT, INT, FLOAT_POINTER, INT, INT, FLOAT_POINTER, INT


def _emit_packed(shapes: list[tuple[int, int]], b: ir.IRBuilder, *values: Any) -> None:
    *common, adds, weights, strip_bytes, ahead, ahead_step = values

    def read(index: ir.Value, strip: int, kind: int) -> list[ir.Value]:
        size = COLUMN_BYTES[kind]
        width = STRIP * size
        # Memory serves one stream slowly, so even a tile of one strip fetches for two.
        for stream in () if strip % 2 else (strip, strip + 1):
            start = b.add(ahead, b.mul(strip_bytes, I64(stream)))
            emit_prefetches(b, b.add(start, b.mul(index, ahead_step)), width)
        address = b.add(b.add(weights, b.mul(strip_bytes, I64(strip))), b.mul(index, I64(width)))
        if kind in (INT8, INT16):
            starts = [b.add(address, I64(size * v)) for v in _vectors(1)]
            return [emit_weight_pairs(b, start, 4 * size) for start in starts]
        return _emit_strip(b, address, size)

    _emit_tiles(b, common, [*TYPE_NUMBERS.values()], shapes, read, adds)


@instruction(VOID, *_COMMON, types.boolean, INT, INT, INT, INT)
def _packed_tile(b: ir.IRBuilder, *values: Any) -> None:
    _emit_packed(_SHAPES, b, *values)


@instruction(VOID, *_COMMON, types.boolean, INT, INT, INT, INT)
def _row_tile(b: ir.IRBuilder, *values: Any) -> None:
    _emit_packed([(1, 4)], b, *values)


@instruction(VOID, *_COMMON, INT, INT32_POINTER, INT, INT, INT, INT32_POINTER)
def _gathered_tile(b: ir.IRBuilder, *values: Any) -> None:
    *common, base, slots, last, slot_bytes, ahead_base, ahead_slots = values

    def locate(index: ir.Value, strip: int, item_size: int) -> ir.Value:
        def address(start: ir.Value, table: ir.Value) -> ir.Value:
            slot = b.sext(b.load(b.gep(table, [index])), I64)
            return b.add(b.add(start, b.mul(slot, slot_bytes)), I64(strip * STRIP * item_size))

        emit_prefetches(b, address(ahead_base, ahead_slots), STRIP * item_size)
        return address(base, slots)

    def read(index: ir.Value, strip: int, item_size: int) -> list[ir.Value]:
        if not (BFLOAT16_DOT and item_size == 2):
            return _emit_strip(b, locate(index, strip, item_size), item_size)
        first = b.add(index, index)
        # An odd last slot pairs with itself, at a weight of zero.
        second = b.add(first, b.zext(b.icmp_signed("<", first, last), I64))
        addresses = [emit_address(b, locate(each, strip, 2)) for each in (first, second)]
        return emit_paired(b, *(emit_load(b, address, WORDS) for address in addresses))

    _emit_tiles(b, common, [BFLOAT16, FLOAT32], _SHAPES, read, cgutils.true_bit)


@kernel
def multiply_packed(
    rows: int,
    strips: int,
    kind: int,
    x: Pointer,
    x_stride: int,
    inputs: int,
    out: Pointer,
    out_stride: int,
    adds: bool,
    weights: int,
    strip_bytes: int,
    ahead: int,
    ahead_step: int,
) -> None:
    """`out = x @ weights` or `+=`, for weights as [strip][input][STRIP]. Prefetches `ahead`."""
    _packed_tile(
        rows, strips, kind, x, x_stride, inputs, out, out_stride,
        adds, weights, strip_bytes, ahead, ahead_step,
    )  # fmt: skip


@kernel
def multiply_row(
    kind: int,
    x: Pointer,
    inputs: int,
    out: Pointer,
    weights: int,
    strip_bytes: int,
    ahead: int,
    ahead_step: int,
) -> None:
    """`multiply_packed` for one row and four strips."""
    _row_tile(1, 4, kind, x, 0, inputs, out, 0, False, weights, strip_bytes, ahead, ahead_step)


@kernel
def add_gathered(
    rows: int,
    strips: int,
    item_size: int,
    x: Pointer,
    x_stride: int,
    inputs: int,
    out: Pointer,
    out_stride: int,
    base: int,
    slots: Pointer,
    slot_bytes: int,
    ahead_base: int,
    ahead_slots: Pointer,
) -> None:
    """`out += x @ values`, where input i's values lie in `slots[i]`. Prefetches other slots."""
    steps = (inputs + 1) // 2 if in_pairs(item_size) else inputs
    _gathered_tile(
        rows, strips, item_size, x, x_stride, steps, out, out_stride,
        base, slots, inputs - 1, slot_bytes, ahead_base, ahead_slots,
    )  # fmt: skip


@kernel
def strips_at_once(rows: int) -> int:
    """Two when registers allow: few rows need the extra chains to hide each one's latency."""
    return 2 if min(rows, TILE_ROWS) <= PANEL_TILE_ROWS else 1


@kernel
def tile_height(rows_left: int) -> int:
    """Full tiles, except that the last two share their rows, since a low tile is slow."""
    if TILE_ROWS < rows_left < 2 * TILE_ROWS - 2:
        return (rows_left + 1) // 2
    return min(rows_left, TILE_ROWS)
