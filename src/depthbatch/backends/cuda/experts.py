"""A mixture of experts, routed on the device, so that it can be part of a graph.

A *pair* is a row and one of its experts. `_sort` lists each expert's pairs. A product has a program
for as many tiles as any routing could need, and each finds its expert from those lists' lengths.
Results stay in the order of pairs, so nothing depends on who else took the same expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.product import finish, load_block
from depthbatch.backends.cuda.quantized import decode_block
from depthbatch.backends.cuda.rows import SEAT, WORDS
from depthbatch.backends.cuda.rowwise import constant
from depthbatch.backends.cuda.tiles import MMA_ROWS
from depthbatch.backends.interface import Experts

_BLOCK = 1024
_LOWEST = tl.constexpr(-3e38)  # below every logit, and above those that are taken


def mix_experts(x: Tensor, logits: Tensor, rows: Tensor, experts: Experts, tally: Tensor) -> Tensor:
    """Adds the number of experts that it reads to `tally`."""
    (count, width), total, top_k = x.shape, logits.shape[1], experts.top_k
    picks, shares = rows.new_empty(count * top_k), logits.new_empty(count * top_k)
    lists, lengths = rows.new_empty(total, count), rows.new_empty(total)
    lanes, launch = triton.next_power_of_2(total), {"launch_pdl": overlaps()}
    _route[(count,)](
        logits,
        experts.choice_bias,
        rows,
        picks,
        shares,
        total,
        top_k,
        experts.renormalize,
        lanes,
        **launch,
    )
    _sort[(total,)](picks, lists, lengths, tally, count, top_k, _BLOCK, **launch)

    def product(x: Tensor, stack: Matrix, dtype: torch.dtype) -> Tensor:
        outputs, inputs = stack.weight.shape[1], stack.inputs
        out = x.new_empty(len(picks), stack.width, dtype=dtype)
        is_float32 = x.dtype == torch.float32
        high = 16 if len(picks) <= 16 * total or is_float32 else 64
        tiles = min(len(picks), total + len(picks) // high)
        _expert_product[(triton.cdiv(outputs, MMA_ROWS), tiles)](
            x, stack.weight, *stack.decoding, stack.order, stack.scales, stack.bias, stack.gain,
            out, lists, lengths,
            count, outputs, inputs, stack.width, total, lanes, len(picks) // len(x),
            constant(stack.activation), stack.coding and tuple(stack.coding),
            high, MMA_ROWS, 32 if is_float32 else 128,
            num_stages=3, **launch,
        )  # fmt: skip
        return out

    y = product(product(x, experts.gate_up, x.dtype), experts.down, torch.float32)
    out = y.new_empty(count, width)
    grid = count, triton.cdiv(width, _BLOCK)
    _combine[grid](y, picks, shares, out, width, top_k, _BLOCK, **launch)
    return out


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, rows: tl.tensor, picks: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write a row's experts in order of index, and their weights. Padding picks -1."""
    row, expert = tl.program_id(0), tl.arange(0, LANES)
    wait_for_previous()
    own = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    if bias is not None:
        weights = 1 / (1 + tl.exp(tl.minimum(-own, 80.0)))  # never 0, since it divides
        own = weights + tl.load(bias + expert, expert < EXPERTS, 0.0)
    left = tl.where(expert < EXPERTS, tl.where(own > _LOWEST, own, _LOWEST), float("-inf"))
    if bias is None:
        weights = tl.exp(own - tl.max(left))
    for _ in range(TOP_K):
        left = tl.where(expert == tl.argmax(left, 0), float("-inf"), left)
    taken = (expert < EXPERTS) & (left == float("-inf"))
    mass = tl.sum(tl.where(taken, weights, 0.0)) if RENORMALIZE else tl.sum(weights)
    pair = row * TOP_K + tl.cumsum(taken.to(tl.int32)) - 1
    is_real = tl.load(rows + row * WORDS + SEAT) >= 0
    tl.store(picks + pair, tl.where(is_real, expert, -1), taken)
    tl.store(shares + pair, weights / mass, taken)


@triton.jit(do_not_specialize=["count", "tally"])
def _sort(
    picks: tl.tensor, lists: tl.tensor, lengths: tl.tensor, tally: tl.tensor, count: tl.tensor,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, length = tl.program_id(0), 0
    wait_for_previous()
    for start in range(0, count * TOP_K, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        hits = (tl.load(picks + pair, pair < count * TOP_K, -1) == expert).to(tl.int32)
        tl.store(lists + expert * count + length + tl.cumsum(hits) - 1, pair, hits > 0)
        length += tl.sum(hits)
    tl.store(lengths + expert, length)
    tl.atomic_add(tally, 1, length > 0, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _expert_product(
    x: tl.tensor, weight: tl.tensor, groups: tl.tensor, blocks: tl.tensor, table: tl.tensor,
    order: tl.tensor, scales: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    out: tl.tensor, lists: tl.tensor, lengths: tl.tensor, count: tl.tensor,
    outputs: tl.tensor, inputs: tl.tensor, width: tl.tensor,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, PAIRS_AN_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    left, tile, lane = tl.program_id(0) * OUTPUTS, tl.program_id(1), tl.arange(0, LANES)
    wait_for_previous()
    tiles = tl.cdiv(tl.load(lengths + lane, lane < EXPERTS, 0), ROWS)
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    rank = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    real = rank < tl.load(lengths + expert)
    pair = tl.load(lists + expert * count + rank, real, 0)
    source = x + (pair // PAIRS_AN_INPUT).to(tl.int64) * inputs
    # The weights are the left operand, so that tiles of every height take the same instruction.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, inputs, INPUTS):
        column = start + tl.arange(0, INPUTS)[None, :]
        inside = column < inputs
        if order is not None:
            column = tl.load(order + expert * inputs + column, inside, 0)
        a = tl.load(source + column, real & inside, 0.0)
        if CODING is None:
            own = weight + expert.to(tl.int64) * outputs * inputs
            b = load_block(own, left, start, outputs, inputs, OUTPUTS, INPUTS, False).to(a.dtype)
        else:
            output = left + tl.arange(0, OUTPUTS)[:, None]
            b = decode_block(
                weight, groups, blocks, table, expert * outputs + output, output < outputs, start,
                inputs, INPUTS, CODING,
            ).to(a.dtype)  # fmt: skip
        total = tl.dot(b, a.T, total, input_precision="ieee")
    finish(
        total.T, scales, bias, gain, expert * outputs, out, pair, real, left, outputs, width,
        ACTIVATION,
    )  # fmt: skip


@triton.jit
def _combine(
    y: tl.tensor, picks: tl.tensor, shares: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous()
    real = (column < WIDTH) & (tl.load(picks + row * TOP_K) >= 0)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        total += tl.load(shares + pair) * tl.load(y + pair * WIDTH + column, real, 0.0)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
