"""A mixture of experts: route each row, sort the (row, expert) pairs by expert, and add them up.

The sorted pairs are a batch of their own, cut into blocks of one expert. `linear` multiplies all
blocks in one operation, so a layer has as few barriers with 128 experts as with one.
"""

import math
from typing import Any

import numpy as np

from depthbatch.backends.cpu.jit import (
    Record,
    arguments,
    batch_at,
    ceil_div,
    floats,
    ints,
    kernel,
    longs,
    record_at,
)
from depthbatch.backends.cpu.linear import BLOCK_ROWS
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import LANES, TILE_ROWS
from depthbatch.backends.cpu.vectors import ONE, ZERO, fma, load, splat, store

# `picks`, `shares` and `places` are by row and then by choice: the expert, its weight, and where
# that pair is in the sorted batch. `pairs` is that batch, whose tokens are each pair's row.
EXPERTS = arguments(
    "x x_stride count top_k renormalize bias picks shares places pairs tally width add out stride"
)
experts_at = record_at(EXPERTS)

_FARTHEST = np.float32(80)


@kernel
def _sigmoid(x: Any) -> Any:
    """Never quite 0, since the shares are divided by their sum."""
    return ONE / (ONE + np.exp(min(-x, _FARTHEST)))


@kernel
def run_route(op: Record, task: int, scratch: int) -> None:
    taken = ints(scratch, 0)
    for row in task_rows(op, task):
        logits, scores = floats(op.x, row * op.x_stride), floats(scratch, op.count)
        for expert in range(op.count):
            taken[expert], scores[expert] = 0, logits[expert]
            if op.bias:
                scores[expert] = _sigmoid(logits[expert]) + floats(op.bias, 0)[expert]
        peak = ZERO
        for choice in range(op.top_k):
            best = -1  # even logits of NaN must choose distinct experts
            for expert in range(op.count):
                if not taken[expert] and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            taken[best] = 1
            peak = logits[best] if choice == 0 else peak
        picks, shares = ints(op.picks, row * op.top_k), floats(op.shares, row * op.top_k)
        total, choice = ZERO, 0
        for expert in range(op.count):
            if taken[expert]:
                picks[choice], shares[choice] = expert, math.exp(logits[expert] - peak)
                if op.bias:
                    shares[choice] = _sigmoid(logits[expert])
                total += shares[choice]
                choice += 1
            elif not op.renormalize:
                total += math.exp(logits[expert] - peak)
        for choice in range(op.top_k):
            shares[choice] /= total


@kernel
def run_sort(op: Record, scratch: int) -> None:
    """The batch's groups are the count of blocks, then each one's first pair, size and expert."""
    pairs, picks, starts = batch_at(op.pairs), ints(op.picks, 0), longs(scratch, 0)
    pairs.rows = batch_at(op.batch).rows * op.top_k
    for expert in range(op.count):
        starts[expert] = 0
    for pair in range(pairs.rows):
        starts[picks[pair]] += 1
    first = blocks = 0
    for expert in range(op.count):
        count, starts[expert] = starts[expert], first
        if count:
            longs(op.tally, 0)[0] += 1
            size = TILE_ROWS * ceil_div(count, ceil_div(count, BLOCK_ROWS) * TILE_ROWS)
            for start in range(0, count, size):
                block = longs(pairs.groups, 1 + 3 * blocks)
                block[0], block[1], block[2] = first + start, min(size, count - start), expert
                blocks += 1
        first += count
    longs(pairs.groups, 0)[0] = blocks
    for pair in range(pairs.rows):
        place = ints(op.places, 0)[pair] = starts[picks[pair]]
        longs(pairs.tokens, 0)[place] = pair // op.top_k
        longs(pairs.planes, 0)[place] = picks[pair]
        starts[picks[pair]] += 1


@kernel
def run_gather(op: Record, task: int) -> None:
    """Over the batch of pairs: give each a copy of its row."""
    for pair in task_rows(op, task):
        x = floats(op.x, longs(batch_at(op.batch).tokens, pair)[0] * op.x_stride)
        for i in range(0, op.width, LANES):
            store(floats(op.out, pair * op.stride), i, load(x, i))


@kernel
def run_combine(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        places, shares = ints(op.places, row * op.top_k), floats(op.shares, row * op.top_k)
        for i in range(0, op.width, LANES):
            total = splat(ZERO)
            for choice in range(op.top_k):
                y = load(floats(op.x, places[choice] * op.x_stride), i)
                total = fma(splat(shares[choice]), y, total)
            if op.add:
                total = total + load(floats(op.add, row * op.stride), i)
            store(floats(op.out, row * op.stride), i, total)
