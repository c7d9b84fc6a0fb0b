"""Rotates queries and keys, and writes keys and values into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.cache import LayerCache
from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.quantized import nearest_integer, to_fp8
from depthbatch.backends.cuda.rows import POSITION, SEAT, SLOT, WORDS
from depthbatch.backends.interface import Attention


def store(
    qkv: Tensor, rotation: Tensor | None, rows: Tensor, cache: LayerCache, layer: Attention
) -> None:
    """Norm and rotate queries in place, and keys on their way to the cache with the values."""
    heads, size, *_ = cache.shape
    lanes = triton.next_power_of_2(size // 2)
    block = max(1, 1024 // lanes)
    _store[(triton.cdiv(qkv.numel() // size, block),)](
        qkv, rotation, rows, cache.keys, cache.values, cache.key_scales, cache.value_scales,
        layer.query_norm,
        layer.key_norm if layer.stores else layer.query_norm, layer.value_norm, layer.query_gain,
        layer.epsilon, len(rows), cache.plane, layer.growth, layer.period,
        layer.query_heads, heads, layer.stores, cache.keys.stride(0), size // 2,
        0 if rotation is None else rotation.shape[1] // 2, block, lanes,
        cache.is_fp8, cache.scale_stride, launch_pdl=overlaps(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "plane"])
def _store(
    qkv: tl.tensor, rotation: tl.tensor, rows: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, value_norm: tl.tensor, query_gain: tl.tensor,
    epsilon: tl.tensor, count: tl.tensor, plane: tl.tensor,
    GROWTH: tl.constexpr, PERIOD: tl.constexpr,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, STORES: tl.constexpr, STRIDE: tl.constexpr,
    HALF: tl.constexpr, TURNED: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    FP8: tl.constexpr, SCALE_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = index // (QUERIES + 2 * HEADS * STORES)
    head = index % (QUERIES + 2 * HEADS * STORES)
    # A lane holds two numbers of a head: a pair that turns, or two of those that don't.
    lane = tl.arange(0, LANES)[None, :]
    first, second = lane, lane + HALF
    if TURNED < HALF:
        first = tl.where(lane < TURNED, lane, lane + TURNED)
        second = tl.where(lane < TURNED, lane + TURNED, second)
    inside = (row < count) & (lane < HALF)
    real = inside & (tl.load(rows + row * WORDS + SEAT, row < count, -1) >= 0)
    slot = tl.load(rows + row * WORDS + SLOT + plane, row < count, 0).to(tl.int64)
    wait_for_previous()
    source = qkv + index.to(tl.int64) * (2 * HALF)
    a = tl.load(source + first, inside, 0.0).to(tl.float32)
    b = tl.load(source + second, inside, 0.0).to(tl.float32)
    if rotation is not None:
        cos = tl.load(rotation + row * (2 * TURNED) + lane, inside & (lane < TURNED), 1.0)
        sin = tl.load(rotation + row * (2 * TURNED) + TURNED + lane, inside & (lane < TURNED), 0.0)

    is_query = head < QUERIES
    is_value = head >= QUERIES + HEADS
    at = slot * STRIDE + (head - QUERIES) % HEADS * (2 * HALF)
    value_a, value_b = a, b
    if query_norm is not None or value_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + epsilon)
    if value_norm is not None:
        value_a = a * scale * tl.load(value_norm + first, lane < HALF, 0.0)
        value_b = b * scale * tl.load(value_norm + second, lane < HALF, 0.0)
    if query_norm is not None:
        weight = tl.where(is_query, query_norm, key_norm)
        a = a * scale * tl.load(weight + first, inside, 0.0)
        b = b * scale * tl.load(weight + second, inside, 0.0)
    if key_scales is not None:
        scale_at = slot * SCALE_STRIDE + (head - QUERIES) % HEADS
        value_a, value_b = _encode(value_a, value_b, value_scales + scale_at, real & is_value, FP8)
    tl.store(values + at + first, value_a, real & is_value)
    tl.store(values + at + second, value_b, real & is_value)
    if rotation is not None:
        a, b = a * cos - b * sin, b * cos + a * sin
    if query_gain is not None:
        a *= tl.load(query_gain + head * (2 * HALF) + first, inside & is_query, 1.0)
        b *= tl.load(query_gain + head * (2 * HALF) + second, inside & is_query, 1.0)
    if GROWTH != 0:
        periods = tl.load(rows + row * WORDS + POSITION, (row < count) & is_query, 0) // PERIOD
        growth = 1 + GROWTH * tl.log(1 + periods.to(tl.float32))
        a, b = a * growth, b * growth
    tl.store(source + first, a, real & is_query)
    tl.store(source + second, b, real & is_query)
    is_key = real & ~is_query & ~is_value
    if key_scales is not None:
        a, b = _encode(a, b, key_scales + scale_at, is_key, FP8)
    tl.store(keys + at + first, a, is_key)
    tl.store(keys + at + second, b, is_key)


@triton.jit
def _encode(
    a: tl.tensor, b: tl.tensor, scale_at: tl.tensor, wanted: tl.tensor, FP8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Store each head's scale, which also carries any NaN, and return its codes."""
    peak = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1)[:, None]
    scale = tl.maximum(peak, 1e-30) / (448.0 if FP8 else 127.0)
    is_wanted = tl.max(wanted.to(tl.int32), 1)[:, None] > 0
    tl.store(scale_at, scale + tl.sum(a * 0.0 + b * 0.0, 1)[:, None], is_wanted)
    if FP8:
        first, second = to_fp8(a / scale), to_fp8(b / scale)
    else:
        first, second = nearest_integer(a / scale), nearest_integer(b / scale)
    return first.to(tl.int8), second.to(tl.int8)
