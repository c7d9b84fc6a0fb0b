"""A matrix product in a fixed order: each output is one chain over the inputs, whatever the batch.

cuBLAS splits that chain differently at each batch size. This one also gives float32 results from
bfloat16 operands, which logits need.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tile: Tile
) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight)
    out = x.new_empty(rows, outputs, dtype=dtype)
    # Neighbours in the grid share a panel of weights, which then leaves memory only once.
    _product[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))](
        x, weight, bias, out, rows, outputs, inputs, tile.rows, tile.outputs, tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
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
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    tl.store(out + row.to(tl.int64) * outputs + column, total, (row < rows) & (column < outputs))
