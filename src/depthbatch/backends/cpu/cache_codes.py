"""The 8-bit cache: a head's key or value as a byte for each number, and then a scale."""

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.integers import measure, with_fault
from depthbatch.backends.cpu.jit import I8, INT, VOID, Pointer, floats, instruction, kernel
from depthbatch.backends.cpu.narrowing import store_bytes
from depthbatch.backends.cpu.quantized import LARGEST_BYTE
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import (
    FLOATS,
    ROUNDER,
    VECTOR,
    WORDS,
    emit_address,
    emit_fma,
    emit_numbers,
    emit_store,
    load,
    splat,
    store,
)
from depthbatch.weights.formats import FP8_LARGEST

CODINGS = {"int8": 1, "fp8": 2}
_FP8 = CODINGS["fp8"]

_load_int8 = instruction(VECTOR, INT)(lambda b, address: emit_numbers(b, address, "int8"))
_load_fp8 = instruction(VECTOR, INT)(lambda b, address: emit_numbers(b, address, "e4m3"))


@instruction(VOID, INT, VECTOR)
def _store_fp8(b: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    """As `to_fp8` does."""
    signed = b.bitcast(x, WORDS)
    bits = b.and_(signed, WORDS(0x7FFFFFFF))
    size, is_odd = b.bitcast(bits, FLOATS), b.and_(b.lshr(bits, WORDS(20)), WORDS(1))
    normal = b.lshr(b.add(b.add(bits, is_odd), WORDS(0x7FFFF - (120 << 23))), WORDS(20))
    small = b.bitcast(emit_fma(b, size, FLOATS(512.0), ROUNDER), WORDS)
    codes = b.select(b.fcmp_ordered("<", size, FLOATS(2.0**-6)), small, normal)
    codes = b.or_(codes, b.and_(b.lshr(signed, WORDS(24)), WORDS(128)))
    emit_store(b, emit_address(b, address), b.trunc(codes, ir.VectorType(I8, LANES)))


@kernel
def encode(coding: int, x: Pointer, size: int, cell: int) -> None:
    peak, squares = measure(x, size)
    scale = peak / np.float32(FP8_LARGEST if coding == _FP8 else LARGEST_BYTE)
    for i in range(0, size, LANES):
        if coding == _FP8:
            _store_fp8(cell + i, load(x, i) / splat(scale))
        else:
            store_bytes(cell + i, load(x, i) / splat(scale))
    floats(cell + size, 0)[0] = with_fault(scale, squares)


@kernel
def decode(coding: int, cell: int, size: int, out: Pointer) -> None:
    scale = splat(floats(cell + size, 0)[0])
    for i in range(0, size, LANES):
        store(out, i, (_load_fp8(cell + i) if coding == _FP8 else _load_int8(cell + i)) * scale)
