"""Weights on the device, and the operations of a stage.

The residual stream is float32. Products take operands in the weights' type, and sum in float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.backends.cuda import attention, mixing, packed, rowwise
from depthbatch.backends.cuda.attention import Tiling
from depthbatch.backends.cuda.cache import Cache, slot_bytes
from depthbatch.backends.cuda.delta import convolve, delta_rule
from depthbatch.backends.cuda.device import Device
from depthbatch.backends.cuda.experts import mix_experts
from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.overlap import is_hopper
from depthbatch.backends.cuda.product import product
from depthbatch.backends.cuda.rows import LOOP, PLACE, TOKEN, indices
from depthbatch.backends.cuda.rowwise import Scale
from depthbatch.backends.cuda.store import store
from depthbatch.backends.cuda.tiles import choose_tile, quantized_tile
from depthbatch.backends.interface import (
    SILU,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Gain,
    HeadClip,
    PackedAttention,
    Rotary,
    ScoreBias,
    Segments,
    segments,
)
from depthbatch.core.arrays import Floats
from depthbatch.core.groups import CacheGroup
from depthbatch.weights.weight import Weight

_OWN_ROWS = 256  # up to which our product is faster than cuBLAS, on Hopper


class TritonBackend:
    def __init__(
        self, device: Device, dtype: str, int8: bool = False, cache_type: str | None = None
    ) -> None:
        self.device, self._int8, self.cache_type = device, int8, cache_type
        self.dtype: torch.dtype = getattr(torch, dtype)

    def matrix(
        self, weight: Weight, bias: Weight | None = None, gain: Gain = None, precise: bool = False
    ) -> Matrix | Segments:
        if weight.parts:
            pieces = segments(weight, bias, gain)
            return Segments(self._load([w], b, g, self._int8) for w, b, g in pieces)
        return replace(
            self._load([weight], bias, gain, self._int8 and not precise), precise=precise
        )

    def gated_matrix(
        self,
        gate: Weight,
        up: Weight,
        activation: Activation = SILU,
        bias: Weight | None = None,
        gain: Gain = None,
    ) -> Matrix:
        return replace(self._load([gate, up], bias, gain, self._int8), activation=activation)

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        return Matrix.stack(matrices)

    def vector(self, weight: Weight) -> Tensor:
        return torch.tensor(weight.floats(), device=self.device.place)

    def slot_bytes(self, groups: Sequence[CacheGroup]) -> int:
        return slot_bytes(groups, self.dtype, self.cache_type)

    def _load(self, parts: list[Weight], bias: Weight | None, gain: Gain, int8: bool) -> Matrix:
        def by_output(values: Floats | float) -> Tensor:
            rows = np.broadcast_to(values, len(parts) * parts[0].shape[0]).reshape(len(parts), -1)
            return self.vector(Weight.of(rows.T.flatten()))

        return replace(
            Matrix.load(parts, self.device.place, self.dtype, int8),
            bias=None if bias is None else by_output(bias.floats()).to(self.dtype),
            gain=None if gain is None else by_output(gain),
        )


@dataclass
class Later:
    """`scale(x) + add`, put off so that one kernel can do it and the norm that follows."""

    x: "Tensor | Later"
    scale: Scale | None
    add: "Tensor | Later | None"
    result: Tensor | None = None
    operand: Tensor | None = None  # in the weights' type, for the next matrix that takes it


_Value = Tensor | Later


@dataclass(frozen=True)
class Ops:
    """`interface.Ops` on one batch. `value` turns a result into a tensor."""

    backend: TritonBackend
    any_cache: Cache | None
    rows: Tensor
    tiling: Tiling
    fixed_order: bool = False
    wide_products: bool = False  # give float32, not the weights' type
    experts_read: Tensor | None = None  # a counter

    @property
    def cache(self) -> Cache:
        assert self.any_cache, "this operation needs a cache"
        return self.any_cache

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        x = table.rows(indices(self.rows, TOKEN))
        return x if scale == 1 else x * scale

    def past_first_loop(self) -> Tensor:
        return (indices(self.rows, LOOP) > 0).float()[:, None]

    def concat(self, parts: Sequence[_Value]) -> Tensor:
        return torch.cat([self.value(part).float() for part in parts], 1)

    def blend(self, values: Sequence[_Value], query: Tensor) -> Tensor:
        return mixing.blend(self.concat(values).unflatten(1, (len(values), -1)), query)

    def clip_heads(self, x: _Value, clip: HeadClip) -> Tensor:
        return mixing.clip_heads(self.value(x), self.rows, clip)

    def convolve(self, x: _Value, layer: Convolution, extra: _Value | None = None) -> Tensor:
        weights = None if extra is None else self.value(extra)
        return convolve(self.value(x), weights, self.rows, self.cache.states, layer)

    def rotation(self, rotary: Rotary) -> Tensor:
        return rowwise.rotation(self.rows, rotary)

    def norm(self, x: _Value, weight: Tensor, epsilon: float, add: _Value | None = None) -> _Value:
        return Later(x, Scale(weight, epsilon), add)

    def add_places(self, x: _Value, table: Tensor) -> _Value:
        return Later(x, None, table.index_select(0, indices(self.rows, PLACE)))

    def layer_norm(self, x: _Value, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return packed.layer_norm(self.value(x), weight, bias, epsilon)

    def feed_forward(
        self, x: _Value, up: Matrix, activation: Activation, down: Matrix, add: _Value | None = None
    ) -> _Value:
        inner = self.multiply(self.linear(x, up), self.rows.new_ones(1), activation)
        return self.linear(inner, down, add)

    def packed_attention(
        self, qkv: _Value, rotation: Tensor | None, layer: PackedAttention
    ) -> Tensor:
        return packed.attend(self._operand(qkv), rotation, self.rows, layer, self.tiling.tiles)

    def linear(self, x: _Value, matrix: Matrix | Segments, add: _Value | None = None) -> _Value:
        x = self._operand(x)
        if isinstance(matrix, Segments):
            y = torch.cat([self._product(x, part) for part in matrix], 1)
        else:
            y = self._product(x, matrix)
        return y if add is None else Later(y, None, add)

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight = matrix.weight
        wide = self.wide_products or matrix.precise or len(weight) == 1  # an exit gate's logit
        is_faster = is_hopper() and len(x) <= _OWN_ROWS and x.dtype != torch.float32
        is_plain = matrix.scales is None and matrix.gain is None
        if matrix.coding:
            tile = quantized_tile(len(x), x.dtype)
        elif wide or is_faster or self.fixed_order or not is_plain:
            processors = self.backend.device.processors
            tile = choose_tile(len(x), len(weight), x.shape[1], x.dtype, processors)
        else:
            y = functional.linear(x, weight, matrix.bias)
            return rowwise.gate(y, matrix.activation) if matrix.activation else y
        return product(x, matrix, torch.float32 if wide else x.dtype, tile)

    def multiply(
        self, x: _Value, by: _Value, activation: Activation | None = None, add: _Value | None = None
    ) -> Tensor:
        addend = None if add is None else self.value(add)
        return rowwise.multiply(self.value(x), self.value(by), activation, addend)

    def attention(
        self, qkv: _Value, rotation: Tensor | None, layer: Attention, bias: ScoreBias | None = None
    ) -> Tensor:
        qkv, rows, cache = self._operand(qkv), self.rows, self.cache
        own = cache[layer.cache_layer]
        store(qkv, rotation, rows, own, layer)
        bias = bias and ScoreBias(*map(self.value, bias))
        return attention.attend(
            qkv, rows, own, cache.table, layer, self.tiling, cache.arrivals, bias
        )

    def experts(
        self, x: _Value, logits: _Value, experts: Experts, add: _Value | None = None
    ) -> _Value:
        tally = self.rows.new_zeros(1) if self.experts_read is None else self.experts_read
        y = mix_experts(self._operand(x), self.value(logits), self.rows, experts, tally)
        return y if add is None else Later(y, None, add)

    def delta_rule(self, qkv: _Value, gates: _Value, z: _Value, layer: DeltaRule) -> Tensor:
        qkv, gates, z = map(self.value, (qkv, gates, z))
        return delta_rule(qkv, gates, z, self.rows, self.cache.states, layer)

    def value(self, x: _Value) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x.result is None:
            self._work_out(x, None)
        assert x.result is not None
        return x.result

    def _operand(self, x: _Value) -> Tensor:
        if isinstance(x, Later) and x.operand is not None:
            return x.operand
        if isinstance(x, Tensor) or x.result is not None or x.add is not None:
            return self.value(x).to(self.backend.dtype)
        inner = x.x
        if isinstance(inner, Tensor) or inner.result is not None:
            inner = Later(inner, None, None)
        x.operand = self._work_out(inner, x.scale)
        assert x.operand is not None
        return x.operand

    def _work_out(self, later: Later, then: Scale | None) -> Tensor | None:
        x, add = self.value(later.x), None if later.add is None else self.value(later.add)
        later.result, normed = rowwise.norm_add_norm(x, later.scale, add, then, self.backend.dtype)
        later.x, later.add = x, None  # or the stream would keep every layer's tensors alive
        return normed
