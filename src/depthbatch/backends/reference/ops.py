"""Each operation, written as plainly as PyTorch allows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.backends.interface import (
    SILU,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    HeadClip,
    PackedAttention,
    Rotary,
    ScoreBias,
)
from depthbatch.core.arrays import Ints
from depthbatch.core.groups import Banks
from depthbatch.weights.formats import FP8_LARGEST


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None
    activation: Activation | None = None  # if the first half of its outputs gates the second

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes


class Cache(NamedTuple):
    banks: Banks
    data: Tensor
    table: Ints
    states: Tensor
    coding: str | None = None

    def stored(self, x: Tensor) -> Tensor:
        """Each head's key or value, as the cache gives it back."""
        if not self.coding:
            return x.to(self.data.dtype)
        largest = 127 if self.coding == "int8" else FP8_LARGEST
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        codes = (
            (x / scale).round() if self.coding == "int8" else (x / scale).to(torch.float8_e4m3fn)
        )
        return codes.float() * scale


class Ops:
    def __init__(self, columns: Tensor, cache: Cache | None) -> None:
        self._tokens, self._positions, self._planes = columns[:3].unbind()
        self._sources, self._targets, self._long_context, self._loops = columns[3:7].unbind()
        self._places, self.experts_read = columns[7], 0
        if cache:
            self._cache = cache

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        return table.weight[self._tokens] * scale

    def past_first_loop(self) -> Tensor:
        return (self._loops > 0).float()[:, None]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts], -1)

    def blend(self, values: Sequence[Tensor], query: Tensor) -> Tensor:
        stacked = torch.stack([*values])
        return ((stacked * query).sum(-1, keepdim=True).softmax(0) * stacked).sum(0)

    def clip_heads(self, x: Tensor, clip: HeadClip) -> Tensor:
        heads = x.unflatten(1, (-1, clip.size))
        heads = heads * (clip.length / (heads.norm(dim=-1, keepdim=True) + 1e-6)).clamp(max=1)
        growth = clip.growth * ((self._positions + 1) / clip.floor).clamp(min=1).log()
        return torch.flatten(heads, 1) * (1 + growth[:, None])

    def convolve(self, x: Tensor, layer: Convolution, extra: Tensor | None = None) -> Tensor:
        histories = self._cache.states[:, layer.state_offset :]
        histories, out = histories[:, : (layer.taps - 1) * layer.channels], torch.empty_like(x)
        for row, (source, target) in enumerate(zip(self._sources, self._targets, strict=True)):
            inputs, weights = torch.cat([histories[source], x[row]]), layer.weights
            histories[target] = inputs[layer.channels :]
            if extra is not None:
                own = extra[row].view(-1, layer.taps).T.flip(0)
                weights = weights + own.repeat_interleave(layer.channels // own.shape[1], 1)
            out[row] = (inputs.view(layer.taps, -1) * weights).sum(0)
        return _activate(out, layer.activation) if layer.activation else out

    def rotation(self, rotary: Rotary) -> Tensor:
        frequencies = torch.stack([rotary.frequencies, rotary.long_frequencies])[self._long_context]
        angles = self._positions.float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * rotary.scale

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        return _plus(functional.rms_norm(x, weight.shape, weight, epsilon), add)

    def add_places(self, x: Tensor, table: Tensor) -> Tensor:
        return x + table[self._places]

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def feed_forward(
        self, x: Tensor, up: Matrix, activation: Activation, down: Matrix, add: Tensor | None = None
    ) -> Tensor:
        return self.linear(_activate(self.linear(x, up), activation), down, add)

    def packed_attention(
        self, qkv: Tensor, rotation: Tensor | None, layer: PackedAttention
    ) -> Tensor:
        heads = [layer.query_heads, layer.heads, layer.heads]
        q, k, v = qkv.unflatten(1, (-1, layer.head_size)).split(heads, 1)
        if layer.query_norm is not None and layer.key_norm is not None:
            q = self.norm(q, layer.query_norm, layer.epsilon)
            k = self.norm(k, layer.key_norm, layer.epsilon)
        q, k, out = _rotate(q, rotation), _rotate(k, rotation), torch.empty_like(q)
        sequences = (self._positions == 0).cumsum(0)
        for sequence in sequences.unique():
            positions = self._positions[mine := sequences == sequence]
            distance = positions - positions[:, None]
            added = torch.where((distance > 0) & layer.causal, -torch.inf, 0)
            if layer.biases is not None:
                added = added + layer.biases[:, distance + layer.biases.shape[1] // 2]
            queries, keys, values = (x[mine].transpose(0, 1) for x in (q, k, v))
            out[mine] = functional.scaled_dot_product_attention(
                queries, keys, values, added, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)

    def linear(self, x: Tensor, matrix: Matrix, add: Tensor | None = None) -> Tensor:
        parts = 2 if matrix.activation else 1
        biases = [None] * parts if matrix.bias is None else matrix.bias.chunk(parts)
        y = torch.cat(
            [*map(functional.linear, [x] * parts, matrix.weight.chunk(parts), biases)], -1
        )
        y = y if matrix.gain is None else y * matrix.gain
        if activation := matrix.activation:
            gate, up = y.chunk(2, -1)
            y = _gated(gate, up, activation)
        return _plus(y, add)

    def multiply(
        self, x: Tensor, by: Tensor, activation: Activation | None = None, add: Tensor | None = None
    ) -> Tensor:
        return _plus((_activate(x, activation) if activation else x) * by, add)

    def attention(
        self, qkv: Tensor, rotation: Tensor | None, layer: Attention, bias: ScoreBias | None = None
    ) -> Tensor:
        banks, data, table, *_ = self._cache
        (heads, size, window, _), plane, *_ = banks.layers[layer.cache_layer]
        keys, values = (
            data[banks.find(layer.cache_layer, cell)].unflatten(1, (heads, size)) for cell in (0, 1)
        )
        lines, parts = torch.from_numpy(table[plane:]), qkv.unflatten(1, (-1, size))

        def prepare(x: Tensor, weight: Tensor | None) -> Tensor:
            return x if weight is None else self.norm(x, weight, layer.epsilon)

        q = _rotate(prepare(parts[:, : layer.query_heads], layer.query_norm), rotation)
        if layer.query_gain is not None:
            q = q * layer.query_gain.view(-1, size)
        q = q * (1 + layer.growth * (self._positions // layer.period).log1p())[:, None, None]
        if layer.stores:
            k, v = parts[:, layer.query_heads :].chunk(2, 1)
            written = lines[self._planes, self._positions]
            keys[written] = self._cache.stored(_rotate(prepare(k, layer.key_norm), rotation))
            values[written] = self._cache.stored(prepare(v, layer.value_norm))

        out = torch.empty_like(q)
        for line in self._planes.unique():
            positions = self._positions[mine := self._planes == line]
            end = int(positions.max()) + 1
            seen = torch.arange(max(0, int(positions.min()) + 1 - (window or end)), end)
            distance = positions[:, None] - seen
            visible = (distance >= 0) & (distance < (window or end))
            slots = lines[line, seen]
            asked, k, v = (x.float().transpose(0, 1) for x in (q[mine], keys[slots], values[slots]))
            added, sinks = torch.zeros(()), layer.sinks
            if bias and layer.distances is not None:
                by_distance = bias.relative[mine].unflatten(1, (len(asked), -1)) @ layer.distances
                by_distance = functional.pad(by_distance, (0, 1)).transpose(0, 1)
                index = distance.clamp(0, layer.distances.shape[1]).expand(len(asked), -1, -1)
                added, sinks = by_distance.gather(2, index), bias.sinks[mine]
            added = added.masked_fill(~visible, -torch.inf)
            y = functional.scaled_dot_product_attention(
                asked, k, v, added, scale=layer.scale, enable_gqa=True
            )
            if sinks is not None:  # they take a share of the weight from the keys
                scores = asked @ k.repeat_interleave(len(asked) // heads, 0).mT
                scores = scores * (layer.scale or size**-0.5) + added
                y *= (scores.logsumexp(-1) - sinks.view(-1, len(asked)).T).sigmoid()[..., None]
            out[mine] = y.transpose(0, 1)
        return out.flatten(1)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, add: Tensor | None = None
    ) -> Tensor:
        shares, picks = logits.softmax(-1).topk(experts.top_k)
        if experts.choice_bias is not None:
            picks = (logits.sigmoid() + experts.choice_bias).topk(experts.top_k).indices
            shares = logits.sigmoid().gather(1, picks)
        if experts.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        total = torch.zeros_like(x)
        for expert in picks.unique().tolist():
            rows, choices = (picks == expert).nonzero(as_tuple=True)
            y = self.linear(self.linear(x[rows], experts.gate_up[expert]), experts.down[expert])
            total[rows] += shares[rows, choices, None] * y
            self.experts_read += 1
        return _plus(total, add)

    def delta_rule(self, qkv: Tensor, gates: Tensor, z: Tensor, layer: DeltaRule) -> Tensor:
        heads, size = layer.value_heads, layer.key_size
        matrices = self._cache.states[:, layer.state_offset :][:, : heads * size * layer.value_size]
        strengths, steps = gates.chunk(2, -1)
        decays = (layer.decay_rates * functional.softplus(steps + layer.decay_biases)).exp()
        out = torch.empty_like(z).unflatten(1, (heads, -1))
        for row, (source, target) in enumerate(zip(self._sources, self._targets, strict=True)):
            qk, v = qkv[row].tensor_split([2 * layer.key_heads * size])
            qk = qk.view(2, -1, size).repeat_interleave(heads // layer.key_heads, 1)
            q, k = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            state = matrices[source].view(heads, size, -1) * decays[row, :, None, None]
            error = v.view(heads, -1) - torch.einsum("hk,hkv->hv", k, state)
            state += k[:, :, None] * (strengths[row, :, None].sigmoid() * error)[:, None]
            matrices[target] = state.flatten()
            out[row] = torch.einsum("hk,hkv->hv", q * size**-0.5, state)
        return self.norm(out, layer.norm, layer.epsilon).flatten(1) * functional.silu(z)


def _plus(x: Tensor, add: Tensor | None) -> Tensor:
    return x if add is None else x + add


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.gate_cap:
        bent = activation.gate_cap * (gate / activation.gate_cap).tanh()
        return bent * gate.sigmoid() * activation.up_cap * (up / activation.up_cap).tanh()
    up = up.clamp(-activation.limit, activation.limit) + activation.shift
    return _activate(gate.clamp(max=activation.limit), activation) * up


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind in ("gelu", "relu"):
        return functional.gelu(x) if activation.kind == "gelu" else x.relu()
    if activation == SILU:
        return functional.silu(x)
    s = activation.slope * x + activation.cubic * x**3
    return {"swish": x * s.sigmoid(), "sigmoid": s.sigmoid(), "tanh": s.tanh()}[activation.kind]


def _rotate(x: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return x
    cos, sin = rotation[:, None].chunk(2, -1)
    a, b, rest = x.tensor_split([cos.shape[-1], rotation.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
