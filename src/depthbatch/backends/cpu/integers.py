"""Integer products: 8-bit or 16-bit weights, times 16-bit activations.

One instruction multiplies a pair of inputs and adds them, which is faster than floats. Sums have
32 bits, and become floats after each *span* of inputs. None overflows: a dot product is at most
the product of two lengths, and the scales keep the lengths of weights and activations small enough.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.jit import (
    I8,
    I16,
    I32,
    INT,
    VOID,
    Pointer,
    Record,
    call,
    floats,
    instruction,
    kernel,
)
from depthbatch.backends.cpu.pairs import paired_width
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import BYTE_LOOKUP, BYTE_PRODUCT, LANES, PAIR_PRODUCT, STRIP
from depthbatch.backends.cpu.vectors import (
    INFINITY,
    ONE,
    SHORTS,
    VECTOR,
    WORDS,
    ZERO,
    absolute,
    emit_address,
    emit_load,
    emit_splat,
    emit_store_rounded,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
)
from depthbatch.core.arrays import Floats

LARGEST_INPUT = np.float32(32767)
SPAN_PAIRS = 256
_SPAN = 2 * SPAN_PAIRS
_LARGEST_INT8 = 127
_LONGEST_WEIGHTS = {"int8": _LARGEST_INT8 * math.sqrt(_SPAN), "int16": 32700}  # of a span
INTEGER_TYPES = tuple(_LONGEST_WEIGHTS)
_ROUNDING = math.sqrt(_SPAN)  # twice what rounding can add to a length
_LEAST_PEAK, _LEAST_LENGTH = np.float32(1e-30), np.float32(1e-15)  # under it, squares are lost

_BYTES = ir.VectorType(I8, 4 * LANES)


def weight_scales(weights: Floats, kind: str) -> Floats:
    """For each line of weights, what one step of its integers is worth.

    For int16 it is a power of two, so that all but the smallest bfloat16 weights stay exact.
    """
    if kind == "int8":
        return np.asarray(np.maximum(np.abs(weights).max(-1) / _LARGEST_INT8, _LEAST_PEAK))
    spans = np.split(weights, range(_SPAN, weights.shape[-1], _SPAN), axis=-1)
    longest = np.sqrt(np.max([np.vecdot(span, span) for span in spans], axis=0))
    least = np.maximum(longest, _LEAST_LENGTH) / _LONGEST_WEIGHTS[kind]
    return np.asarray(np.ldexp(1 + 0 * least, np.frexp(least)[1]))  # times 0, to pass a NaN on


def longest_inputs(kind: str) -> float:
    """The length of a span of activations that no weights of this type can make overflow."""
    return 2**31 / (_LONGEST_WEIGHTS[kind] + _ROUNDING) - _ROUNDING


def emit_weight_pairs(b: ir.IRBuilder, address: ir.Value, bits: int) -> ir.Value:
    """Two inputs' weights for each of a vector's columns."""
    stored = emit_load(b, emit_address(b, address), ir.VectorType(ir.IntType(bits), 2 * LANES))
    return b.sext(stored, SHORTS)


def emit_input_pair(b: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return b.bitcast(emit_splat(b, word), SHORTS)


def emit_add_pairs(b: ir.IRBuilder, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """LLVM makes one VNNI instruction of this, where there is one."""
    if PAIR_PRODUCT:
        return b.add(total, call(b, PAIR_PRODUCT, WORDS, x, weights))
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(x, wide), b.sext(weights, wide))
    for first in (0, 1):
        half = b.shuffle_vector(products, products, WORDS(list(range(first, 2 * LANES, 2))))
        total = b.add(total, half)
    return total


def emit_byte_pairs(b: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Multiply the bytes of two vectors of words, and add neighbours, in 16 bits."""
    if BYTE_PRODUCT:
        return call(b, BYTE_PRODUCT, SHORTS, b.bitcast(unsigned, _BYTES), b.bitcast(signed, _BYTES))
    x, y, eight = b.bitcast(unsigned, SHORTS), b.bitcast(signed, SHORTS), SHORTS(8)
    low = b.mul(b.and_(x, SHORTS(255)), b.ashr(b.shl(y, eight), eight))
    return b.add(low, b.mul(b.lshr(x, eight), b.ashr(y, eight)))


def emit_lookup(b: ir.IRBuilder, table: Sequence[int], words: ir.Value) -> ir.Value:
    """Replace each byte by its entry in a table of 16."""
    codes, entries = b.bitcast(words, _BYTES), _BYTES(list(table) * (LANES // 4))
    if BYTE_LOOKUP:
        return b.bitcast(call(b, BYTE_LOOKUP, _BYTES, entries, codes), WORDS)
    found = _BYTES(0)
    for code, entry in enumerate(table):
        found = b.select(b.icmp_unsigned("==", codes, _BYTES(code)), _BYTES(entry), found)
    return b.bitcast(found, WORDS)


@instruction(VOID, INT, VECTOR)
def store_shorts(b: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    emit_store_rounded(b, address, x, I16)


@kernel
def measure(x: Pointer, count: int) -> tuple[Any, Any]:
    """The largest size, and the sum of squares, of whole strips.

    Integers cannot carry a NaN, so their scale must take it from the squares.
    """
    peaks, squares, more_squares = splat(_LEAST_PEAK), splat(ZERO), splat(ZERO)
    for i in range(0, count, STRIP):
        low, high = load(x, i), load(x, i + LANES)
        peaks = maximum(peaks, maximum(absolute(low), absolute(high)))
        squares, more_squares = fma(low, low, squares), fma(high, high, more_squares)
    return lane_max(peaks), lane_sum(squares + more_squares)


@kernel
def with_fault(scale: Any, squares: Any) -> Any:
    """A NaN if an input was one, or was infinite."""
    return scale + scale * ZERO if squares == squares else squares


def quantized_width(inputs: int) -> int:
    """In words. Each span is its scale and then its inputs."""
    return paired_width(inputs) + math.ceil(inputs / _SPAN)


@kernel
def run_quantize(op: Record, task: int) -> None:
    """`scale` is the greatest length of a span. No row's scales depend on its batch."""
    for row in task_rows(op, task):
        out = op.out + 4 * row * op.stride
        for first in range(0, op.width, _SPAN):
            x, count = floats(op.x, row * op.x_stride + first), min(_SPAN, op.width - first)
            whole = count - count % STRIP
            peak, squares = measure(x, whole)
            for i in range(whole, count):
                peak, squares = max(peak, abs(x[i])), squares + x[i] * x[i]
            length = np.sqrt(squares)
            if not _LEAST_LENGTH < length < INFINITY:
                length = peak * np.sqrt(np.float32(count))
            scale = max(peak / LARGEST_INPUT, length / op.scale)
            floats(out, 0)[0] = with_fault(scale, squares)
            factor = splat(ONE / scale)
            for i in range(0, count, LANES):
                store_shorts(out + 4 + 2 * i, load(x, i) * factor)
            out += 4 + 2 * _SPAN
