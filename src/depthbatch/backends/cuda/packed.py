"""An encoder's kernels. Its sequences lie end to end in a batch, whole, and take no cache.

Blocks of keys are counted from a sequence's first row, so its bits never depend on the batch.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.attention import Tiling, write_tiles
from depthbatch.backends.cuda.rows import (
    LENGTH,
    PLACE,
    POSITION,
    TILE_FIRST,
    TILE_ROWS,
    TOKEN,
    WORDS,
    padding,
)
from depthbatch.backends.cuda.rowwise import RowBlock
from depthbatch.backends.interface import PackedAttention, Rows
from depthbatch.core.arrays import Ints

_QUERIES = 64  # in a tile
_BLOCK_BYTES = 8 << 10  # of keys
_LOG2_E = tl.constexpr(math.log2(math.e))


def describe(rows: Rows) -> tuple[Ints, Tiling]:
    """A batch's records, and how attention cuts it."""
    records = padding(len(rows.positions))
    firsts = np.flatnonzero(rows.positions == 0)
    lengths = np.diff(firsts, append=len(records))
    records[:, TOKEN.value], records[:, POSITION.value] = rows.tokens, rows.positions
    records[:, PLACE.value] = rows.places
    tiling = Tiling(_QUERIES, _QUERIES, int(np.sum(-(-lengths // _QUERIES))), 1, False)
    if len(firsts):
        records[firsts[0] :, LENGTH.value] = np.repeat(lengths, lengths)
        write_tiles(records, firsts, lengths, tiling)
    return records, tiling


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    count, width = x.shape
    out, block = torch.empty_like(x, dtype=torch.float32), RowBlock.of(width)
    _layer_norm[(triton.cdiv(count, block.rows),)](
        x, weight, bias, out, epsilon, count, width, block.rows, block.lanes, num_warps=block.warps
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _layer_norm(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, epsilon: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    inside, at = (row < count) & (lane < WIDTH), row.to(tl.int64) * WIDTH + lane
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    x = x * tl.load(weight + lane, lane < WIDTH, 0.0) + tl.load(bias + lane, lane < WIDTH, 0.0)
    tl.store(out + at, x, inside)


def attend(
    qkv: Tensor, rotation: Tensor | None, rows: Tensor, layer: PackedAttention, tiles: int
) -> Tensor:
    size, turned = layer.head_size, layer.query_heads + layer.heads
    width = max(16, triton.next_power_of_2(size))
    if rotation is not None or layer.query_norm is not None:
        _turn[(len(qkv),)](
            qkv, rotation, layer.query_norm, layer.key_norm, layer.epsilon, layer.query_heads,
            turned, size, 0 if rotation is None else rotation.shape[1] // 2, qkv.shape[1],
            triton.next_power_of_2(turned), width,
        )  # fmt: skip
    out = qkv.new_empty(len(qkv), layer.query_heads * size)
    reach = 0 if layer.biases is None else layer.biases.shape[1] // 2
    _attend_packed[(tiles, layer.query_heads)](
        qkv, rows, layer.biases, out, 1 / math.sqrt(size), layer.query_heads, layer.heads, size,
        reach, layer.causal, _QUERIES, max(16, min(64, _BLOCK_BYTES // (width * qkv.itemsize))),
        width, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit
def _turn(
    qkv: tl.tensor, rotation: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    epsilon: tl.tensor, QUERY_HEADS: tl.constexpr, TURNED: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and rotate a row's queries and keys, in place."""
    row = tl.program_id(0).to(tl.int64)
    head, lane = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside, turns = (head < TURNED) & (lane < SIZE), lane < 2 * PAIRS
    partner = tl.where(lane < PAIRS, lane + PAIRS, lane - PAIRS)
    own = qkv + row * STRIDE + head * SIZE
    x = tl.load(own + lane, inside, 0.0).to(tl.float32)
    other = tl.load(own + partner, inside & turns, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
        weight = tl.where(head < QUERY_HEADS, query_norm, key_norm)
        x *= scale * tl.load(weight + lane, inside, 0.0)
        other *= scale * tl.load(weight + partner, inside & turns, 0.0)
    if rotation is not None:
        angle = rotation + row * 2 * PAIRS + tl.minimum(lane, partner)
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
        x = x * cos + tl.where(lane < PAIRS, -other, other) * sin
    tl.debug_barrier()  # every lane has read its partner
    tl.store(own + lane, x, inside)


@triton.jit
def _attend_packed(
    qkv: tl.tensor, rows: tl.tensor, biases: tl.tensor, out: tl.tensor, scale: tl.tensor,
    QUERY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, REACH: tl.constexpr,
    CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    stride: tl.constexpr = (QUERY_HEADS + 2 * HEADS) * SIZE
    tile, head = rows + tl.program_id(0) * WORDS, tl.program_id(1)
    first, count = tl.load(tile + TILE_FIRST), tl.load(tile + TILE_ROWS)
    position = tl.load(rows + first * WORDS + POSITION)
    length = position + count if CAUSAL else tl.load(rows + first * WORDS + LENGTH)
    query, lane = tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
    real, row = (query < count) & (lane < SIZE), (first + query).to(tl.int64)
    q = tl.load(qkv + row * stride + head * SIZE + lane, real, 0.0)
    keys = qkv + (QUERY_HEADS + head // (QUERY_HEADS // HEADS)) * SIZE + lane

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    mass, total = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, length, KEYS):
        key = start + tl.arange(0, KEYS)
        at = keys + (first - position + key[:, None]).to(tl.int64) * stride
        inside = (key[:, None] < length) & (lane < SIZE)
        scores = tl.dot(q, tl.load(at, inside, 0.0).T, input_precision="ieee") * scale
        distance = key[None, :] - position - query
        visible = (key[None, :] < length) & (query < count)
        if CAUSAL:
            visible &= distance <= 0
        if biases is not None:
            scores += tl.load(biases + head * (2 * REACH + 1) + REACH + distance, visible, 0.0)
        scores = tl.where(visible, scores * _LOG2_E, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        values = tl.load(at + HEADS * SIZE, inside, 0.0)
        total = tl.dot(
            weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee"
        )
        mass, peak = mass * decay + tl.sum(weights, 1), top
    tl.store(out + row * QUERY_HEADS * SIZE + head * SIZE + lane, total / mass[:, None], real)
