"""Kernels that take each row on its own: norms with their residuals, gates and angles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.kernels.triton.rows import POSITION, WORDS

_GATE_BLOCK = 1024


class RowBlock(NamedTuple):
    """A program's share of a batch. It depends on the width alone, and so do the sums."""

    rows: int
    lanes: int
    warps: int

    @classmethod
    def of(cls, width: int) -> "RowBlock":
        lanes = triton.next_power_of_2(width)
        return cls(min(32, max(1, 2048 // lanes)), lanes, 8 if lanes <= 4096 else 16)


class Scale(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    epsilon: float


def norm_add_norm(
    x: Tensor, first: Scale | None, add: Tensor | None, second: Scale | None, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """`y = first(x) + add` in float32, and `second(y)` in `dtype`, each if it has any work."""
    count, width = x.shape
    summed = None if first is None and add is None else torch.empty_like(x, dtype=torch.float32)
    normed = None if second is None else torch.empty_like(x, dtype=dtype)
    block = RowBlock.of(width)
    _norm_add_norm[(triton.cdiv(count, block.rows),)](
        x, *(first or (None, 0.0)), add, summed, *(second or (None, 0.0)), normed,
        count, width, block.rows, block.lanes, num_warps=block.warps,
    )  # fmt: skip
    return summed, normed


@triton.jit(do_not_specialize=["count"])
def _norm_add_norm(
    source: tl.tensor, first: tl.tensor, first_epsilon: tl.tensor, add: tl.tensor,
    summed: tl.tensor, second: tl.tensor, second_epsilon: tl.tensor, normed: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    inside = (row < count) & (lane < WIDTH)
    at = row.to(tl.int64) * WIDTH + lane
    # Every load comes before the first sum, so that their waits overlap.
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    if add is not None:
        residual = tl.load(add + at, inside, 0.0)
    if second is not None:
        weight = tl.load(second + lane, lane < WIDTH, 0.0)
    if first is not None:
        inner_weight = tl.load(first + lane, lane < WIDTH, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + first_epsilon) * inner_weight
    if add is not None:
        x += residual
    if summed is not None:
        tl.store(summed + at, x, inside)
    if second is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + second_epsilon) * weight
        tl.store(normed + at, x, inside)


def gate(both: Tensor) -> Tensor:
    """`silu(left half) * right half`."""
    count, width = len(both), both.shape[1] // 2
    out = both.new_empty(count, width)
    _gate[(triton.cdiv(out.numel(), _GATE_BLOCK),)](both, out, count, width, _GATE_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    both: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    left = both + at + row * WIDTH
    x = tl.load(left, row < count, 0.0).to(tl.float32)
    up = tl.load(left + WIDTH, row < count, 0.0).to(tl.float32)
    tl.store(out + at, x / (1 + tl.exp(-x)) * up, row < count)


def rotation(rows: Tensor, frequencies: Tensor) -> Tensor:
    half = len(frequencies)
    out = frequencies.new_empty(len(rows), 2 * half)
    _rotation[(triton.cdiv(len(rows) * half, 128),)](rows, frequencies, out, len(rows), half, 128)
    return out


@triton.jit(do_not_specialize=["count"])
def _rotation(
    rows: tl.tensor, frequencies: tl.tensor, out: tl.tensor, count: tl.tensor,
    HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = at // HALF
    position = tl.load(rows + row * WORDS + POSITION, row < count, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + at % HALF)
    tl.store(out + at + row * HALF, tl.cos(angle), row < count)
    tl.store(out + at + row * HALF + HALF, tl.sin(angle), row < count)
