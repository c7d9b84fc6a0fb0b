"""A batch in device memory: a record of 32-bit words for each row.

The host writes a batch before it knows which tokens left the core in the pass before. So a row may
carry a condition on its token's *done* flag, and `resolve` decides it on the device. A row that is
not to run becomes padding, like those that fill a bucket: it reads no key and writes nothing.
"""

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.conditions import IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.core.arrays import Ints

WORDS = tl.constexpr(32)
SEAT = tl.constexpr(0)  # -1: padding
POSITION = tl.constexpr(1)
HIDDEN = tl.constexpr(2)  # where the token's hidden state waits between loops
LOOP = tl.constexpr(3)  # those run so far
DEPTH = tl.constexpr(4)
SOURCE = tl.constexpr(5)  # the recurrent state that it reads
TARGET = tl.constexpr(6)  # and the one that it writes
TOKEN = tl.constexpr(7)  # to go into the history; -1: the one that is there
CONDITION = tl.constexpr(8)
LONG_CONTEXT = tl.constexpr(9)
LINE = tl.constexpr(10)  # of the slot table, for the stage's first cache group; `resolve` writes it
TILE_FIRST = tl.constexpr(11)  # record i also describes attention's tile i
TILE_ROWS = tl.constexpr(12)
LEAST_LOOP = tl.constexpr(13)  # at earlier loops it uses this one's planes
PLACE = tl.constexpr(14)  # in an encoder's table of learned positions
LENGTH = tl.constexpr(15)  # of an encoder's sequence
SLOT = tl.constexpr(16)  # one for each cache group, to go into the table; 0: the one that is there

_IF_DONE, _UNLESS_DONE, _NEXT_IF_DONE = map(tl.constexpr, (IF_DONE, UNLESS_DONE, NEXT_IF_DONE))

_BLOCK = 128


@dataclass(frozen=True)
class Tables:
    """What the kernels keep on the device, beside keys, values and hidden states."""

    slots: Tensor  # [seat, plane, position]
    tokens: Tensor  # [seat, position]
    done: Tensor  # by hidden state: whether its token has run its last loop
    outer_planes: int
    loop_planes: int

    @property
    def spare_hidden(self) -> int:
        """Where padding reads its state from, and leaves it."""
        return len(self.done) - 1


def padding(count: int) -> Ints:
    records = np.zeros((count, WORDS.value), np.int32)
    records[:, SEAT.value] = records[:, TOKEN.value] = -1
    return records


def indices(rows: Tensor, word: tl.constexpr) -> Tensor:
    """A word of each row, for PyTorch to index with."""
    return rows[:, word.value].long()


def resolve(rows: Tensor, tables: Tables, in_core: bool, tally: Tensor) -> None:
    """Decide conditions, and write or look up slots and tokens. Adds the real rows to `tally`."""
    _, planes, length = tables.slots.shape
    _resolve[(triton.cdiv(len(rows), _BLOCK),)](
        rows, tables.slots, tables.tokens, tables.done, tally,
        len(rows), planes, length, tables.outer_planes, tables.spare_hidden, int(in_core),
        tables.loop_planes if in_core else tables.outer_planes, _BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tally", "count", "planes", "length", "outer", "spare", "in_core"])
def _resolve(
    rows: tl.tensor, slots: tl.tensor, tokens: tl.tensor, done: tl.tensor, tally: tl.tensor,
    count: tl.tensor, planes: tl.tensor, length: tl.tensor, outer: tl.tensor, spare: tl.tensor,
    in_core: tl.tensor, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    row = rows + index * WORDS
    seat = tl.load(row + SEAT, inside, -1)
    real = seat >= 0
    hidden = tl.load(row + HIDDEN, real, 0)
    condition = tl.load(row + CONDITION, real, 0)
    is_done = tl.load(done + hidden, real, 0) != 0
    real &= condition != tl.where(is_done, _UNLESS_DONE, _IF_DONE)
    moved = is_done & (condition == _NEXT_IF_DONE)
    position = tl.load(row + POSITION, real, 0) + moved.to(tl.int32)
    loop = tl.where(moved, 0, tl.load(row + LOOP, real, 0))
    cache_loop = tl.maximum(loop, tl.load(row + LEAST_LOOP, real, 0))
    line = seat * planes + in_core * (outer + cache_loop * GROUPS)

    for group in tl.static_range(GROUPS):
        entry = slots + (line + group).to(tl.int64) * length + position
        slot = tl.load(row + SLOT + group, real, 0)
        tl.store(entry, slot, slot > 0)
        tl.store(row + SLOT + group, tl.load(entry, real & (slot == 0), 0), real & (slot == 0))
    history = tokens + seat.to(tl.int64) * length + position
    token = tl.load(row + TOKEN, real, -1)
    tl.store(history, token, token >= 0)
    token = tl.maximum(token, tl.load(history, real & (token < 0), 0))

    tl.debug_barrier()
    tl.store(row + SEAT, tl.where(real, seat, -1), inside)
    tl.store(row + HIDDEN, tl.where(real, hidden, spare), inside)
    tl.store(row + POSITION, position, inside)
    tl.store(row + LOOP, loop, inside)
    tl.store(row + LINE, line, inside)
    tl.store(row + TOKEN, token, inside)
    tl.atomic_add(tally, tl.sum(real.to(tl.int32)), sem="relaxed")
