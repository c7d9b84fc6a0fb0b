"""Attention over the slot table, for any mix of prefill chunks and decoded tokens.

A *tile* is a run of rows of one sequence at one loop. One program takes a tile, a KV head and a
*part* of the keys, and multiplies on tensor cores, with a *lane* for each row and query head.

A row's bits must depend neither on its tile nor on the number of parts. So keys come in blocks of
absolute positions, and a block that a row cannot see changes none of its sums. Blocks are summed in
fixed *spans*, which are merged in order, whichever programs summed them. The first eight spans are
of one size, which then doubles every four, so that a long context has few.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.cache import LayerCache
from depthbatch.backends.cuda.mixing import biases_by_distance
from depthbatch.backends.cuda.overlap import has_tcgen05, overlaps, wait_for_previous
from depthbatch.backends.cuda.quantized import from_fp8
from depthbatch.backends.cuda.rows import LINE, POSITION, SEAT, TILE_FIRST, TILE_ROWS, WORDS
from depthbatch.backends.cuda.tiles import MMA_ROWS
from depthbatch.backends.interface import Attention, ScoreBias
from depthbatch.core.arrays import Ints, ranges

WIDEST_TALL_HEAD = 256  # the sums of a wider head fit in registers only with few lanes
_MOST_PARTS = 16
_BLOCK_BYTES = 16 << 10  # of keys
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SPAN = tl.constexpr(256)  # positions
_NO_PEAK = tl.constexpr(-1e30)  # finite, since a lane may see none of a block


class _Launch(NamedTuple):
    """No choice here changes a bit of the result."""

    warps: int
    stages: int
    transposed: bool  # warps share out the left operand's rows, so put keys there if lanes are few


_PREFILL = _Launch(4, 3, False)
# Not one stage, which made an illegal access on Hopper. For that variant, ptxas 12.8.93 computes a
# wgmma descriptor from two registers that it never sets. It doesn't with 2, 3 or 5 stages, and
# ptxas 12.9.86 doesn't with one.
_DECODE = _Launch(4, 3, True)
_SPLIT = _Launch(4, 5, True)  # a key's address is itself loaded: this keeps two blocks on their way
_CROWDED = _Launch(2, 3, False)  # small, so that many programs fit on a multiprocessor


class Tiling(NamedTuple):
    lanes: int
    rows: int  # in a tile, at most
    tiles: int  # at most
    parts: int  # at most; a short sequence has one
    crowded: bool  # there are several waves of programs

    @classmethod
    def of(cls, rows: int, runs: int, group: int, lanes: int, programs: int) -> "Tiling":
        """For `rows` in at most `runs` runs, split to make up to `programs` for each key head."""
        if has_tcgen05():  # decoding's tiles are too low for it, so keep the others from it too
            lanes = min(lanes, MMA_ROWS // 2)
        lanes = max(lanes, triton.next_power_of_2(group))
        tiles = min(rows, runs + rows // (lanes // group))
        parts = max(1, min(_MOST_PARTS, programs // tiles))
        return cls(lanes, lanes // group, tiles, parts, tiles > 2 * programs)


def write_tiles(records: Ints, firsts: Ints, counts: Ints, tiling: Tiling) -> None:
    """Cut runs of rows into tiles."""
    if counts.max() > tiling.rows:
        pieces = -(-counts // tiling.rows)
        offsets = tiling.rows * ranges(np.zeros_like(pieces), pieces)
        firsts = np.repeat(firsts, pieces) + offsets
        counts = np.minimum(np.repeat(counts, pieces) - offsets, tiling.rows)
    records[: len(firsts), TILE_FIRST.value] = firsts
    records[: len(firsts), TILE_ROWS.value] = counts


def attend(
    qkv: Tensor,
    rows: Tensor,
    cache: LayerCache,
    slots: Tensor,
    layer: Attention,
    tiling: Tiling,
    arrivals: Tensor,
    bias: ScoreBias | None = None,
) -> Tensor:
    """`arrivals` are zeros, one for each tile and key head, and are left so."""
    (heads, size, window, _), plane, keys, values, *_ = cache
    length = slots.shape[-1]
    width = max(16, triton.next_power_of_2(size))
    block = max(16, min(64, _BLOCK_BYTES // (width * qkv.itemsize)))
    out = qkv.new_empty(len(rows), layer.query_heads * size)
    most_spans = count_spans(length)
    parts = min(tiling.parts, most_spans)
    sums = tiling.tiles * heads * most_spans if parts > 1 else 1
    partial = qkv.new_empty(sums, tiling.lanes, width + 4, dtype=torch.float32)
    decode = _SPLIT if parts > 1 else _CROWDED if tiling.crowded else _DECODE
    launch = decode if tiling.lanes < MMA_ROWS else _PREFILL
    if width >= WIDEST_TALL_HEAD and not launch.transposed:
        launch = launch._replace(warps=2 * launch.warps)  # or its loop over keys would spill
    if width > WIDEST_TALL_HEAD:
        launch = launch._replace(stages=2)  # or it would not fit in shared memory
    transposed = launch.transposed and not has_tcgen05()  # as in `Tiling.of`
    transposed &= cache.key_scales is None  # decoded keys meet that fault of ptxas too
    sinks, biases = layer.sinks, None
    if bias and layer.distances is not None:
        sinks, biases = bias.sinks, biases_by_distance(bias.relative, layer.distances)
    _attend[(heads * tiling.tiles, parts)](
        qkv, rows, keys, values, cache.key_scales, cache.value_scales,
        slots, out, partial, arrivals, sinks, biases,
        length, plane, min(window or length, length), most_spans,
        math.log2(math.e) * layer.scale if layer.scale else math.log2(math.e) / math.sqrt(size),
        layer.query_heads // heads, heads, size, qkv.shape[1], keys.stride(0),
        tiling.lanes, block, width, transposed, cache.is_fp8, cache.scale_stride,
        0 if biases is None else biases.shape[1],
        num_warps=launch.warps, num_stages=launch.stages, launch_pdl=overlaps(),
        enable_fp_fusion=False,  # or the two places that merge might round differently
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["length", "plane", "window", "most_spans"])
def _attend(
    qkv: tl.tensor, rows: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, slots: tl.tensor,
    out: tl.tensor, partial: tl.tensor, arrivals: tl.tensor, sinks: tl.tensor, biases: tl.tensor,
    length: tl.tensor, plane: tl.tensor, window: tl.tensor, most_spans: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    QKV_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr,
    FP8: tl.constexpr, SCALE_STRIDE: tl.constexpr, EXTENT: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0)  # the heads of a tile are neighbours, as they are in a slot
    part = tl.program_id(1)
    head = job % HEADS
    first = tl.load(rows + job // HEADS * WORDS + TILE_FIRST)
    count = tl.load(rows + job // HEADS * WORDS + TILE_ROWS)
    record = rows + first * WORDS
    seat = tl.load(record + SEAT)
    line = slots + (tl.load(record + LINE) + plane).to(tl.int64) * length
    low = tl.maximum(tl.load(record + POSITION) + 1 - window, 0) // BLOCK * BLOCK
    end = tl.load(record + tl.maximum(count - 1, 0) * WORDS + POSITION) + 1
    first_span, last_span = span_of(low), span_of(end - 1)
    parts = tl.minimum(tl.num_programs(1), last_span - first_span + 1)
    wait_for_previous()
    if (count == 0) | (seat < 0) | (part >= parts):
        return

    lane = tl.arange(0, LANES)
    used = lane < count * GROUP
    row = (first + lane // GROUP).to(tl.int64)
    position = tl.load(rows + row * WORDS + POSITION, used, 0)
    across = tl.arange(0, WIDTH)[None, :]
    inside = used[:, None] & (across < SIZE)
    column = (head * GROUP + lane % GROUP)[:, None] * SIZE + across
    query = tl.load(qkv + row[:, None] * QKV_STRIDE + column, inside, 0.0)

    own_head = head * GROUP + lane % GROUP
    if biases is not None:  # and then each row has its own sinks
        own_head += tl.where(used, row, first) * (GROUP * HEADS)
        biases += own_head[:, None] * EXTENT
    sums = partial + (job * most_spans * LANES + lane) * (WIDTH + 4)
    peak, mass, total = _no_sums(LANES, WIDTH)
    for span in range(first_span + part, last_span + 1, parts):
        own_peak, own_mass, own_total = _sum_span(
            query, position, keys + head * SIZE, values + head * SIZE,
            key_scales, value_scales, head, line, biases,
            tl.maximum(start_of(span), low), tl.minimum(start_of(span + 1), end),
            window, scale, SLOT_STRIDE, SIZE, BLOCK, TRANSPOSED, FP8, SCALE_STRIDE, EXTENT,
        )  # fmt: skip
        if parts == 1:
            peak, mass, total = _merge(peak, mass, total, own_peak, own_mass, own_total)
        else:
            mine = sums + span * (LANES * (WIDTH + 4))
            tl.store(mine[:, None] + across, own_total, used[:, None])
            tl.store(mine + WIDTH, own_peak, used)
            tl.store(mine + WIDTH + 1, own_mass, used)

    if parts > 1:
        # The part that arrives last merges them all, which saves a launch a layer.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + job, 1, sem="acq_rel") < parts - 1:
            return
        tl.store(arrivals + job, 0)
        for span in range(first_span, last_span + 1):
            theirs = sums + span * (LANES * (WIDTH + 4))
            # ".cg" reads past this multiprocessor's L1 cache.
            peak, mass, total = _merge(
                peak, mass, total,
                tl.load(theirs + WIDTH, used, 0.0, cache_modifier=".cg"),
                tl.load(theirs + WIDTH + 1, used, 1.0, cache_modifier=".cg"),
                tl.load(theirs[:, None] + across, used[:, None], 0.0, cache_modifier=".cg"),
            )  # fmt: skip
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + own_head).to(tl.float32) * _LOG2_E - peak)
    tl.store(out + row[:, None] * (GROUP * HEADS * SIZE) + column, total / mass[:, None], inside)


@triton.jit
def _sum_span(
    query: tl.tensor, position: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, head: tl.tensor, line: tl.tensor,
    biases: tl.tensor,
    begin: tl.tensor, end: tl.tensor, window: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr,
    FP8: tl.constexpr, SCALE_STRIDE: tl.constexpr, EXTENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    across = tl.arange(0, query.shape[1])[None, :]
    peak, mass, total = _no_sums(query.shape[0], query.shape[1])
    for start in range(begin, end, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        slot = tl.load(line + seen, seen < end, 0).to(tl.int64)
        at = slot[:, None] * STRIDE + across
        # Past the end is never loaded: it may hold NaN, and a weight of 0 would not hide that.
        present = (seen < end)[:, None] & (across < SIZE)
        key = tl.load(keys + at, present, 0)
        value = tl.load(values + at, present, 0)
        if key_scales is not None:  # codes are exact in the query's type; their scales come later
            scale_at = slot * SCALE_STRIDE + head
            key = (from_fp8(key) if FP8 else key.to(tl.float32)).to(query.dtype)
            value = (from_fp8(value) if FP8 else value.to(tl.float32)).to(query.dtype)
        distance = position[:, None] - seen[None, :]
        scores = _dot(query, key.T, None, TRANSPOSED) * scale
        if key_scales is not None:
            scores *= tl.load(key_scales + scale_at, seen < end, 0.0)[None, :]
        if biases is not None:
            scores += (
                tl.load(biases + distance, (distance >= 0) & (distance < EXTENT), 0.0) * _LOG2_E
            )
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - higher)
        weights = tl.exp2(scores - higher[:, None])
        mass = mass * fade + _sum_in_any_order(weights)
        total *= fade[:, None]
        if key_scales is not None:
            scaled = weights * tl.load(value_scales + scale_at, seen < end, 0.0)[None, :]
            weights = tl.where(weights > 0, scaled, 0.0)
        total = _dot(weights.to(value.dtype), value, total, TRANSPOSED)
        peak = higher
    return peak, mass, total


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        total = tl.dot(b.T, a.T, None if total is None else total.T, input_precision="ieee").T
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """In fixed point, since the order of a sum follows the tile's shape. Weights are at most 1."""
    units = (weights + 1.0).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


def count_spans(length: int) -> int:
    units = (length - 1) // _SPAN.value
    doublings = max(0, units.bit_length() - 3)
    return int(4 * doublings + (units >> doublings) + 1)


@triton.jit
def span_of(position: tl.tensor) -> tl.tensor:
    units, doublings = position // _SPAN, position * 0
    while units >= 8:
        units //= 2
        doublings += 1
    return 4 * doublings + units


@triton.jit
def start_of(span: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(span // 4 - 1, 0)
    return ((span - 4 * doublings) << doublings) * _SPAN


@triton.jit
def _no_sums(LANES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score, the sum of the weights under it, and the sum of the weighted values."""
    peak = tl.full((LANES,), _NO_PEAK, tl.float32)
    return peak, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, WIDTH), tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor,
    next_peak: tl.tensor, next_mass: tl.tensor, next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    higher = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    total = total * fade[:, None] + next_total * next_fade[:, None]
    return higher, mass * fade + next_mass * next_fade, total
