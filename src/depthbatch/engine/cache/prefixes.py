"""Computed blocks of tokens, found again by what precedes them."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from depthbatch.core.arrays import Ints

BLOCK_TOKENS = 16

# A block's parent (for a first block, how it was computed) and its tokens. Keys are compared
# whole, so no collision of hashes can give a wrong hit.
Key = tuple[Hashable, bytes]


@dataclass(eq=False, slots=True)
class Block:
    key: Key
    slots: Ints  # [plane, position]
    users: int = 1


class PrefixIndex:
    def __init__(self) -> None:
        self.idle_slots = 0
        self._blocks: dict[Key, Block] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()  # least recently used first

    def __contains__(self, key: Key) -> bool:
        return key in self._blocks

    def add(self, key: Key, slots: Ints) -> Block:
        """Take over these slots. The caller is the block's first user."""
        block = self._blocks[key] = Block(key, slots)
        return block

    def use(self, key: Key) -> Block:
        block = self._blocks[key]
        if not block.users:
            del self._idle[block]
            self.idle_slots -= block.slots.size
        block.users += 1
        return block

    def release(self, chain: list[Block]) -> None:
        # From the end, so that a block is always evicted before its parent.
        for block in reversed(chain):
            block.users -= 1
            if not block.users:
                self._idle[block] = None
                self.idle_slots += block.slots.size

    def evict(self) -> Ints:
        block, _ = self._idle.popitem(last=False)
        del self._blocks[block.key]
        self.idle_slots -= block.slots.size
        return block.slots.ravel()
