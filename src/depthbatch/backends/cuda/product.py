"""A matrix product in a fixed order: each output is one chain over the inputs, whatever the batch.

cuBLAS splits that chain differently at each batch size. This one also applies gates, takes
quantized weights, and gives float32 results from bfloat16 operands, which logits need.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.quantized import decode_block
from depthbatch.backends.cuda.rowwise import constant, gated
from depthbatch.backends.cuda.tiles import MMA_ROWS, Tile


def product(x: Tensor, matrix: Matrix, dtype: torch.dtype, tile: Tile) -> Tensor:
    (rows, inputs), outputs = x.shape, len(matrix.weight)
    out = x.new_empty(rows, matrix.width, dtype=dtype)
    left, right = x if matrix.order is None else x.index_select(1, matrix.order), matrix.weight
    if tile.tma:
        left = TensorDescriptor.from_tensor(left, [tile.rows, tile.inputs])
        right = TensorDescriptor.from_tensor(right, [tile.outputs, tile.inputs])
    # wgmma needs 64 rows in its left operand, and only that one can be converted from int8.
    weights_first = tile.tma and (tile.rows < MMA_ROWS or matrix.scales is not None)
    weights_first |= matrix.coding is not None
    # Neighbours in the grid share a panel of weights, which then leaves memory only once.
    _product[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))](
        left, right, *matrix.decoding, matrix.scales, matrix.bias, matrix.gain, out, rows, outputs,
        inputs, out.shape[1], constant(matrix.activation), matrix.coding and tuple(matrix.coding),
        tile.rows, tile.outputs, tile.inputs, tile.tma, weights_first,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor, weight: tl.tensor, groups: tl.tensor, blocks: tl.tensor, table: tl.tensor,
    scales: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    out: tl.tensor, rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TMA: tl.constexpr, WEIGHTS_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    top, left = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    wait_for_previous()
    total = tl.zeros((OUTPUTS, ROWS) if WEIGHTS_FIRST else (ROWS, OUTPUTS), tl.float32)
    for start in range(0, inputs, INPUTS):
        a = load_block(x, top, start, rows, inputs, ROWS, INPUTS, TMA)
        if CODING is None:
            b = load_block(weight, left, start, outputs, inputs, OUTPUTS, INPUTS, TMA).to(a.dtype)
        else:
            own = left + tl.arange(0, OUTPUTS)[:, None]
            b = decode_block(
                weight, groups, blocks, table, own, own < outputs, start, inputs, INPUTS, CODING
            ).to(a.dtype)
        if WEIGHTS_FIRST:
            total = tl.dot(b, a.T, total, input_precision="ieee")
        else:
            total = tl.dot(a, b.T, total, input_precision="ieee")
    if WEIGHTS_FIRST:
        total = total.T
    row = top + tl.arange(0, ROWS)[:, None]
    finish(total, scales, bias, gain, 0, out, row, row < rows, left, outputs, width, ACTIVATION)


@triton.jit
def finish(
    total: tl.tensor, scales: tl.tensor, bias: tl.tensor, gain: tl.tensor, offset: tl.tensor,
    out: tl.tensor, row: tl.tensor, real: tl.tensor, left: tl.tensor, outputs: tl.tensor,
    width: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Turn the sums of the outputs from `left` into results. The vectors start at `offset`."""
    column = left + tl.arange(0, total.shape[1])[None, :]
    if scales is not None:
        total *= tl.load(scales + offset + column, column < outputs, 0.0)
    if bias is not None:
        total += tl.load(bias + offset + column, column < outputs, 0.0).to(tl.float32)
    if gain is not None:
        total *= tl.load(gain + offset + column, column < outputs, 0.0)
    if ACTIVATION is not None:
        total = gated(total, ACTIVATION)
        column = left // 2 + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + row.to(tl.int64) * width + column, total, real & (column < width))


@triton.jit
def load_block(
    source: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    HIGH: tl.constexpr, WIDE: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With zeros past the edges."""
    if TMA:
        block = source.load([top, left])
    else:
        row, column = top + tl.arange(0, HIGH)[:, None], left + tl.arange(0, WIDE)[None, :]
        inside = (row < height) & (column < width)
        block = tl.load(source + row.to(tl.int64) * width + column, inside, 0.0)
    return block
