"""Integer products, and `--quantization int8`: 8-bit weights times 16-bit activations.

Activations have outliers that 8 bits would not hold, and 16 still multiply faster than floats.
Inputs go in pairs, since one instruction multiplies both and adds them.
"""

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
from depthbatch.backends.cpu.target import BYTE_LOOKUP, BYTE_PRODUCT, LANES, PAIR_PRODUCT
from depthbatch.backends.cpu.vectors import (
    SHORTS,
    VECTOR,
    WORDS,
    ZERO,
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

LARGEST_WEIGHT = 127
LARGEST_INPUT = np.float32(32767)
SUM_PAIRS = 256  # 2 * 256 * 127 * 32767 just fits in 31 bits; then a sum goes on as a float
_LEAST_PEAK = np.float32(1e-30)

_BYTES = ir.VectorType(I8, 4 * LANES)


def emit_weight_pairs(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Two inputs' weights for each of a vector's columns."""
    return b.sext(emit_load(b, emit_address(b, address), ir.VectorType(I8, 2 * LANES)), SHORTS)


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
def find_peak(x: Pointer, first: int, end: int) -> tuple[float, Any]:
    """The largest size in whole vectors, and a vector of zeros that has a NaN if they have a fault.

    Integers cannot carry a NaN, so their scale must.
    """
    peaks, faults = splat(_LEAST_PEAK), splat(ZERO)
    for i in range(first, end, LANES):
        values = load(x, i)
        peaks = maximum(peaks, maximum(values, splat(ZERO) - values))
        faults = fma(values, splat(ZERO), faults)
    return lane_max(peaks), faults


def quantized_width(inputs: int) -> int:
    """In words: the inputs, then their scale."""
    return paired_width(inputs) + 1


@kernel
def run_quantize(op: Record, task: int) -> None:
    """Each row has its own scale, which is its last word, so it never depends on its batch."""
    whole = op.width - op.width % LANES
    for row in task_rows(op, task):
        x, out = floats(op.x, row * op.x_stride), op.out + 4 * row * op.stride
        peak, faults = find_peak(x, 0, whole)
        fault = lane_sum(faults)
        for i in range(whole, op.width):
            peak, fault = max(peak, abs(x[i])), fault + x[i] * ZERO
        factor = splat(LARGEST_INPUT / peak)
        for i in range(0, op.width, LANES):
            store_shorts(out + 2 * i, load(x, i) * factor)
        floats(out, op.stride - 1)[0] = peak / LARGEST_INPUT + fault
