"""Small operations within a row: a blend of values, clipped heads, and biases by distance."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.rows import POSITION, WORDS
from depthbatch.backends.interface import HeadClip

_DISTANCES = 256  # of one program


def blend(values: Tensor, query: Tensor) -> Tensor:
    """`values` are [row, value, width]."""
    count, parts, width = values.shape
    out = values.new_empty(count, width, dtype=torch.float32)
    lanes = map(triton.next_power_of_2, (parts, width))
    _blend[(count,)](values, query, out, parts, width, *lanes, num_warps=8, launch_pdl=overlaps())
    return out


@triton.jit
def _blend(
    values: tl.tensor, query: tl.tensor, out: tl.tensor,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, part, lane = tl.program_id(0).to(tl.int64), tl.arange(0, HEIGHT), tl.arange(0, LANES)
    inside = (part < PARTS)[:, None] & (lane < WIDTH)[None, :]
    wait_for_previous()
    x = tl.load(values + (row * PARTS + part[:, None]) * WIDTH + lane[None, :], inside, 0.0)
    scores = tl.sum(x * tl.load(query + lane, lane < WIDTH, 0.0)[None, :], 1)
    scores = tl.where(part < PARTS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    mean = tl.sum(x * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * WIDTH + lane, mean, lane < WIDTH)


def clip_heads(x: Tensor, rows: Tensor, clip: HeadClip) -> Tensor:
    out, heads = torch.empty_like(x, dtype=torch.float32), x.shape[1] // clip.size
    _clip[(len(x),)](
        x, rows, out, clip.length, clip.growth, float(clip.floor), heads, clip.size,
        *map(triton.next_power_of_2, (heads, clip.size)), launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit
def _clip(
    source: tl.tensor, rows: tl.tensor, out: tl.tensor,
    length: tl.tensor, growth: tl.tensor, floor: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, lane = tl.arange(0, HEIGHT)[:, None], tl.arange(0, LANES)[None, :]
    at, inside = (row * HEADS + head) * SIZE + lane, (head < HEADS) & (lane < SIZE)
    wait_for_previous()
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    x *= tl.minimum(length / (tl.sqrt(tl.sum(x * x, 1)) + 1e-6), 1.0)[:, None]
    so_far = (tl.load(rows + row * WORDS + POSITION) + 1).to(tl.float32)
    tl.store(out + at, x * (1 + growth * tl.log(tl.maximum(so_far / floor, 1.0))), inside)


def biases_by_distance(relative: Tensor, distances: Tensor) -> Tensor:
    """[row and head, distance]."""
    features, extent = distances.shape
    out = relative.new_empty(relative.numel() // features, extent, dtype=torch.float32)
    _biases[(len(out), triton.cdiv(extent, _DISTANCES))](
        relative, distances, out, features, extent, _DISTANCES, launch_pdl=overlaps()
    )
    return out


@triton.jit
def _biases(
    relative: tl.tensor, distances: tl.tensor, out: tl.tensor,
    FEATURES: tl.constexpr, EXTENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    wait_for_previous()
    for feature in tl.static_range(FEATURES):
        weight = tl.load(relative + head * FEATURES + feature).to(tl.float32)
        total += weight * tl.load(distances + feature * EXTENT + at, at < EXTENT, 0.0)
    tl.store(out + head * EXTENT + at, total, at < EXTENT)
