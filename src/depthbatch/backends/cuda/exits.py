"""The end of a loop: keep the state, apply the exit rule, and point skipped loops at this one."""

import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.replay import replayed_draw
from depthbatch.backends.cuda.rows import (
    DEPTH,
    HIDDEN,
    LINE,
    LOOP,
    POSITION,
    SEAT,
    SLOT,
    TOKEN,
    WORDS,
    Tables,
)
from depthbatch.backends.cuda.rowwise import RowBlock
from depthbatch.backends.cuda.seats import SEAT_WORDS, real_at, word

CRITERIA = {"gate-cdf": 1, "latent-diff": 2, "cosine": 3}  # 0: none
_GATE_CDF, _LATENT_DIFF, _COSINE = map(tl.constexpr, CRITERIA.values())
_CRITERION, _THRESHOLD, _MIN_DEPTH = map(word, ("criterion", "threshold", "min_depth"))
_FULL_DEPTH, _KNOWN = map(word, ("full_depth", "known"))


def end_loop(
    rows: Tensor,
    tables: Tables,
    seats: Tensor,
    before: Tensor,
    after: Tensor,
    gate: Tensor | None,
    pool: Tensor,
    staying: Tensor,
    replayed_depths: Tensor | None,
) -> None:
    """`staying` is, by hidden state, the gate's chance of no exit so far."""
    (count, width), (_, planes, length) = after.shape, tables.slots.shape
    block = RowBlock.of(width)
    _end_loop[(triton.cdiv(count, block.rows),)](
        rows, tables.slots, tables.done, seats, before, after, gate, pool, staying,
        replayed_depths, 1 if replayed_depths is None else len(replayed_depths), count, length,
        width, block.rows, block.lanes, tables.loop_planes, triton.next_power_of_2(planes),
        num_warps=block.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["choices", "count", "length"])
def _end_loop(
    rows: tl.tensor, slots: tl.tensor, done: tl.tensor, seats: tl.tensor, before: tl.tensor,
    after: tl.tensor, gate: tl.tensor, pool: tl.tensor, staying: tl.tensor, depths: tl.tensor,
    choices: tl.tensor, count: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, GROUPS: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = rows + tl.minimum(index, count - 1) * WORDS
    seat = tl.load(row + SEAT)
    real = (index < count) & (seat >= 0)
    settings = seats + tl.maximum(seat, 0) * SEAT_WORDS
    hidden = tl.load(row + HIDDEN)
    position = tl.load(row + POSITION)
    loops = tl.load(row + LOOP) + 1

    lane = tl.arange(0, LANES)[None, :]
    inside = real[:, None] & (lane < WIDTH)
    at = index[:, None].to(tl.int64) * WIDTH + lane
    new = tl.load(after + at, inside, 0.0).to(tl.float32)
    tl.store(pool + hidden[:, None].to(tl.int64) * WIDTH + lane, new, inside)

    if depths is not None:
        draw = replayed_draw(settings, position, tl.load(row + TOKEN))
        exits = loops >= tl.load(depths + (draw % choices.to(tl.uint64)).to(tl.int32))
    else:
        criterion = tl.load(settings + _CRITERION)
        threshold = real_at(settings + _THRESHOLD)
        old = tl.load(before + at, inside, 0.0)
        # A zero state makes 0/0, which meets no rule.
        new_length = tl.sqrt(tl.sum(new * new, 1))
        change = tl.sqrt(tl.sum((new - old) * (new - old), 1)) / new_length
        # Half the squared distance of the directions is 1 - cosine, without its cancellation.
        apart = new / new_length[:, None] - old / tl.sqrt(tl.sum(old * old, 1))[:, None]
        exits = (criterion == _LATENT_DIFF) & (change < threshold)
        exits |= (criterion == _COSINE) & (tl.sum(apart * apart, 1) / 2 < threshold)
        if gate is not None:
            stays = tl.load(staying + hidden, real & (loops > 1), 1.0)
            stays /= 1 + tl.exp(tl.load(gate + index, real, 0.0))
            tl.debug_barrier()
            tl.store(staying + hidden, stays, real)
            exits |= (criterion == _GATE_CDF) & (1 - stays >= threshold)
        exits &= loops >= tl.load(settings + _MIN_DEPTH)
    is_done = (exits & (position >= tl.load(settings + _KNOWN))) | (loops == tl.load(row + DEPTH))
    tl.store(done + hidden, is_done.to(tl.int32), real)

    deeper = tl.arange(0, PLANES)[None, :]
    skipped = tl.where(real & is_done, tl.load(settings + _FULL_DEPTH) - loops, 0)
    line = tl.load(row + LINE)[:, None].to(tl.int64) + GROUPS + deeper
    own = tl.load(row[:, None] + SLOT + deeper % GROUPS)
    tl.store(slots + line * length + position[:, None], own, deeper < GROUPS * skipped[:, None])
