"""A vector of floats as a value in kernels, with its arithmetic.

bfloat16 is stored in strips: word i holds column i in its low half and column LANES + i in its
high half, so one shift and one mask widen a load into two vectors.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from depthbatch.backends.cpu.jit import (
    FLOAT,
    FLOAT_POINTER,
    I8,
    I16,
    I32,
    I64,
    INT,
    VOID,
    call,
    instruction,
)
from depthbatch.backends.cpu.target import HAS_FLOAT16, HAS_FMA, LANES
from depthbatch.weights.formats import numpy_type

FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
ZERO, ONE, INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)
CACHE_LINE = 64
# How far ahead to fetch streams that are read once. So near, the processor's own prefetcher leads.
NEAR_BYTES = 384
# Adding it rounds a float to an integer, which is left in the low bits.
ROUNDER = FLOATS(1.5 * 2**23)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("FloatVector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_load(b: ir.IRBuilder, pointer: ir.Value, kind: ir.Type = FLOATS) -> ir.Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=4)


def emit_store(b: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = b.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return b.shuffle_vector(first, first, WORDS(0))


def emit_fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    if HAS_FMA:
        return call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)
    return b.fadd(b.fmul(x, y), z)


def emit_widen(b: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    halves = b.shl(words, WORDS(16)), b.and_(words, WORDS(-65536))
    return [b.bitcast(half, FLOATS) for half in halves]


def emit_rounded(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Words whose high halves are the nearest bfloat16, with ties to even."""
    bits = b.bitcast(x, WORDS)
    return b.add(b.add(bits, WORDS(0x7FFF)), b.and_(b.lshr(bits, WORDS(16)), WORDS(1)))


