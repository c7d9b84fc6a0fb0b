"""A matrix product in a fixed order: each output is one chain over the inputs, whatever the batch.

cuBLAS splits that chain differently at each batch size. This one also gives float32 results from
bfloat16 operands, which logits need.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.kernels.triton.matrix import Matrix
from depthbatch.kernels.triton.overlap import overlaps, prefetch, take_turn
from depthbatch.kernels.triton.rowwise import gated

_AHEAD_BYTES = 12 << 20
_SHARED_BYTES = 96 << 10  # what every card from sm_80 on gives a program


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(rows: int, outputs: int, dtype: torch.dtype, processors: int) -> Tile:
    """The largest that leaves no processor without work."""
    if dtype == torch.float32:  # no tensor cores: they would round to 10 bits
        return Tile(32, 64, 32, 4, 3)
    high, wide = min(128, max(16, triton.next_power_of_2(rows))), 128
    while wide > 16 and triton.cdiv(rows, high) * triton.cdiv(outputs, wide) < 0.9 * processors:
        high, wide = (high // 2, wide) if high > max(wide, 64) else (high, wide // 2)
    deep = min(256, 8192 // max(high, wide))
    stages = min(4, _SHARED_BYTES // (2 * deep * (high + wide)))
    return Tile(high, wide, deep, 8 if high * wide >= 128 * 128 else 4, stages)


def product(x: Tensor, matrix: Matrix, dtype: torch.dtype, tile: Tile) -> Tensor:
    weight, is_gated = matrix.weight, matrix.gated
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs // (1 + is_gated), dtype=dtype)
    ahead = min(inputs, _AHEAD_BYTES // (outputs * weight.itemsize)) // 128 * 128
    ahead *= rows <= 128 and inputs % 16 == 0
    # Neighbours in the grid share a panel of weights, which then leaves memory only once.
    _product[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))](
        x, weight, matrix.scales, matrix.bias, out, rows, outputs, inputs, ahead, is_gated,
        tile.rows, tile.outputs, tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "ahead"])
def _product(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, ahead: tl.tensor, GATED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    if (ahead > 0) & (tl.program_id(0) == 0):
        PIECES: tl.constexpr = max(1, 128 // OUTPUTS)
        piece = tl.arange(0, OUTPUTS * PIECES)
        line = tl.minimum(tl.program_id(1) * OUTPUTS + piece // PIECES, outputs - 1)
        starts = weight + line.to(tl.int64) * inputs + piece % PIECES * (ahead // PIECES)
        prefetch(starts, ahead // PIECES * (weight.dtype.element_ty.primitive_bitwidth // 8))
    take_turn()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    lane = tl.arange(0, INPUTS)
    left = x + row.to(tl.int64) * inputs + lane[None, :]
    right = weight + column.to(tl.int64) * inputs + lane[:, None]
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, inputs, INPUTS):
        inside = lane < inputs - start
        a = tl.load(left + start, (row < rows) & inside[None, :], 0.0)
        b = tl.load(right + start, (column < outputs) & inside[:, None], 0.0)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + column, column < outputs, 0.0)
    if bias is not None:
        total += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    if GATED:
        total, outputs = gated(total), outputs // 2
        column = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
    tl.store(out + row.to(tl.int64) * outputs + column, total, (row < rows) & (column < outputs))
