"""Kernels that take each row on its own: norms with their residuals, gates and angles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.rows import POSITION, WORDS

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
        count, width, block.rows, block.lanes, num_warps=block.warps, launch_pdl=overlaps(),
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
    if second is not None:
        weight = tl.load(second + lane, lane < WIDTH, 0.0)
    if first is not None:
        inner_weight = tl.load(first + lane, lane < WIDTH, 0.0)
    wait_for_previous()
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    if add is not None:
        residual = tl.load(add + at, inside, 0.0)
    if first is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + first_epsilon) * inner_weight
    if add is not None:
        x += residual
    if summed is not None:
        tl.store(summed + at, x, inside)
    if second is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + second_epsilon) * weight
        tl.store(normed + at, x, inside)


def gate(both: Tensor) -> Tensor:
    """`gated` of a matrix, whose outputs alternate between gate and up."""
    count, width = len(both), both.shape[1] // 2
    out = both.new_empty(count, width)
    grid = (triton.cdiv(out.numel(), _GATE_BLOCK),)
    _gate[grid](both, out, count, width, _GATE_BLOCK, launch_pdl=overlaps())
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    both: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first, size = tl.program_id(0).to(tl.int64) * BLOCK, count.to(tl.int64) * WIDTH
    source = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    at = first + tl.arange(0, BLOCK)[None, :]
    wait_for_previous()
    pairs = tl.load(both + source, source < 2 * size, 0.0).to(tl.float32)
    tl.store(out + at, gated(pairs), at < size)


@triton.jit
def gated(pairs: tl.tensor) -> tl.tensor:
    """`silu(even columns) * odd columns`."""
    x, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return x / (1 + tl.exp(-x)) * up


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
