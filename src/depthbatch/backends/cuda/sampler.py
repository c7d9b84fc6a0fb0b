"""Sampling as in `core/sampling.py`, with no sort: one program for each row scans its logits.

Each token draws an exponential waiting time, and the first to arrive wins (the *race*). Top-k
bisects for the k-th logit. Top-p runs the race, and if the winner lies outside the nucleus, runs it
again among the likelier tokens. Waiting times are fixed, so that finds the same winner.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.rows import POSITION, SEAT, WORDS
from depthbatch.backends.cuda.seats import (
    SEAT_WORDS,
    STEP,
    SeatTables,
    mix,
    real_at,
    unsigned_at,
    word,
)
from depthbatch.core import sampling
from depthbatch.core.arrays import Ints
from depthbatch.core.params import MAX_LOGIT_BIAS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from depthbatch.core.sampling import MAX_CHAIN, Samples

INFINITY = tl.constexpr(float("inf"))
_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
_CHAIN = tl.constexpr(MAX_CHAIN)
RESULT_WORDS = tl.constexpr(2 + 2 * MAX_TOP_LOGPROBS)  # the fields of `Samples`, in order
_BIASES, _STOPS = tl.constexpr(MAX_LOGIT_BIAS), tl.constexpr(MAX_STOP_TOKENS)
_GREEDY_BELOW, _FAILED = tl.constexpr(sampling.GREEDY_BELOW), tl.constexpr(sampling.FAILED)
# Waiting times differ by less than e^40, so a token that far behind the best one never wins.
_HOPELESS = tl.constexpr(40.0)

_SEED, _TEMPERATURE, _PROMPT_LENGTH = map(word, ("seed", "temperature", "prompt_length"))
_TOP_K, _TOP_P, _MIN_P, _LOGPROBS = map(word, ("top_k", "top_p", "min_p", "logprobs"))
_PRESENCE, _FREQUENCY = map(word, ("presence_penalty", "frequency_penalty"))
_REPETITION, _FIRST_STOP = map(word, ("repetition_penalty", "first_stop_position"))
_BIAS_COUNT, _MASKED = map(word, ("bias_count", "masked"))


def sample(logits: Tensor, rows: Tensor, seats: SeatTables, results: Tensor) -> None:
    """Draw the token after each row, into `results` and the seat's history."""
    count, vocabulary = logits.shape
    block = min(4096, max(128, triton.next_power_of_2(vocabulary)))
    _sample[(count,)](
        logits, torch.empty_like(logits), rows, seats.records, seats.tokens, seats.stop_tokens,
        seats.bias_tokens, seats.bias_values, seats.masks, results, seats.tokens.shape[1],
        vocabulary, block, num_warps=max(4, block // 256),
    )  # fmt: skip


def unpack(results: Ints) -> Samples:
    reals, top = results.view(np.float32), 2 + MAX_TOP_LOGPROBS
    return Samples(results[:, 0], reals[:, 1], results[:, 2:top], reals[:, top:])


@triton.jit(do_not_specialize=["length"])
def _sample(
    logits: tl.tensor, scratch: tl.tensor, rows: tl.tensor, seats: tl.tensor, tokens: tl.tensor,
    stops: tl.tensor, bias_tokens: tl.tensor, bias_values: tl.tensor, masks: tl.tensor,
    results: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    seat = tl.load(rows + index * WORDS + SEAT).to(tl.int64)
    if seat < 0:
        return
    position = tl.load(rows + index * WORDS + POSITION) + 1
    settings = seats + seat * SEAT_WORDS
    history = tokens + seat * length
    raw = logits + index * COUNT
    result = results + index * RESULT_WORDS
    is_prompt = position < tl.load(settings + _PROMPT_LENGTH)

    peak, token, finite = _best_after(raw, INFINITY, -1, COUNT, BLOCK)
    if finite == 0:
        tl.store(result, _FAILED)
        tl.store(history + position, 0, ~is_prompt)  # the next step may start from it
        return

    if is_prompt:
        token = tl.load(history + position)
    else:
        adjusted = raw
        adjusted_peak = peak
        if _needs_adjusting(settings, position):
            adjusted = scratch + index * COUNT
            _adjust(
                raw, adjusted, settings, history, position, stops + seat * _STOPS,
                bias_tokens + seat * _BIASES, bias_values + seat * _BIASES,
                masks + (seat * _CHAIN + position % _CHAIN) * ((COUNT + 31) // 32), COUNT, BLOCK,
            )  # fmt: skip
            adjusted_peak, token, _ = _best_after(adjusted, INFINITY, -1, COUNT, BLOCK)
        if (real_at(settings + _TEMPERATURE) >= _GREEDY_BELOW) & (adjusted_peak > -INFINITY):
            token = _draw(adjusted, adjusted_peak, settings, position, COUNT, BLOCK)
        tl.store(history + position, token)
    tl.store(result, token)

    alternatives = tl.load(settings + _LOGPROBS)
    if alternatives >= 0:
        shift = tl.log(_above(raw, -INFINITY, peak, 1.0, COUNT, BLOCK)[1])
        tl.store(result + 1, (tl.load(raw + token) - peak - shift).to(tl.int32, bitcast=True))
        logit = peak + INFINITY
        other = token
        for rank in range(alternatives):
            logit, other, _ = _best_after(raw, logit, other, COUNT, BLOCK)
            tl.store(result + 2 + rank, other)
            tl.store(result + 2 + _TOP + rank, (logit - peak - shift).to(tl.int32, bitcast=True))


@triton.jit
def _needs_adjusting(settings: tl.tensor, position: tl.tensor) -> tl.tensor:
    return (
        (real_at(settings + _REPETITION) != 1)
        | (real_at(settings + _PRESENCE) != 0)
        | (real_at(settings + _FREQUENCY) != 0)
        | (tl.load(settings + _BIAS_COUNT) != 0)
        | (tl.load(settings + _MASKED) != 0)
        | (position < tl.load(settings + _FIRST_STOP))
    )


@triton.jit
def _adjust(
    raw: tl.tensor, out: tl.tensor, settings: tl.tensor, history: tl.tensor, position: tl.tensor,
    stops: tl.tensor, bias_tokens: tl.tensor, bias_values: tl.tensor, mask: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Between two barriers, all that is written to one token is the same, so no order matters."""
    lane = tl.arange(0, BLOCK)
    for start in range(0, COUNT, BLOCK):
        at = start + lane
        tl.store(out + at, tl.load(raw + at, at < COUNT), at < COUNT)
    tl.debug_barrier()

    repetition = real_at(settings + _REPETITION)
    prompt_length = tl.load(settings + _PROMPT_LENGTH)
    for generated in range(2):
        for start in range(generated * prompt_length, position, BLOCK):
            inside = start + lane < position
            seen = tl.load(history + start + lane, inside, 0)
            logit = tl.load(raw + seen)
            logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
            tl.store(out + seen, logit - generated * real_at(settings + _PRESENCE), inside)
        tl.debug_barrier()
    for start in range(prompt_length, position, BLOCK):
        inside = start + lane < position
        seen = tl.load(history + start + lane, inside, 0)
        tl.atomic_add(out + seen, -real_at(settings + _FREQUENCY), inside, sem="relaxed")
    tl.debug_barrier()

    entry = tl.arange(0, _BIASES)
    biased = entry < tl.load(settings + _BIAS_COUNT)
    bias = tl.load(bias_values + entry)
    tl.atomic_add(out + tl.load(bias_tokens + entry), bias, biased, sem="relaxed")
    tl.debug_barrier()

    stop = tl.load(stops + tl.arange(0, _STOPS))
    tl.store(out + stop, -INFINITY, (stop >= 0) & (position < tl.load(settings + _FIRST_STOP)))
    for start in range(0, COUNT * tl.load(settings + _MASKED), BLOCK):
        at = start + lane
        bits = tl.load(mask + at // 32, at < COUNT, -1)
        tl.store(out + at, -INFINITY, (bits >> (at % 32)) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _draw(
    logits: tl.tensor, peak: tl.tensor, settings: tl.tensor, position: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    temperature = real_at(settings + _TEMPERATURE)
    top_k = tl.load(settings + _TOP_K)
    top_p = real_at(settings + _TOP_P)
    sharpness = 1 / temperature
    least = peak - _HOPELESS * temperature
    if (top_k > 0) & (top_k < COUNT):
        least = _kth_largest(logits, top_k, least, peak, COUNT, BLOCK)
    nucleus = INFINITY + top_p
    if top_p < 1:
        count, mass = _above(logits, least, peak, sharpness, COUNT, BLOCK)
        ties = tl.maximum(tl.minimum(top_k, COUNT) - count, 0)
        nucleus = top_p * (mass + ties * tl.exp((least - peak) * sharpness))

    seed = unsigned_at(settings + _SEED) | (unsigned_at(settings + _SEED + 1) << 32)
    key = mix(mix(seed) + position.to(tl.uint64))
    min_p = real_at(settings + _MIN_P)
    token = top_k * 0
    refused = peak - INFINITY
    searching = refused < peak
    while searching:
        token = _race(logits, least, refused, peak, sharpness, min_p, key, COUNT, BLOCK)
        refused = tl.load(logits + token)
        searching = (top_p < 1) & (refused < peak)
        if searching:
            searching = _above(logits, refused, peak, sharpness, COUNT, BLOCK)[1] >= nucleus
    return token


@triton.jit
def _race(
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
def _kth_largest(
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
def _above(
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
def _best_after(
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
