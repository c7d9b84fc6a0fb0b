"""Who holds each slot. It is free, granted to a step, owned by a seat, or in a shared block."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.engine.cache.pool import SlotPool
from depthbatch.engine.cache.prefixes import BLOCK_TOKENS, Block, Key, PrefixIndex
from depthbatch.engine.steps import Layout, Writes


@dataclass
class _Account:
    kind: Hashable
    planes: int
    blocks: list[Block] = field(default_factory=list)


class KVCacheManager:
    def __init__(self, layout: Layout, prefix_caching: bool) -> None:
        self.pool = SlotPool(layout.slots)
        self._index = PrefixIndex()
        self._prefix_caching = prefix_caching
        # Unlike the runner's table, this is 0 for shared blocks and for loops that were skipped.
        self._owned = lazy_zeros(layout.table_shape, np.int32)
        self._accounts: dict[int, _Account] = {}

    @property
    def available(self) -> int:
        return self.pool.free + self._index.idle_slots

    def grant(self, count: int) -> Ints:
        while self.pool.free < count:
            self.pool.give_back(self._index.evict())
        return self.pool.take(count)

    def settle(self, writes: Writes, unused: Ints) -> None:
        """Account for all of one grant."""
        self._owned[writes.seats, writes.planes, writes.positions] = writes.slots
        if len(unused):
            self.pool.give_back(unused)

    def drop(self, seats: Ints, positions: Ints) -> None:
        """Free all that these tokens own."""
        owned = self._owned[seats, :, positions]
        self.pool.give_back(owned[owned > 0])
        self._owned[seats, :, positions] = 0

    def open(self, seat: int, kind: Hashable, planes: int) -> None:
        """Only seats of one `kind` compute the same keys and values from the same tokens."""
        self._accounts[seat] = _Account(kind, planes)

    def match(self, seat: int, tokens: Ints) -> int:
        """Use the cached blocks that `tokens` begin with, and say how many tokens they cover."""
        blocks = self._accounts[seat].blocks
        for _, key in self._next_blocks(seat, tokens):
            if key not in self._index:
                break
            blocks.append(self._index.use(key))
        return len(blocks) * BLOCK_TOKENS

    def matched_slots(self, seat: int) -> Ints:
        account = self._accounts[seat]
        nothing = np.empty((account.planes, 0), np.int32)
        return np.concatenate([nothing, *(block.slots for block in account.blocks)], axis=1)

    def share(self, seat: int, tokens: Ints, closing: bool = False) -> None:
        """Offer others the whole blocks of `tokens`, which were computed as a prompt is."""
        account = self._accounts[seat]
        for start, key in self._next_blocks(seat, tokens):
            if key not in self._index:
                slots = self._owned[seat, : account.planes, start : start + BLOCK_TOKENS]
                account.blocks.append(self._index.add(key, slots.copy()))
                slots[:] = 0
            elif closing:
                account.blocks.append(self._index.use(key))
            else:
                # Another seat computed it too. Holding both copies could overfill the cache.
                break

    def close(self, seat: int, shareable: Ints, length: int) -> None:
        self.share(seat, shareable, closing=True)
        account = self._accounts.pop(seat)
        self._index.release(account.blocks)
        owned = self._owned[seat, : account.planes, :length]
        self.pool.give_back(np.sort(owned[owned > 0]))  # adjacent slots are read faster
        owned[:] = 0

    def _next_blocks(self, seat: int, tokens: Ints) -> Iterator[tuple[int, Key]]:
        """The start and key of the block after the seat's last, as the caller appends blocks."""
        account = self._accounts[seat]
        while self._prefix_caching:
            start = len(account.blocks) * BLOCK_TOKENS
            if start + BLOCK_TOKENS > len(tokens):
                return
            parent = account.blocks[-1] if account.blocks else account.kind
            yield start, (parent, tokens[start : start + BLOCK_TOKENS].tobytes())