def emit_address(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.inttoptr(address, I8.as_pointer())


def emit_numbers(b: ir.IRBuilder, address: ir.Value, kind: str) -> ir.Value:
    """Load a vector of any of `weights/formats.py`'s number types, as floats."""
    narrow = ir.VectorType(ir.IntType(8 * numpy_type(kind).itemsize), LANES)
    stored = b.load(b.bitcast(emit_address(b, address), narrow.as_pointer()), align=1)
    if kind == "float32":
        return b.bitcast(stored, FLOATS)
    if kind == "float16":
        return _emit_float16(b, stored)
    if kind == "e4m3":  # its bits, put in a float16, give a 256th of it
        halves = ir.VectorType(I16, LANES)
        bits = b.and_(b.shl(b.sext(stored, halves), halves(7)), halves(0xBF80))
        return b.fmul(_emit_float16(b, bits), FLOATS(256.0))
    if kind in ("bfloat16", "e8m0"):
        shift = WORDS(16 if kind == "bfloat16" else 23)
        return b.bitcast(b.shl(b.zext(stored, WORDS), shift), FLOATS)
    return b.sitofp((b.sext if kind == "int8" else b.zext)(stored, WORDS), FLOATS)


def _emit_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    if HAS_FLOAT16:
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    moved = b.and_(b.shl(b.sext(bits, WORDS), WORDS(13)), WORDS(0x8FFFE000))
    return b.fmul(b.bitcast(moved, FLOATS), FLOATS(2.0**112))


def emit_store_rounded(b: ir.IRBuilder, address: ir.Value, x: ir.Value, kind: ir.Type) -> None:
    bits = b.bitcast(b.fadd(x, ROUNDER), WORDS)
    emit_store(b, emit_address(b, address), b.trunc(bits, ir.VectorType(kind, LANES)))


def emit_prefetch(b: ir.IRBuilder, address: ir.Value) -> None:
    """Ask for a line in the second-level cache. Any address will do: it never faults."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), emit_address(b, address), I32(0), I32(2), I32(1))


def emit_prefetches(b: ir.IRBuilder, address: ir.Value, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        emit_prefetch(b, b.add(address, I64(offset)))


def _emit_maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_fold(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    half = LANES // 2
    while half:
        x = combine(b, x, b.shuffle_vector(x, x, WORDS([i ^ half for i in range(LANES)])))
        half //= 2
    return b.extract_element(x, I32(0))


splat = instruction(VECTOR, FLOAT)(emit_splat)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
maximum = instruction(VECTOR, VECTOR, VECTOR)(_emit_maximum)
prefetch = instruction(VOID, INT)(emit_prefetch)

_OPERATORS: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}
for _operator, _emit in _OPERATORS.items():
    instruction(VECTOR, VECTOR, VECTOR, of=_operator)(_emit)


@instruction(VECTOR, FLOAT_POINTER, INT)
def load(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return emit_load(b, b.gep(pointer, [index]))


@instruction(VOID, FLOAT_POINTER, INT, VECTOR)
def store(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    emit_store(b, b.gep(pointer, [index]), value)


@instruction(VOID, INT, VECTOR, VECTOR)
def store_bfloat16(b: ir.IRBuilder, address: ir.Value, low: ir.Value, high: ir.Value) -> None:
    """Store a strip."""
    low, high = emit_rounded(b, low), emit_rounded(b, high)
    words = b.or_(b.lshr(low, WORDS(16)), b.and_(high, WORDS(-65536)))
    emit_store(b, emit_address(b, address), words)


@instruction(VECTOR, VECTOR)
def rounded(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The nearest integer, for numbers under 2^22."""
    return b.fsub(b.fadd(x, ROUNDER), ROUNDER)


@instruction(VECTOR, VECTOR)
def absolute(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@instruction(FLOAT, VECTOR)
def lane_sum(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_fold(b, x, ir.IRBuilder.fadd)


@instruction(FLOAT, VECTOR)
def lane_max(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_fold(b, x, _emit_maximum)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(b: ir.IRBuilder, x: ir.Value, limit: ir.Value, value: ir.Value) -> ir.Value:
    """`value` in the lanes where `x >= limit`, and zero in the others."""
    return b.select(b.fcmp_ordered(">=", x, limit), value, FLOATS(0.0))


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(
    b: ir.IRBuilder, x: ir.Value, limit: ir.Value, value: ir.Value, other: ir.Value
) -> ir.Value:
    return b.select(b.fcmp_ordered("<", x, limit), value, other)


@instruction(VECTOR, VECTOR)
def gelu(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """With erf to within 3e-7, by formula 7.1.28 of Abramowitz and Stegun."""
    size = call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)
    terms = 1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638
    # They are for x / sqrt(2). The 16th power is also to hold a factor of 2.
    scaled = [FLOATS(term * 2 ** (1 / 16 - degree / 2)) for degree, term in enumerate(terms)]
    series = scaled.pop()
    while scaled:
        series = emit_fma(b, series, size, scaled.pop())
    for _ in range(4):
        series = b.fmul(series, series)
    return b.fsub(_emit_maximum(b, FLOATS(0.0), x), b.fdiv(size, series))


@instruction(VECTOR, VECTOR)
def exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e^x to float32's precision: exactly 1 at 0, and 0 under -60.

    Results so small count for nothing beside a 1, and their products would be denormal and slow.
    """
    x = b.select(b.fcmp_ordered(">", x, FLOATS(60.0)), FLOATS(60.0), x)
    shifted = emit_fma(b, x, FLOATS(math.log2(math.e)), ROUNDER)
    power = b.fsub(shifted, ROUNDER)
    ln2_high = 355 / 512  # few bits, so that its product with the power is exact
    rest = emit_fma(b, power, FLOATS(-ln2_high), x)
    rest = emit_fma(b, power, FLOATS(ln2_high - math.log(2)), rest)
    series = FLOATS(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = emit_fma(b, series, rest, FLOATS(1 / math.factorial(degree)))
    scale = b.add(b.shl(b.bitcast(shifted, WORDS), WORDS(23)), WORDS(127 << 23))
    result = b.fmul(series, b.bitcast(scale, FLOATS))
    return b.select(b.fcmp_ordered("<", x, FLOATS(-60.0)), FLOATS(0.0), result)
