"""The operations in float32, on weights and a cache rounded to the chosen type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from depthbatch.backends.interface import SILU, Activation, Gain, Rows, Stack, Stage
from depthbatch.backends.reference.ops import Cache, Matrix, Ops
from depthbatch.backends.reference.sampler import sample
from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.groups import Banks, CacheGroup, whole_layers
from depthbatch.weights.formats import Quantized
from depthbatch.weights.weight import Weight, concat


class ReferenceBackend:
    sample = staticmethod(sample)
    cache: Cache | None = None

    def __init__(self, dtype: str, cache_type: str | None = None) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        # What an 8-bit cache would give back is kept as floats.
        self._cache_type, self._cache_dtype = (
            cache_type,
            torch.float32 if cache_type else self.dtype,
        )

    def matrix(
        self, weight: Weight, bias: Weight | None = None, gain: Gain = None, precise: bool = False
    ) -> Matrix:
        is_quantized = bool(weight.parts) or isinstance(weight.format, Quantized)
        rounded = self.vector(weight).to(torch.float32 if is_quantized else self.dtype).float()
        gains = None if gain is None else torch.tensor(gain, dtype=torch.float32)
        return Matrix(rounded, None if bias is None else self.vector(bias), gains)

    def gated_matrix(
        self,
        gate: Weight,
        up: Weight,
        activation: Activation = SILU,
        bias: Weight | None = None,
        gain: Gain = None,
    ) -> Matrix:
        return self.matrix(concat(gate, up), bias, gain)._replace(activation=activation)

    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        return Stack(matrices)

    def vector(self, weight: Weight) -> Tensor:
        return torch.tensor(weight.floats())

    def slot_bytes(self, groups: Sequence[CacheGroup]) -> int:
        banks = Banks(groups, whole_layers)
        return banks.count * banks.size * self._cache_dtype.itemsize

    def allocate_cache(
        self,
        groups: Sequence[CacheGroup],
        slots: int,
        table: Ints,
        states: tuple[int, int] = (1, 0),
    ) -> None:
        banks = Banks(groups, whole_layers)
        data = torch.empty(banks.count, slots, banks.size, dtype=self._cache_dtype)
        zeros = torch.from_numpy(np.zeros(states, np.float32))
        self.cache = Cache(banks, data, table, zeros, self._cache_type)

    def compile(
        self, stage: Callable[..., Sequence[Tensor]], input_widths: Sequence[int], max_rows: int
    ) -> Stage:
        inputs = [np.empty((max_rows, width), np.float32) for width in input_widths]
        return _Stage(stage, self.cache, np.zeros((len(Rows._fields), max_rows), np.int64), inputs)


@dataclass
class _Stage(Stage):
    definition: Callable[..., Sequence[Tensor]]
    cache: Cache | None
    columns: Ints
    inputs: Sequence[Floats]

    def run(self, count: int) -> list[Floats]:
        ops = Ops(torch.tensor(self.columns[:, :count]), self.cache)
        results = self.definition(ops, *(torch.tensor(value[:count]) for value in self.inputs))
        self.experts_read = ops.experts_read
        return [value.numpy() for value in results]
