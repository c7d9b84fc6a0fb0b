"""For benchmarks on random weights: exits and agreements drawn at the rates of a real model.

As with a real model, the draws depend on the text alone, so every policy sees the same ones.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from depthbatch.core.arrays import Flags, Floats, Ints
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import mix
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.steps import Layout


def prompt_key(request: Request) -> int:
    return zlib.crc32(request.prompt.astype(np.int32).tobytes())


class _Draws:
    def __init__(self, layout: Layout) -> None:
        self._prompt_key = np.zeros(layout.seats, np.uint64)

    def seat(self, seat: int, request: Request) -> None:
        self._prompt_key[seat] = prompt_key(request)

    def _draw(self, rows: RowBatch, tokens: Ints) -> Ints:
        token_key = (rows.positions << 32 | tokens).astype(np.uint64)
        return mix(mix(self._prompt_key[rows.seats]) + token_key)


class ReplayedExits(_Draws):
    """A depth drawn evenly from a list, revealed only once that loop has run."""

    in_use = True

    def __init__(self, layout: Layout, depths: Sequence[int]) -> None:
        super().__init__(layout)
        self._depths = np.array(depths)

    def decide(
        self,
        rows: RowBatch,
        tokens: Ints,
        before: Floats,
        after: Floats,
        gate: Floats | None = None,
    ) -> Flags:
        exits: Flags = rows.loops + 1 >= self._depths[self._draw(rows, tokens) % len(self._depths)]
        return exits


class ReplayedAgreement(_Draws):
    """Made-up tokens in place of those sampled. After loop k, `rates[k - 1]` of them are final."""

    def __init__(self, layout: Layout, rates: Sequence[float], vocabulary: int) -> None:
        super().__init__(layout)
        self._rates, self._vocabulary = np.array(rates), vocabulary

    def tokens(self, rows: RowBatch, inputs: Ints) -> Ints:
        final = mix(self._draw(rows, inputs))
        rates = self._rates[np.minimum(rows.loops, len(self._rates)) - 1]
        wrong = (rows.loops < rows.depths) & (mix(final) / 2.0**64 >= rates)
        tokens: Ints = ((final >> 1).astype(np.int64) + wrong * rows.loops) % self._vocabulary
        return tokens
