"""The sampler's passes over one row of logits. Each lane keeps its own best until the end."""

import triton
import triton.language as tl

from depthbatch.kernels.triton.seats import STEP, mix

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def race(
    logits: tl.tensor, least: tl.tensor, refused: tl.tensor, peak: tl.tensor, sharpness: tl.tensor,
    min_p: tl.tensor, key: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The winner among the logits from `least` on that are above `refused`."""
    lane = tl.arange(0, BLOCK)
    best = tl.full((BLOCK,), -1.0, tl.float32)
    winner = lane
    for start in range(0, COUNT, BLOCK):
        at = start + lane
        logit = tl.load(logits + at, at < COUNT, -INFINITY)
        weight = tl.exp((logit - peak) * sharpness)
        bits = mix(key + at.to(tl.uint64) * STEP) >> 12
        chance = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
        # -log(1 - chance). The short waits are those that win, and 1 - chance would round them.
        series = chance * (1 + chance * (1 / 2 + chance * (1 / 3 + chance / 4)))
        speed = weight / tl.where(chance < 1 / 32, series, -tl.log(1 - chance))
        better = (logit >= least) & (logit > refused) & (weight >= min_p) & (speed > best)
        best = tl.where(better, speed, best)
        winner = tl.where(better, at, winner)
    return tl.min(tl.where(best == tl.max(best), winner, COUNT - 1))


@triton.jit
def kth_largest(
    logits: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Or `low`, if that is more. Each bound moves on to a logit, so few passes are needed."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle < high), middle, high)
        counts = tl.full((BLOCK,), 0, tl.int32)
        over = tl.full((BLOCK,), INFINITY, tl.float32)
        under = -over
        for start in range(0, COUNT, BLOCK):
            at = start + tl.arange(0, BLOCK)
            logit = tl.load(logits + at, at < COUNT, -INFINITY)
            counts += (logit >= middle).to(tl.int32)
            over = tl.where(logit >= middle, tl.minimum(over, logit), over)
            under = tl.where(logit >= middle, under, tl.maximum(under, logit))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(over), low)
        high = tl.where(count > k, high, tl.max(under))
    return low


@triton.jit
def above(
    logits: tl.tensor, floor: tl.tensor, peak: tl.tensor, sharpness: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """How many logits are above `floor`, and their weight in all."""
    counts = tl.full((BLOCK,), 0, tl.int32)
    masses = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, COUNT, BLOCK):
        at = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + at, at < COUNT, -INFINITY)
        counts += (logit > floor).to(tl.int32)
        masses += tl.where(logit > floor, tl.exp((logit - peak) * sharpness), 0.0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def best_after(
    logits: tl.tensor, last_logit: tl.tensor, last_token: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The next logit and token in order of rank, and 1 if all are finite."""
    lane = tl.arange(0, BLOCK)
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    winner = lane
    finite = lane >= 0
    for start in range(0, COUNT, BLOCK):
        at = start + lane
        logit = tl.load(logits + at, at < COUNT, -INFINITY)
        finite &= (tl.abs(logit) < INFINITY) | (at >= COUNT)
        later = (logit < last_logit) | ((logit == last_logit) & (at > last_token))
        better = later & (logit > best)
        best = tl.where(better, logit, best)
        winner = tl.where(better, at, winner)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, winner, COUNT - 1)), tl.min(finite.to(tl.int32))
