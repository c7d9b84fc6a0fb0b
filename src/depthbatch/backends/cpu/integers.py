"""The arithmetic of `--quantization int8`: 8-bit weights times 16-bit activations.

Activations have outliers that 8 bits would not hold, and 16 still multiply faster than floats.
Inputs go in pairs, since one instruction multiplies both and adds them.
"""

import numpy as np
from llvmlite import ir

from depthbatch.backends.cpu.jit import (
    I8,
    I32,
    INT,
    VOID,
    Record,
    call,
    floats,
    instruction,
    kernel,
)
from depthbatch.backends.cpu.pairs import paired_width
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import LANES, PAIR_PRODUCT
from depthbatch.backends.cpu.vectors import (
    FLOATS,
    VECTOR,
    WORDS,
    ZERO,
    emit_address,
    emit_load,
    emit_splat,
    emit_store,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
)

LARGEST_WEIGHT = 127
_LARGEST_INPUT = np.float32(32767)
SUM_PAIRS = 256  # 2 * 256 * 127 * 32767 just fits in 31 bits; then a sum goes on as a float
_LEAST_PEAK = np.float32(1e-30)

_I16 = ir.IntType(16)
_PAIRS = ir.VectorType(_I16, 2 * LANES)


def emit_weight_pairs(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Two inputs' weights for each of a vector's columns."""
    return b.sext(emit_load(b, emit_address(b, address), ir.VectorType(I8, 2 * LANES)), _PAIRS)


def emit_input_pair(b: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return b.bitcast(emit_splat(b, word), _PAIRS)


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


@instruction(VOID, INT, VECTOR)
def _store_rounded(b: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    # Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits.
    bits = b.bitcast(b.fadd(x, FLOATS(1.5 * 2**23)), WORDS)
    emit_store(b, emit_address(b, address), b.trunc(bits, ir.VectorType(_I16, LANES)))


def quantized_width(inputs: int) -> int:
    """In words: the inputs, then their scale."""
    return paired_width(inputs) + 1


@kernel
def run_quantize(op: Record, task: int) -> None:
    """Each row has its own scale, which is its last word, so it never depends on its batch."""
    whole = op.width - op.width % LANES
    for row in task_rows(op, task):
        x, out = floats(op.x, row * op.x_stride), op.out + 4 * row * op.stride
        peaks, faults = splat(_LEAST_PEAK), splat(ZERO)
        for i in range(0, whole, LANES):
            values = load(x, i)
            peaks = maximum(peaks, maximum(values, splat(ZERO) - values))
            faults = fma(values, splat(ZERO), faults)  # integers cannot carry a NaN: the scale does
        peak, fault = lane_max(peaks), lane_sum(faults)
        for i in range(whole, op.width):
            peak, fault = max(peak, abs(x[i])), fault + x[i] * ZERO
        factor = splat(_LARGEST_INPUT / peak)
        for i in range(0, op.width, LANES):
            _store_rounded(out + 2 * i, load(x, i) * factor)
        floats(out, op.stride - 1)[0] = peak / _LARGEST_INPUT + fault
