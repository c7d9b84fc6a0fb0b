"""Rotary position embeddings: how many radians each pair of a head turns for each position.

Publishers compute these in float32 with torch. One bit of a frequency, times a far position, is
a visible angle, so we round wherever torch does.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from depthbatch.backends.interface import Ops, Rotary, Value
from depthbatch.core.arrays import Floats
from depthbatch.layers.basic import Scope

# Torch's pow takes whole runs of this many numbers to SLEEF, and the rest to the C library.
_RUN = 32
# SLEEF's polynomials, highest power first.
_LOG_TERMS = 0.24032035, 0.28511268, 0.400008
_EXP_TERMS = 0.0013632465, 0.008365969, 0.041671082, 0.16666552, 0.49999985
_LOG_CUBIC_TERM = 0.6666666306220754


class RopeSpec(NamedTuple):
    frequencies: Floats
    scale: float = 1.0  # of cosines and sines
    # LongRoPE: a sequence longer than `short_context` has these frequencies at all its positions.
    long_frequencies: Floats | None = None
    short_context: int | None = None
    reach: int = 0  # the context that scaling makes possible


class Rope:
    def __init__(self, scope: Scope, spec: RopeSpec) -> None:
        long = spec.frequencies if spec.long_frequencies is None else spec.long_frequencies
        self.rotary = Rotary(scope.vector(spec.frequencies), scope.vector(long), spec.scale)


class Angles(dict[Rope | None, Value]):
    """Each rope's rotation of a batch, computed once for all the layers of a stage."""

    def __init__(self, ops: Ops) -> None:
        super().__init__({None: None})
        self._ops = ops

    def __missing__(self, rope: Rope) -> Value:
        return self.setdefault(rope, self._ops.rotation(rope.rotary))


def run_layers(ops: Ops, layers: Iterable[Callable[..., Value]], x: Value) -> Value:
    """One after another, with the same angles."""
    angles = Angles(ops)
    for layer in layers:
        x = layer(ops, x, angles)
    return x


def plain_frequencies(base: float, head_size: int) -> Floats:
    exponents, rounded = np.arange(0, head_size, 2, dtype=np.float32) / head_size, np.float32(base)
    whole = len(exponents) - len(exponents) % _RUN
    powers = [*_powers(float(rounded), exponents[:whole]), *(rounded**x for x in exponents[whole:])]
    return 1 / np.array(powers, np.float32)


def llama3_frequencies(
    plain: Floats, factor: float, trained_context: float, low: float, high: float
) -> Floats:
    """Pairs that turn over `high` times in the trained context stay, and under `low` slow down."""
    slowed, turns = plain / factor, trained_context * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    # The rest are blended, from the nearer end.
    nearer, step = np.where(kept < 0.5, slowed, plain), np.where(kept < 0.5, kept, kept - 1)
    return _fma(step, plain - slowed, nearer)


def yarn_frequencies(
    plain: Floats, base: float, factor: float, trained: int, turns: tuple[float, float], whole: bool
) -> Floats:
    """As for Llama 3, but blended by the pair's index, between two that may be made `whole`."""
    first, last = (len(plain) * math.log(trained / (2 * math.pi * n), base) for n in turns)
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    return np.asarray(plain * (1 - slowed + slowed / factor), np.float32)


def _powers(base: float, exponents: Floats) -> Floats:
    """`exp(exponents * log(base))` by SLEEF's polynomials, which miss the last bit 1 time in 80."""
    octave = math.floor(math.log2(base / 0.75))
    x = (base - 2.0**octave) / (base + 2.0**octave)
    series = _LOG_CUBIC_TERM + x**2 * float(_polynomial(_LOG_TERMS, np.array(np.float32(x) ** 2)))
    logs = exponents.astype(np.float64) * (octave * math.log(2) + 2 * x + x**3 * series)
    octaves = np.rint(logs / math.log(2))
    rest = logs - octaves * math.log(2)
    powers: Floats = (1 + rest + rest**2 * _polynomial(_EXP_TERMS, rest)) * 2**octaves
    return powers


def _polynomial(terms: tuple[float, ...], x: Floats) -> Floats:
    total: Floats = np.zeros_like(x, np.float32)
    for term in terms:
        total = _fma(total, x.astype(np.float32), np.array(term, np.float32))
    return total


def _fma(a: Floats, b: Floats, c: Floats) -> Floats:
    """`a * b + c`, rounded to float32 only at the end."""
    return np.asarray(a.astype(np.float64) * b + c, np.float32)
