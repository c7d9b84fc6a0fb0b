"""For benchmarks on random weights: the same draws as those of `runner/replay.py`."""

import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.rows import HIDDEN, LOOP, POSITION, SEAT, TOKEN, WORDS
from depthbatch.backends.cuda.sampler import RESULT_WORDS
from depthbatch.backends.cuda.seats import SEAT_WORDS, SeatTables, mix, unsigned_at, word

_PROMPT_KEY, _PROMPT_LENGTH = map(word, ("prompt_key", "prompt_length"))


@triton.jit
def replayed_draw(settings: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    token_key = (position.to(tl.uint64) << 32) | token.to(tl.uint64)
    return mix(mix(unsigned_at(settings + _PROMPT_KEY)) + token_key)


def agree(
    rows: Tensor, seats: SeatTables, done: Tensor, rates: Tensor, vocabulary: int, results: Tensor
) -> None:
    """Put `ReplayedAgreement`'s made-up tokens in place of those drawn."""
    _agree[(len(rows),)](
        rows, seats.records, seats.tokens, done, rates, results,
        len(rates), seats.tokens.shape[1], vocabulary,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "length"])
def _agree(
    rows: tl.tensor, seats: tl.tensor, tokens: tl.tensor, done: tl.tensor, rates: tl.tensor,
    results: tl.tensor, count: tl.tensor, length: tl.tensor, VOCABULARY: tl.constexpr,
) -> None:  # fmt: skip
    row = rows + tl.program_id(0) * WORDS
    seat = tl.load(row + SEAT).to(tl.int64)
    if seat < 0:
        return
    settings = seats + seat * SEAT_WORDS
    position = tl.load(row + POSITION)
    loops = tl.load(row + LOOP)
    final = mix(replayed_draw(settings, position, tl.load(row + TOKEN)))
    misses = mix(final).to(tl.float32) * 2.0**-64 >= tl.load(rates + tl.minimum(loops, count) - 1)
    wrong = misses & (tl.load(done + tl.load(row + HIDDEN)) == 0)
    token = (((final >> 1).to(tl.int64) + tl.where(wrong, loops, 0)) % VOCABULARY).to(tl.int32)
    tl.store(results + tl.program_id(0) * RESULT_WORDS, token)
    is_drawn = position + 1 >= tl.load(settings + _PROMPT_LENGTH)
    tl.store(tokens + seat * length + position + 1, token, is_drawn)
