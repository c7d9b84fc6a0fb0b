"""The free slots."""

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros


class SlotPool:
    """Slots 1 to `size`. Used ones go out again before new ones, whose memory is untouched."""

    def __init__(self, size: int) -> None:
        self.free = size
        self.touched = 0  # slots that have ever been out
        self._returned = lazy_zeros((size,), np.int32)
        self._count = 0

    def take(self, count: int) -> Ints:
        if count > self.free:
            raise RuntimeError(f"{count} slots were asked for, and {self.free} are free")
        self.free -= count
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
        self.free += len(slots)
