"""Sampling without a sort: a task is one row of logits. `core.sampling` defines the result."""

import math

import numpy as np

from depthbatch.backends.cpu.jit import (
    Pointer,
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
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import (
    INFINITY,
    ONE,
    ZERO,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from depthbatch.core.params import MAX_LOGIT_BIAS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from depthbatch.core.sampling import (
    FAILED,
    GREEDY_BELOW,
    MAX_CHAIN,
    NOISE_MIX,
    NOISE_STEP,
    SETTINGS,
)

# The batch's planes are seats here.
SAMPLE = arguments(
    "logits stride vocabulary settings history history_stride stop_tokens bias_tokens bias_values"
    " masks tokens logprobs top_tokens top_logprobs"
)
sample_at = record_at(SAMPLE)
_settings_at = record_at(SETTINGS)
_SETTINGS_BYTES = SETTINGS.itemsize
_LARGEST = np.float32(1e30)


def scratch_floats(vocabulary: int) -> int:
    return 2 * (vocabulary + LANES)


@kernel
def run_sample(op: Record, row: int, scratch: int) -> None:
    batch = batch_at(op.batch)
    seat, position = longs(batch.planes, row)[0], longs(batch.positions, row)[0]
    settings = _settings_at(op.settings + seat * _SETTINGS_BYTES)
    raw, width = floats(op.logits, row * op.stride), ceil_div(op.vocabulary, LANES) * LANES
    logits, weights = floats(scratch, 0), floats(scratch, width)
    if not _copy_finite(raw, op.vocabulary, width, logits):
        ints(op.tokens, row)[0] = FAILED
        return

    peak, log_total = ZERO, ZERO
    if settings.logprobs >= 0:
        peak = _peak(logits, width)
        log_total = np.log(_weigh(logits, width, peak, ONE, weights))
        _list_best(op, row, settings.logprobs, peak, log_total)

    if position < settings.prompt_length:
        token = ints(op.history, seat * op.history_stride)[position]
    else:
        _adjust(op, seat, position, settings, logits, ints(scratch, width))
        token = _draw(logits, width, settings, position, weights)
    ints(op.tokens, row)[0] = token
    if settings.logprobs >= 0:
        floats(op.logprobs, row)[0] = raw[token] - peak - log_total


@kernel
def _copy_finite(raw: Pointer, count: int, width: int, out: Pointer) -> bool:
    finite = True
    for i in range(count):
        out[i] = raw[i]
        finite &= abs(raw[i]) < INFINITY
    for i in range(count, width):
        out[i] = -INFINITY
    return finite


@kernel
def _peak(logits: Pointer, width: int) -> np.float32:
    highest = splat(-INFINITY)
    for i in range(0, width, LANES):
        highest = maximum(highest, load(logits, i))
    return np.float32(lane_max(highest))


@kernel
def _weigh(
    logits: Pointer, width: int, peak: np.float32, temperature: np.float32, weights: Pointer
) -> np.float32:
    """Write each token's probability relative to the best one's, and return their sum."""
    total, lanes = 0.0, splat(ZERO)
    for i in range(0, width, LANES):
        weight = exp((load(logits, i) - splat(peak)) * splat(ONE / temperature))
        store(weights, i, weight)
        lanes = lanes + weight
        if i % 1024 == 0:  # a long float32 sum would drop the small weights
            total, lanes = total + lane_sum(lanes), splat(ZERO)
    return np.float32(total + lane_sum(lanes))


@kernel
def _list_best(op: Record, row: int, count: int, peak: np.float32, log_total: np.float32) -> None:
    if count == 0:
        return
    raw = floats(op.logits, row * op.stride)
    tokens = ints(op.top_tokens, row * MAX_TOP_LOGPROBS)
    values = floats(op.top_logprobs, row * MAX_TOP_LOGPROBS)
    for place in range(count):
        values[place] = -INFINITY
    for token in range(op.vocabulary):
        if raw[token] > values[count - 1]:
            place = count - 1
            while place and raw[token] > values[place - 1]:
                tokens[place], values[place] = tokens[place - 1], values[place - 1]
                place -= 1
            tokens[place], values[place] = token, raw[token]
    for place in range(count):
        values[place] = values[place] - peak - log_total


@kernel
def _adjust(
    op: Record, seat: int, position: int, settings: Record, logits: Pointer, counts: Pointer
) -> None:
    """Apply penalties, bias, the ban on stopping early and the mask."""
    repetition = settings.repetition_penalty
    if repetition != 1 or settings.frequency_penalty != 0 or settings.presence_penalty != 0:
        history = ints(op.history, seat * op.history_stride)
        for i in range(position):
            counts[history[i]] = 0
        for i in range(settings.prompt_length, position):
            counts[history[i]] += 1
        for i in range(position):
            token = history[i]
            if counts[token] >= 0:
                x = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
                if counts[token]:
                    x -= np.float32(counts[token]) * settings.frequency_penalty
                    x -= settings.presence_penalty
                logits[token] = min(max(x, -_LARGEST), _LARGEST)
                counts[token] = -1  # done

    biased = ints(op.bias_tokens, seat * MAX_LOGIT_BIAS)
    for i in range(settings.bias_count):
        logits[biased[i]] += floats(op.bias_values, seat * MAX_LOGIT_BIAS)[i]
    if position < settings.first_stop_position:
        stops = ints(op.stop_tokens, seat * MAX_STOP_TOKENS)
        for i in range(MAX_STOP_TOKENS):
            if stops[i] >= 0:
                logits[stops[i]] = -INFINITY
    if settings.masked:
        mask = ints(
            op.masks, (seat * MAX_CHAIN + position % MAX_CHAIN) * ceil_div(op.vocabulary, 32)
        )
        for token in range(op.vocabulary):
            logits[token] = logits[token] if mask[token >> 5] >> (token & 31) & 1 else -INFINITY


@kernel
def _draw(logits: Pointer, width: int, settings: Record, position: int, weights: Pointer) -> int:
    peak = _peak(logits, width)
    winner = 0
    if settings.temperature < GREEDY_BELOW:
        while logits[winner] != peak:
            winner += 1
        return winner

    mass = _weigh(logits, width, peak, settings.temperature, weights)
    # Under this, weights are zero.
    floor = max(peak - np.float32(61) * settings.temperature, -_LARGEST)
    if settings.top_k:
        floor, mass = _cut(logits, weights, width, floor, peak, settings.top_k, INFINITY)
    if settings.top_p < 1:
        no_limit = width + 1  # more tokens than there are, or a whole vocabulary would be enough
        floor, mass = _cut(logits, weights, width, floor, peak, no_limit, settings.top_p * mass)

    key = _mix(_mix(settings.seed) + np.uint64(position))
    best = 0.0
    for token in range(width):
        if logits[token] >= floor and weights[token] >= settings.min_p:
            bits = _mix(key + np.uint64(token) * NOISE_STEP) >> np.uint64(12)
            uniform = (np.int64(bits) + 0.5) * 2.0**-52
            # The wait is at least the uniform number, which rules most tokens out with no log.
            if weights[token] > best * uniform:
                speed = weights[token] / -math.log1p(-uniform)
                if speed > best:
                    best, winner = speed, token
    return winner


@kernel
def _cut(
    logits: Pointer,
    weights: Pointer,
    width: int,
    floor: np.float32,
    peak: np.float32,
    enough_tokens: int,
    enough_mass: np.float32,
) -> tuple[np.float32, np.float32]:
    """Bisect for the highest floor that keeps enough tokens or mass. Returns it and its mass."""
    count, mass = _tally(logits, weights, width, peak)
    if count >= enough_tokens or mass >= enough_mass:
        return peak, mass
    high, high_count = peak, count
    count, mass = _tally(logits, weights, width, floor)
    while count - high_count > 1 and count != enough_tokens:
        middle = (floor + high) * np.float32(0.5)
        if not floor < middle < high:  # a tie
            break
        middle_count, middle_mass = _tally(logits, weights, width, middle)
        if middle_count >= enough_tokens or middle_mass >= enough_mass:
            floor, count, mass = middle, middle_count, middle_mass
        else:
            high, high_count = middle, middle_count
    return floor, mass


@kernel
def _tally(
    logits: Pointer, weights: Pointer, width: int, floor: np.float32
) -> tuple[np.float32, np.float32]:
    count, mass = splat(ZERO), splat(ZERO)
    for i in range(0, width, LANES):
        count = count + where_at_least(load(logits, i), splat(floor), splat(ONE))
        mass = mass + where_at_least(load(logits, i), splat(floor), load(weights, i))
    return lane_sum(count), lane_sum(mass)


@kernel
def _mix(bits: np.uint64) -> np.uint64:
    bits = bits + NOISE_STEP
    bits = (bits ^ (bits >> np.uint64(30))) * NOISE_MIX[0]
    bits = (bits ^ (bits >> np.uint64(27))) * NOISE_MIX[1]
    return bits ^ (bits >> np.uint64(31))
