"""A pool of numbered slots, in which what is no longer in use stays until its room is needed.

Blocks are evicted least recently used first, but one's *worth* makes it count as younger: by so
many times the pool's size in blocks that were let go after it. So none stays for ever.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros


@dataclass(eq=False, slots=True)
class Block:
    """Slots that were computed from one prefix, and that any sequence with that prefix may read."""

    key: bytes
    slots: Ints
    users: int = 1
    worth: int = 0


class Pool:
    """Slots 1 to `size`. Used ones go out again before new ones, whose memory is untouched."""

    def __init__(self, size: int) -> None:
        self.size = self.available = size  # free, or in a block that nobody uses
        self.touched = 0  # slots that have ever been out
        self._returned = lazy_zeros((size,), np.int32)
        self._count = 0
        self._blocks: dict[bytes, Block] = {}
        # By worth, and least recently used first: when each is due to go, by `_released`.
        self._idle: defaultdict[int, OrderedDict[Block, int]] = defaultdict(OrderedDict)
        self._released = 0  # slots, in all

    def take(self, count: int) -> Ints:
        if count > self.available:
            raise RuntimeError(f"{count} slots were asked for, and {self.available} are free")
        while self._count + self.size - self.touched < count:
            line = min(
                filter(None, self._idle.values()), key=lambda line: next(iter(line.values()))
            )
            block, _ = line.popitem(last=False)
            del self._blocks[block.key]
            self.available -= block.slots.size
            self.give_back(block.slots.ravel())
        self.available -= count
        reused = min(count, self._count)
        self._count -= reused
        slots = self._returned[self._count : self._count + reused].copy()
        if reused == count:
            return slots
        first, self.touched = self.touched + 1, self.touched + count - reused
        fresh = np.arange(first, self.touched + 1, dtype=np.int32)
        return np.concatenate([slots, fresh]) if reused else fresh

    def give_back(self, slots: Ints) -> None:
        self._returned[self._count : self._count + len(slots)] = slots
        self._count += len(slots)
        self.available += len(slots)

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def add(self, key: bytes, slots: Ints) -> Block:
        """Make a block of slots that were taken. The caller is its first user."""
        block = self._blocks[key] = Block(key, slots)
        return block

    def use(self, key: bytes) -> Block:
        block = self._blocks[key]
        if not block.users:
            del self._idle[block.worth][block]
            self.available -= block.slots.size
        block.users += 1
        return block

    def release(self, block: Block, worth: int = 0) -> None:
        block.users, block.worth = block.users - 1, max(block.worth, worth)
        if not block.users:
            self._released += block.slots.size
            self._idle[block.worth][block] = self._released + block.worth * self.size
            self.available += block.slots.size

    def raise_worth(self, key: bytes, worth: int) -> None:
        if key in self._blocks and self._blocks[key].worth < worth:
            self.release(self.use(key), worth)

    def check_integrity(self, taken: list[Ints], uses: Iterator[Block]) -> None:
        """Given the slots that are out and each use of a block, every slot is in one place."""
        free = [self._returned[: self._count], np.arange(self.touched + 1, self.size + 1)]
        cached = [block.slots.ravel() for block in self._blocks.values()]
        everything = np.sort(np.concatenate([*free, *cached, *taken]))
        assert np.array_equal(everything, np.arange(1, self.size + 1)), "a slot is lost or doubled"
        users = dict.fromkeys(self._blocks.values(), 0)
        for block in uses:
            users[block] += 1
        assert all(block.users == count for block, count in users.items()), "users are miscounted"
        unused = {block for line in self._idle.values() for block in line}
        assert unused == {block for block, count in users.items() if not count}
        idle = sum(block.slots.size for block in unused)
        assert self.available == idle + sum(map(len, free)), "the available slots are miscounted"
