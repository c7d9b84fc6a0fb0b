"""Rotates queries and keys, and writes keys and values into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.rows import SEAT, SLOT, WORDS
from depthbatch.backends.interface import Attention


def store(qkv: Tensor, rotation: Tensor, rows: Tensor, cache: Tensor, layer: Attention) -> None:
    """Norm and rotate queries in place, and keys on their way to the cache with the values."""
    keys, values = cache[layer.cache_layer]
    _, heads, size = keys.shape
    lanes = triton.next_power_of_2(size // 2)
    block = max(1, 1024 // lanes)
    _store[(triton.cdiv(qkv.numel() // size, block),)](
        qkv, rotation, rows, keys, values, layer.query_norm, layer.key_norm, layer.epsilon,
        len(rows), layer.query_heads, heads, size // 2, block, lanes, launch_pdl=overlaps(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _store(
    qkv: tl.tensor, rotation: tl.tensor, rows: tl.tensor, keys: tl.tensor, values: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, epsilon: tl.tensor, count: tl.tensor,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = index // (QUERIES + 2 * HEADS)
    head = index % (QUERIES + 2 * HEADS)
    lane = tl.arange(0, LANES)[None, :]
    inside = (row < count) & (lane < HALF)
    real = inside & (tl.load(rows + row * WORDS + SEAT, row < count, -1) >= 0)
    slot = tl.load(rows + row * WORDS + SLOT, row < count, 0).to(tl.int64)
    wait_for_previous()
    source = qkv + index.to(tl.int64) * (2 * HALF) + lane
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + row * (2 * HALF) + lane, inside, 0.0)
    sin = tl.load(rotation + row * (2 * HALF) + HALF + lane, inside, 0.0)

    is_query = head < QUERIES
    is_value = head >= QUERIES + HEADS
    at = (slot * HEADS + (head - QUERIES) % HEADS) * (2 * HALF) + lane
    tl.store(values + at, a, real & is_value)
    tl.store(values + at + HALF, b, real & is_value)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + epsilon)
        weight = tl.where(is_query, query_norm, key_norm) + lane
        a = a * scale * tl.load(weight, inside, 0.0)
        b = b * scale * tl.load(weight + HALF, inside, 0.0)
    target = tl.where(is_query, source, keys + at)
    tl.store(target, a * cos - b * sin, real & ~is_value)
    tl.store(target + HALF, b * cos + a * sin, real & ~is_value)
