"""Keys, values and recurrent states in device memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from depthbatch.core.groups import Banks, CacheGroup, KVShape, whole_layers


class LayerCache(NamedTuple):
    shape: KVShape
    plane: int  # counted from the first plane of its stage
    keys: Tensor  # [slot, heads * head size]
    values: Tensor


class Cache:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        slots: int,
        table: Tensor,
        dtype: torch.dtype,
        processors: int,
        states: tuple[int, int] = (1, 0),
    ) -> None:
        self.table, self._banks = table, Banks(groups, whole_layers)
        self.data = table.new_empty((self._banks.count, slots, self._banks.size), dtype=dtype)
        self.states = table.new_zeros(states, dtype=torch.float32)
        # Attention splits a sequence only while it has fewer programs than these.
        self.arrivals = table.new_zeros(2 * processors)
        self.programs_a_head = len(self.arrivals) // max(group.shape.heads for group in groups)

    def __getitem__(self, layer: int) -> LayerCache:
        shape, plane, *_ = self._banks.layers[layer]
        keys, values = (self.data[self._banks.find(layer, cell)] for cell in (0, 1))
        return LayerCache(shape, plane, keys, values)
