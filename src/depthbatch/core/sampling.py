"""What a sampler reads and returns.

A draw is a race: each token that passes the filters gets an exponential waiting time from
(seed, position, token), divided by its probability, and the earliest wins. Penalties are read
from the token history. So a sampler keeps no state that a preemption could lose.

Order: repetition, frequency and presence penalties, bias, mask, temperature, top-k, top-p, min-p.
Logprobs are the model's own, from before all of these. Within the prompt nothing is drawn: the
prompt's own token is scored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.params import MAX_LOGIT_BIAS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, SamplingParams

GREEDY_BELOW = 1e-5  # temperatures under this take the best token
MAX_CHAIN = 8  # a token and its drafts
FAILED = -1  # in place of a token, when the logits are not finite
_NO_TOKEN = -2

# The constants of the SplitMix64 generator, which makes the noise.
NOISE_STEP = np.uint64(0x9E3779B97F4A7C15)
NOISE_MIX = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),  # 0: all
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("prompt_length", np.int32),
        ("first_stop_position", np.int32),  # stop tokens are banned before it
        ("logprobs", np.int32),  # how many alternatives; -1: not even the token's own
        ("bias_count", np.int32),
        ("masked", np.int32),  # whether only the tokens of its mask may be drawn
    ],
    align=True,
)


def mix(bits: Ints) -> Ints:
    """Scramble 64-bit words."""
    bits = bits + NOISE_STEP
    bits = (bits ^ (bits >> 30)) * NOISE_MIX[0]
    bits = (bits ^ (bits >> 27)) * NOISE_MIX[1]
    return bits ^ (bits >> 31)


class SamplingTable:
    """Each seat's settings and tokens."""

    def __init__(self, seats: int, max_length: int, vocabulary: int = 0) -> None:
        self.settings = np.zeros(seats, SETTINGS)
        self.tokens = lazy_zeros((seats, max_length), np.int32)
        self.stop_tokens = np.full((seats, MAX_STOP_TOKENS), _NO_TOKEN, np.int32)
        self.bias_tokens = np.zeros((seats, MAX_LOGIT_BIAS), np.int32)
        self.bias_values = np.zeros((seats, MAX_LOGIT_BIAS), np.float32)
        # From a grammar, by seat and by position modulo `MAX_CHAIN`: a bit for each token that it
        # allows there, and whether it allows nothing after the one that was drawn.
        self.masks = lazy_zeros((seats, MAX_CHAIN, -(-vocabulary // 32)), np.uint32)
        self.complete = np.zeros((seats, MAX_CHAIN), np.bool_)
        # The tokens that it forces next: the first one's position, their count, and they.
        self.forced = np.zeros((seats, MAX_CHAIN + 1), np.int32)

    def seat(
        self, seat: int, params: SamplingParams, seed: int, stops: Sequence[int], prompt_length: int
    ) -> None:
        """Write a seat's settings. Those left at None do nothing."""
        bias = params.logit_bias or {}
        self.settings[seat] = (
            seed,
            1.0 if params.temperature is None else params.temperature,
            1.0 if params.top_p is None else params.top_p,
            params.min_p or 0.0,
            min(max(params.top_k or 0, 0), 2**31 - 1),
            params.presence_penalty or 0.0,
            params.frequency_penalty or 0.0,
            params.repetition_penalty or 1.0,
            prompt_length,
            prompt_length + (params.min_tokens or 0),
            -1 if params.logprobs is None else params.logprobs,
            len(bias),
            False,
        )
        self.complete[seat] = self.forced[seat] = False
        self.bias_tokens[seat, : len(bias)] = list(bias)
        self.bias_values[seat, : len(bias)] = list(bias.values())
        self.stop_tokens[seat] = _NO_TOKEN
        self.stop_tokens[seat, : len(stops)] = stops


class Samples(NamedTuple):
    """Logprobs are filled in only as far as each row asked for them."""

    tokens: Ints
    logprobs: Floats
    top_tokens: Ints
    top_logprobs: Floats

    @classmethod
    def zeros(cls, rows: int) -> "Samples":
        return cls(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros((rows, MAX_TOP_LOGPROBS), np.int32),
            np.zeros((rows, MAX_TOP_LOGPROBS), np.float32),
        )
