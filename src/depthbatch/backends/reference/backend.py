"""The operations in float32, on weights and a cache rounded to the chosen type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.backends.interface import Attention, CacheShape, Rows, Stage
from depthbatch.backends.reference.sampler import sample
from depthbatch.core.arrays import Floats, Ints
from depthbatch.weights.weight import Weight


@dataclass
class _Matrix:
    weight: Tensor
    bias: Tensor | None = None
    gate: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes * (1 if self.gate is None else 2)


class ReferenceBackend:
    sample = staticmethod(sample)

    def __init__(self, dtype: str) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)

    def matrix(self, weight: Weight, bias: Weight | None = None) -> _Matrix:
        return _Matrix(self._rounded(weight), None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: Weight, up: Weight) -> _Matrix:
        return _Matrix(self._rounded(up), gate=self._rounded(gate))

    def vector(self, weight: Weight) -> Tensor:
        return torch.tensor(weight.floats())

    def slot_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_size * self.dtype.itemsize

    def allocate_cache(self, shape: CacheShape, slots: int, table: Ints) -> None:
        self.cache = torch.empty(
            shape.layers, 2, slots, shape.heads, shape.head_size, dtype=self.dtype
        )
        self.table = table

    def compile(
        self, stage: Callable[..., Sequence[Tensor]], input_widths: Sequence[int], max_rows: int
    ) -> Stage:
        inputs = [np.empty((max_rows, width), np.float32) for width in input_widths]
        return _Stage(stage, self.cache, self.table, np.empty((3, max_rows), np.int64), inputs)

    def _rounded(self, weight: Weight) -> Tensor:
        return self.vector(weight).to(self.dtype).float()


@dataclass
class _Stage(Stage):
    definition: Callable[..., Sequence[Tensor]]
    cache: Tensor
    table: Ints
    columns: Ints
    inputs: Sequence[Floats]

    def run(self, count: int) -> list[Floats]:
        ops = _Ops(Rows(*self.columns[:, :count]), self.cache, self.table)
        inputs = [torch.tensor(value[:count]) for value in self.inputs]
        return [value.numpy() for value in self.definition(ops, *inputs)]


@dataclass
class _Ops:
    rows: Rows
    cache: Tensor
    table: Ints

    def embed(self, table: _Matrix, scale: float = 1.0) -> Tensor:
        return table.weight[torch.tensor(self.rows.tokens)] * scale

    def rotation(self, frequencies: Tensor) -> Tensor:
        angles = torch.tensor(self.rows.positions).float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        y = functional.rms_norm(x, weight.shape, weight, epsilon)
        return y if add is None else y + add

    def linear(self, x: Tensor, matrix: _Matrix, add: Tensor | None = None) -> Tensor:
        y = functional.linear(x, matrix.weight, matrix.bias)
        if matrix.gate is not None:
            y = y * functional.silu(functional.linear(x, matrix.gate))
        return y if add is None else y + add

    def attention(self, qkv: Tensor, rotation: Tensor, layer: Attention) -> Tensor:
        keys, values = self.cache[layer.cache_layer]
        _, heads, size = keys.shape
        q, k, v = qkv.unflatten(1, (-1, size)).split([layer.query_heads, heads, heads], 1)
        if layer.query_norm is not None and layer.key_norm is not None:
            q = self.norm(q, layer.query_norm, layer.epsilon)
            k = self.norm(k, layer.key_norm, layer.epsilon)
        q, k = _rotate(q, rotation), _rotate(k, rotation)

        written = torch.tensor(self.table[self.rows.planes, self.rows.positions])
        keys[written], values[written] = k.to(keys.dtype), v.to(values.dtype)

        out = torch.empty_like(q)
        for plane in np.unique(self.rows.planes):
            mine = torch.tensor(self.rows.planes == plane)
            positions = torch.tensor(self.rows.positions)[mine]
            slots = torch.tensor(self.table[plane, : int(positions.max()) + 1])
            distance = positions[:, None] - torch.arange(len(slots))
            visible = (distance >= 0) & (distance < (layer.window or len(slots)))
            asked, seen, found = (
                x.float().transpose(0, 1) for x in (q[mine], keys[slots], values[slots])
            )
            out[mine] = functional.scaled_dot_product_attention(
                asked, seen, found, visible, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, -1)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
