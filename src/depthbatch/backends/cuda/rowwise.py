"""Kernels that take each row on its own: norms with their residuals, gates and angles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.rows import LONG_CONTEXT, POSITION, WORDS
from depthbatch.backends.interface import Activation, Rotary

_GATE_BLOCK = 1024
_NO_LIMIT = tl.constexpr(Activation().limit)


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


def constant(activation: Activation | None) -> tuple[str | float, ...] | None:
    """In the form that a kernel takes."""
    return activation and tuple(activation)


def gate(both: Tensor, activation: Activation) -> Tensor:
    """`gated` of a matrix, whose outputs alternate between gate and up."""
    count, width = len(both), both.shape[1] // 2
    out = both.new_empty(count, width)
    grid = (triton.cdiv(out.numel(), _GATE_BLOCK),)
    _gate[grid](both, out, count, width, constant(activation), _GATE_BLOCK, launch_pdl=overlaps())
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    both: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, size = tl.program_id(0).to(tl.int64) * BLOCK, count.to(tl.int64) * WIDTH
    source = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    at = first + tl.arange(0, BLOCK)[None, :]
    wait_for_previous()
    pairs = tl.load(both + source, source < 2 * size, 0.0).to(tl.float32)
    tl.store(out + at, gated(pairs, ACTIVATION), at < size)


@triton.jit
def gated(pairs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`activation(even columns) * odd columns`."""
    x, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    if ACTIVATION[5] != 0:
        bent = _tanh(x / ACTIVATION[5]) * _tanh(up / ACTIVATION[6])
        return bent * (ACTIVATION[5] * ACTIVATION[6]) / (1 + tl.exp(-x))
    if ACTIVATION[3] < _NO_LIMIT:
        x = tl.where(x > ACTIVATION[3], ACTIVATION[3], x)
        up = tl.clamp(up, -ACTIVATION[3], ACTIVATION[3], tl.PropagateNan.ALL) + ACTIVATION[4]
    return activate(x, ACTIVATION) * up


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`ACTIVATION` is an `Activation` as a plain tuple, or None."""
    if ACTIVATION is not None:
        s = x
        if ACTIVATION[1] != 1 or ACTIVATION[2] != 0:
            s = x * (ACTIVATION[1] + ACTIVATION[2] * x * x)
        if ACTIVATION[0] == "tanh":
            x = _tanh(s)
        elif ACTIVATION[0] == "gelu":
            x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
        elif ACTIVATION[0] == "relu":
            x = tl.where(x < 0, 0.0, x)
        elif ACTIVATION[0] == "sigmoid":
            x = 1 / (1 + tl.exp(-s))
        else:
            x = x / (1 + tl.exp(-s))
    return x


def multiply(x: Tensor, by: Tensor, activation: Activation | None, add: Tensor | None) -> Tensor:
    x, by = torch.broadcast_tensors(x, by)
    out = x.new_empty(x.shape, dtype=torch.float32)
    _multiply[(len(x), triton.cdiv(x.shape[1], _GATE_BLOCK))](
        x, by, add, out, x.shape[1], *x.stride(), *by.stride(), constant(activation), _GATE_BLOCK,
        launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit
def _multiply(
    x: tl.tensor, by: tl.tensor, add: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    X_ROW: tl.constexpr, X_STEP: tl.constexpr, BY_ROW: tl.constexpr, BY_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    wait_for_previous()
    y = activate(tl.load(x + row * X_ROW + column * X_STEP, inside).to(tl.float32), ACTIVATION)
    y *= tl.load(by + row * BY_ROW + column * BY_STEP, inside).to(tl.float32)
    if add is not None:
        y += tl.load(add + row * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, y, inside)


def rotation(rows: Tensor, rotary: Rotary) -> Tensor:
    half = len(rotary.frequencies)
    out: Tensor = rotary.frequencies.new_empty(len(rows), 2 * half)
    _rotation[(triton.cdiv(len(rows) * half, 128),)](
        rows, rotary.frequencies, rotary.long_frequencies, out, rotary.scale, len(rows), half, 128
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _rotation(
    rows: tl.tensor, short: tl.tensor, long: tl.tensor, out: tl.tensor, scale: tl.tensor,
    count: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = at // HALF
    position = tl.load(rows + row * WORDS + POSITION, row < count, 0)
    is_long = tl.load(rows + row * WORDS + LONG_CONTEXT, row < count, 0) != 0
    frequency = tl.where(is_long, tl.load(long + at % HALF), tl.load(short + at % HALF))
    angle = position.to(tl.float32) * frequency
    tl.store(out + at + row * HALF, tl.cos(angle) * scale, row < count)
    tl.store(out + at + row * HALF + HALF, tl.sin(angle) * scale, row < count)
