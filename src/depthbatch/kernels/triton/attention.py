"""Attention over the slot table, for any mix of prompt chunks and decoded tokens.

A *tile* is a run of rows of one line of the table. One program takes a tile, a key head and a part
of the sequence, and multiplies on tensor cores, with a *lane* for each row and query head of that
group. Keys come in blocks of absolute positions, and a block that a row cannot see changes no bit
of its sums. So in one part, a row's result does not depend on its tile's other rows.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.arrays import Ints, ranges
from depthbatch.kernels.interface import Attention
from depthbatch.kernels.triton.overlap import overlaps, take_turn
from depthbatch.kernels.triton.rows import LINE, POSITION, SEAT, SLOT, TILE_FIRST, TILE_ROWS, WORDS

_MOST_PARTS = 16
_LEAST_BLOCKS = tl.constexpr(4)  # in a part; fewer would save less than the merge costs
_BLOCK_BYTES = 16 << 10  # of keys


class Tiling(NamedTuple):
    lanes: int
    rows: int  # in a tile, at most
    tiles: int  # at most
    parts: int  # at most; a short sequence has one

    @classmethod
    def of(cls, rows: int, runs: int, group: int, lanes: int, programs: int) -> "Tiling":
        """For `rows` in at most `runs` runs, split to make up to `programs` for each key head."""
        lanes = max(lanes, triton.next_power_of_2(group))
        tiles = min(rows, runs + rows // (lanes // group))
        return cls(lanes, lanes // group, tiles, max(1, min(_MOST_PARTS, programs // tiles)))


def write_tiles(records: Ints, firsts: Ints, counts: Ints, tiling: Tiling) -> None:
    """Cut runs of rows into tiles."""
    if counts.max() > tiling.rows:
        pieces = -(-counts // tiling.rows)
        offsets = tiling.rows * ranges(np.zeros_like(pieces), pieces)
        firsts = np.repeat(firsts, pieces) + offsets
        counts = np.minimum(np.repeat(counts, pieces) - offsets, tiling.rows)
    records[: len(firsts), TILE_FIRST.value] = firsts
    records[: len(firsts), TILE_ROWS.value] = counts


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
    take_turn()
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


def attend(
    qkv: Tensor,
    rows: Tensor,
    cache: Tensor,
    slots: Tensor,
    layer: Attention,
    tiling: Tiling,
    arrivals: Tensor,
) -> Tensor:
    """`arrivals` are zeros, one for each tile and key head, and are left so."""
    keys, values = cache[layer.cache_layer]
    (_, heads, size), length = keys.shape, slots.shape[-1]
    width = max(16, triton.next_power_of_2(size))
    block = max(16, min(64, _BLOCK_BYTES // (width * keys.itemsize)))
    out = qkv.new_empty(len(rows), layer.query_heads * size)
    programs = tiling.tiles * heads * tiling.parts if tiling.parts > 1 else 1
    partial = qkv.new_empty(programs, tiling.lanes, width + 4, dtype=torch.float32)
    # A key's address is itself loaded, so it takes five stages to keep two blocks on their way.
    stages = 5 if tiling.lanes < 64 else 3
    _attend[(heads * tiling.tiles, tiling.parts)](
        qkv, rows, keys, values, slots, out, partial, arrivals,
        length, min(layer.window or length, length), math.log2(math.e) / math.sqrt(size),
        layer.query_heads // heads, heads, size, tiling.lanes, block, width,
        num_warps=4, num_stages=stages, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["length", "window"])
def _attend(
    qkv: tl.tensor, rows: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    out: tl.tensor, partial: tl.tensor, arrivals: tl.tensor,
    length: tl.tensor, window: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0)  # the heads of a tile are neighbours, as they are in a slot
    part = tl.program_id(1)
    head = job % HEADS
    first = tl.load(rows + job // HEADS * WORDS + TILE_FIRST)
    count = tl.load(rows + job // HEADS * WORDS + TILE_ROWS)
    record = rows + first * WORDS
    seat = tl.load(record + SEAT)
    line = slots + tl.load(record + LINE).to(tl.int64) * length
    low = tl.maximum(tl.load(record + POSITION) + 1 - window, 0) // BLOCK * BLOCK
    end = tl.load(record + tl.maximum(count - 1, 0) * WORDS + POSITION) + 1
    most_parts = tl.num_programs(1)
    share = tl.maximum((end - low - 1) // (BLOCK * most_parts) + 1, _LEAST_BLOCKS) * BLOCK
    parts = (end - low - 1) // share + 1
    take_turn()
    if (count == 0) | (seat < 0) | (part >= parts):
        return

    lane = tl.arange(0, LANES)
    used = lane < count * GROUP
    row = (first + lane // GROUP).to(tl.int64)
    position = tl.load(rows + row * WORDS + POSITION, used, 0)
    across = tl.arange(0, WIDTH)[None, :]
    inside = used[:, None] & (across < SIZE)
    column = (head * GROUP + lane % GROUP)[:, None] * SIZE + across
    query = tl.load(qkv + row[:, None] * ((GROUP + 2) * HEADS * SIZE) + column, inside, 0.0)

    peak = tl.full((LANES,), -1e30, tl.float32)  # finite, since a lane may see none of a block
    mass = tl.full((LANES,), 0.0, tl.float32)
    total = tl.full((LANES, WIDTH), 0.0, tl.float32)
    begin = low + part * share
    for start in range(begin, tl.minimum(begin + share, end), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        slot = tl.load(line + seen, seen < end, 0).to(tl.int64)
        at = (slot[:, None] * HEADS + head) * SIZE + across
        # Past the end is never loaded: it may hold NaN, and a weight of 0 would not hide that.
        present = (seen < end)[:, None] & (across < SIZE)
        key = tl.load(keys + at, present, 0.0)
        value = tl.load(values + at, present, 0.0)
        distance = position[:, None] - seen[None, :]
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - higher)
        weights = tl.exp2(scores - higher[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        total *= fade[:, None]
        total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
        peak = higher

    result = out + row[:, None] * (GROUP * HEADS * SIZE) + column
    if parts == 1:
        tl.store(result, total / mass[:, None], inside)
    else:
        # The part that arrives last merges them all, in order, which saves a launch a layer.
        sums = partial + (job * most_parts * LANES + lane) * (WIDTH + 4)
        mine = sums + part * (LANES * (WIDTH + 4))
        tl.store(mine[:, None] + across, total, used[:, None])
        tl.store(mine + WIDTH, peak, used)
        tl.store(mine + WIDTH + 1, mass, used)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + job, 1, sem="acq_rel") == parts - 1:
            tl.store(arrivals + job, 0)
            tl.store(result, _merged(sums, parts, used, LANES, WIDTH), inside)


@triton.jit
def _merged(
    sums: tl.tensor, parts: tl.tensor, used: tl.tensor, LANES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    across = tl.arange(0, WIDTH)[None, :]
    peak = tl.full((LANES, 1), -1e30, tl.float32)
    mass = tl.full((LANES, 1), 0.0, tl.float32)
    total = tl.full((LANES, WIDTH), 0.0, tl.float32)
    for part in range(parts):
        theirs = sums[:, None] + part * (LANES * (WIDTH + 4))
        # ".cg" reads past this processor's own cache.
        their_total = tl.load(theirs + across, used[:, None], 0.0, cache_modifier=".cg")
        their_peak = tl.load(theirs + WIDTH, used[:, None], 0.0, cache_modifier=".cg")
        their_mass = tl.load(theirs + WIDTH + 1, used[:, None], 1.0, cache_modifier=".cg")
        higher = tl.maximum(peak, their_peak)
        fade = tl.exp2(peak - higher)
        their_fade = tl.exp2(their_peak - higher)
        mass = mass * fade + their_mass * their_fade
        total = total * fade + their_total * their_fade
        peak = higher
    return total / mass
