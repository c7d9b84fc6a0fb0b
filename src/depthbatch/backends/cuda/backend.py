"""Weights on the device, and the operations of a stage.

The residual stream is float32. Products take operands in the weights' type, and sum in float32.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.backends.cuda import attention, rowwise
from depthbatch.backends.cuda.attention import Tiling
from depthbatch.backends.cuda.device import Device
from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.overlap import is_hopper
from depthbatch.backends.cuda.product import product
from depthbatch.backends.cuda.rows import TOKEN, indices
from depthbatch.backends.cuda.rowwise import Scale
from depthbatch.backends.cuda.store import store
from depthbatch.backends.cuda.tiles import choose_tile
from depthbatch.backends.interface import Attention, CacheShape
from depthbatch.weights.weight import Weight

_OWN_ROWS = 256  # up to which our product is faster than cuBLAS, on Hopper


class TritonBackend:
    def __init__(self, device: Device, dtype: str, int8: bool = False) -> None:
        self.device, self._int8 = device, int8
        self.dtype: torch.dtype = getattr(torch, dtype)

    def matrix(self, weight: Weight, bias: Weight | None = None) -> Matrix:
        matrix = Matrix.load([weight], self.device.place, self.dtype, self._int8)
        return matrix if bias is None else replace(matrix, bias=self.vector(bias).to(self.dtype))

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        return Matrix.load([gate, up], self.device.place, self.dtype, self._int8)

    def vector(self, weight: Weight) -> Tensor:
        return torch.tensor(weight.floats(), device=self.device.place)

    def slot_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_size * self.dtype.itemsize


class Cache:
    def __init__(self, backend: TritonBackend, shape: CacheShape, slots: int, table: Tensor):
        self.table = table
        size = shape.layers, 2, slots, shape.heads, shape.head_size
        self.data = table.new_empty(size, dtype=backend.dtype)
        # Attention splits a sequence only while it has fewer programs than these.
        self.arrivals = table.new_zeros(2 * backend.device.processors)

    def tiling(self, rows: int, runs: int, group: int, lanes: int) -> Tiling:
        programs = len(self.arrivals) // self.data.shape[3]
        return Tiling.of(rows, runs, group, lanes, programs)


@dataclass
class _Later:
    """`scale(x) + add`, put off so that one kernel can do it and the norm that follows."""

    x: "Tensor | _Later"
    scale: Scale | None
    add: "Tensor | _Later | None"
    result: Tensor | None = None


_Value = Tensor | _Later


@dataclass(frozen=True)
class Ops:
    """`interface.Ops` on one batch. `value` turns a result into a tensor."""

    backend: TritonBackend
    cache: Cache
    rows: Tensor
    tiling: Tiling
    fixed_order: bool = False
    wide_products: bool = False  # give float32, not the weights' type

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        x = table.rows(indices(self.rows, TOKEN))
        return x if scale == 1 else x * scale

    def rotation(self, frequencies: Tensor) -> Tensor:
        return rowwise.rotation(self.rows, frequencies)

    def norm(self, x: _Value, weight: Tensor, epsilon: float, add: _Value | None = None) -> _Value:
        return _Later(x, Scale(weight, epsilon), add)

    def linear(self, x: _Value, matrix: Matrix, add: _Value | None = None) -> _Value:
        x, weight = self._operand(x), matrix.weight
        wide = self.wide_products or len(weight) == 1  # an exit gate's logit
        is_faster = is_hopper() and len(x) <= _OWN_ROWS and x.dtype != torch.float32
        if wide or is_faster or self.fixed_order or matrix.scales is not None:
            processors = self.backend.device.processors
            tile = choose_tile(len(x), len(weight), x.shape[1], x.dtype, processors)
            y = product(x, matrix, torch.float32 if wide else x.dtype, tile)
        else:
            y = functional.linear(x, weight, matrix.bias)
            y = rowwise.gate(y) if matrix.gated else y
        return y if add is None else _Later(y, None, add)

    def attention(self, qkv: _Value, rotation: Tensor, layer: Attention) -> Tensor:
        qkv, rows, cache = self._operand(qkv), self.rows, self.cache
        store(qkv, rotation, rows, cache.data, layer)
        return attention.attend(
            qkv, rows, cache.data, cache.table, layer, self.tiling, cache.arrivals
        )

    def value(self, x: _Value) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x.result is None:
            self._work_out(x, None)
        assert x.result is not None
        return x.result

    def _operand(self, x: _Value) -> Tensor:
        if isinstance(x, Tensor) or x.result is not None or x.add is not None:
            return self.value(x).to(self.backend.dtype)
        inner = x.x
        if isinstance(inner, Tensor) or inner.result is not None:
            inner = _Later(inner, None, None)
        normed = self._work_out(inner, x.scale)
        assert normed is not None
        return normed

    def _work_out(self, later: _Later, then: Scale | None) -> Tensor | None:
        x, add = self.value(later.x), None if later.add is None else self.value(later.add)
        later.result, normed = rowwise.norm_add_norm(x, later.scale, add, then, self.backend.dtype)
        later.x, later.add = x, None  # or the stream would keep every layer's tensors alive
        return normed
