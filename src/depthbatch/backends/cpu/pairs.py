"""bfloat16 dot products, which multiply a pair of inputs at the cost of one.

Both factors are bfloat16, so activations are rounded to it, as on a GPU. Sums are float32.
"""

from llvmlite import ir

from depthbatch.backends.cpu.jit import I32, INT, VOID, Record, call, floats, instruction, kernel
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import BFLOAT16_DOT, HAS_DOT_INSTRUCTION, LANES
from depthbatch.backends.cpu.vectors import (
    FLOATS,
    VECTOR,
    WORDS,
    ZERO,
    emit_address,
    emit_fma,
    emit_rounded,
    emit_store,
    emit_widen,
    load,
)
from depthbatch.core.arrays import round_up


class _BFloat16(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16 = _BFloat16()
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def emit_dot(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """Each word of `x` and `y` is a pair. Without the instruction this serves only tests."""
    if HAS_DOT_INSTRUCTION:
        pairs = [b.bitcast(words, ir.VectorType(_BFLOAT16, 2 * LANES)) for words in (x, y)]
        return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    (x_low, x_high), (y_low, y_high) = (emit_widen(b, b.bitcast(v, WORDS)) for v in (x, y))
    return emit_fma(b, x_low, y_low, emit_fma(b, x_high, y_high, total))


def emit_paired(b: ir.IRBuilder, first: ir.Value, second: ir.Value) -> list[ir.Value]:
    """From two inputs' strips, the two vectors of columns with a pair in each word."""
    halves = [b.bitcast(strip, _HALVES) for strip in (first, second)]
    orders = (
        [2 * lane + half + 2 * LANES * source for lane in range(LANES) for source in (0, 1)]
        for half in (0, 1)
    )
    mask = ir.VectorType(I32, 2 * LANES)
    return [b.bitcast(b.shuffle_vector(*halves, mask(order)), FLOATS) for order in orders]


@instruction(VOID, INT, INT, VECTOR)
def store_pairs(b: ir.IRBuilder, address: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Round a vector into a plain array of bfloat16, so that neighbours share a word."""
    if HAS_DOT_INSTRUCTION:
        kind = ir.VectorType(_BFLOAT16, LANES)
        rounded = call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", kind, x)
    else:
        kind = ir.VectorType(_HALVES.element, LANES)
        rounded = b.trunc(b.lshr(emit_rounded(b, x), WORDS(16)), kind)
    emit_store(b, emit_address(b, b.add(address, b.add(index, index))), rounded)


@kernel
def in_pairs(item_size: int) -> bool:
    return BFLOAT16_DOT and item_size == 2


def paired_width(inputs: int) -> int:
    """In words: whole vectors of 16-bit inputs."""
    return round_up(inputs, LANES) // 2


@kernel
def run_pairing(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        x, out = floats(op.x, row * op.x_stride), op.out + 4 * row * op.stride
        if op.width % 2:
            x[op.width] = ZERO  # it meets a weight of zero, which would not hide a NaN
        for i in range(0, op.width, LANES):
            store_pairs(out, i, load(x, i))
