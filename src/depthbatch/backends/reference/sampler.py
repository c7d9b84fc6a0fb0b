"""Sampling by a full sort, in float64."""

import numpy as np

from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.sampling import (
    FAILED,
    GREEDY_BELOW,
    MAX_CHAIN,
    NOISE_STEP,
    Samples,
    SamplingTable,
    mix,
)


def sample(logits: Floats, table: SamplingTable, seats: Ints, positions: Ints) -> Samples:
    out = Samples.zeros(len(seats))
    for row, (seat, position) in enumerate(zip(seats.tolist(), positions.tolist(), strict=True)):
        raw = logits[row].astype(np.float64)
        if not np.isfinite(raw).all():
            out.tokens[row] = FAILED
            continue
        settings = table.settings[seat]
        token = table.tokens[seat, position] if position < settings["prompt_length"] else None
        if token is None:
            token = _draw(_adjusted(raw, table, seat, position), settings, position)
        out.tokens[row] = token
        if (count := settings["logprobs"]) >= 0:
            logprobs = raw - np.logaddexp.reduce(raw)
            best = np.argsort(-raw, kind="stable")[:count]
            out.logprobs[row] = logprobs[token]
            out.top_tokens[row, :count], out.top_logprobs[row, :count] = best, logprobs[best]
    return out


def _adjusted(raw: Floats, table: SamplingTable, seat: int, position: int) -> Floats:
    settings, history, logits = table.settings[seat], table.tokens[seat, :position], raw.copy()
    penalty = settings["repetition_penalty"]
    logits[history] = np.where(raw[history] > 0, raw[history] / penalty, raw[history] * penalty)
    counts = np.bincount(history[settings["prompt_length"] :], minlength=len(raw))
    logits -= counts * settings["frequency_penalty"] + (counts > 0) * settings["presence_penalty"]
    biased = slice(settings["bias_count"])
    logits[table.bias_tokens[seat, biased]] += table.bias_values[seat, biased]
    if position < settings["first_stop_position"]:
        stops = table.stop_tokens[seat]
        logits[stops[stops >= 0]] = -np.inf
    if settings["masked"]:
        allowed = np.unpackbits(
            table.masks[seat, position % MAX_CHAIN].view(np.uint8), bitorder="little"
        )
        logits[allowed[: len(raw)] == 0] = -np.inf
    return logits


def _draw(logits: Floats, settings: np.void, position: int) -> int:
    if settings["temperature"] < GREEDY_BELOW:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / settings["temperature"])
    order = np.argsort(-logits, kind="stable")[: settings["top_k"] or None]
    if settings["top_p"] < 1:
        mass = np.cumsum(weights[order])
        order = order[: np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1]
    # Tokens that tie with the last one kept stay in too.
    kept = (logits >= logits[order[-1]]) & (weights >= settings["min_p"])
    key = mix(mix(np.array([settings["seed"]])) + np.array([position], np.uint64))
    bits = mix(key + np.arange(len(logits), dtype=np.uint64) * NOISE_STEP)
    waits = -np.log1p(-((bits >> 12) + 0.5) / 2.0**52)
    return int(np.argmax(np.where(kept, weights / waits, 0)))
