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
    # In an 8-bit cache. A key's scale is at [slot, head].
    is_fp8: bool = False
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    @property
    def scale_stride(self) -> int:
        return 0 if self.key_scales is None else self.key_scales.stride(0)


def _scales(shape: KVShape) -> tuple[int, int]:
    return 2, shape.heads


def slot_bytes(groups: Sequence[CacheGroup], dtype: torch.dtype, coding: str | None) -> int:
    numbers, scales = Banks(groups, whole_layers), Banks(groups, _scales)
    if not coding:
        return numbers.count * numbers.size * dtype.itemsize
    return numbers.count * numbers.size + 4 * scales.count * scales.size


class Cache:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        slots: int,
        table: Tensor,
        dtype: torch.dtype,
        processors: int,
        states: tuple[int, int] = (1, 0),
        coding: str | None = None,
    ) -> None:
        self.table, self._banks = table, Banks(groups, whole_layers)
        self._coding, self._scale_banks = coding, Banks(groups, _scales)

        def empty(banks: Banks, dtype: torch.dtype) -> Tensor:
            return table.new_empty((banks.count, slots, banks.size), dtype=dtype)

        self.data = empty(self._banks, torch.int8 if coding else dtype)
        self.scales = empty(self._scale_banks, torch.float32) if coding else None
        self.states = table.new_zeros(states, dtype=torch.float32)
        # Attention splits a sequence only while it has fewer programs than these.
        self.arrivals = table.new_zeros(2 * processors)
        self.programs_a_head = len(self.arrivals) // max(group.shape.heads for group in groups)

    def __getitem__(self, layer: int) -> LayerCache:
        shape, plane, *_ = self._banks.layers[layer]
        keys, values = (self.data[self._banks.find(layer, cell)] for cell in (0, 1))
        if self.scales is None:
            return LayerCache(shape, plane, keys, values)
        scales = (self.scales[self._scale_banks.find(layer, cell)] for cell in (0, 1))
        return LayerCache(shape, plane, keys, values, self._coding == "fp8", *scales)
