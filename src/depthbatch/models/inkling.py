"""Inkling 2 with a loop: experts, short convolutions, and attention over depth.

Layers come in *blocks*. A branch reads a blend of the earlier blocks' sums and of its own block's
sum so far. Every pass of the loop starts from the same input, and after the first it is also sent
*messages*, which are blends of what the pass before made.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from depthbatch.backends.interface import (
    SIGMOID,
    Activation,
    Attention,
    HeadClip,
    Ops,
    ScoreBias,
    Value,
    Vector,
)
from depthbatch.core.groups import KVShape
from depthbatch.layers.basic import Linear, RMSNorm, Scope
from depthbatch.layers.mlp import MixtureOfExperts, take_experts
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.inkling_names import PublishedNames

_FULL, _SLIDING = "hybrid", "hybrid_sliding"
_TANH = Activation("tanh")
_BLEND_EPSILON = 1e-6
_LOOP_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}
_OTHER_NAMES = {
    "sliding_window": "sliding_window_size",
    "num_local_experts": "n_routed_experts",
    "sconv_kernel_size": "conv_kernel_size",
    "model_max_length": "max_position_embeddings",
    "intermediate_size": "moe_intermediate_size",
    "routed_scaling_factor": "route_scale",
}


class _Kind(NamedTuple):
    query_heads: int
    shape: KVShape
    extent: int  # of the bias by distance
    growth: float


@dataclass
class _Stream:
    blocks: list[Value]  # normed, as every blend wants them
    partial: Value


class _Convolution:
    """`(x + conv(x)) * scale`. With `heads`, the layer's input adds to each head's weights."""

    def __init__(self, scope: Scope, model: "Inkling", channels: int, heads: int = 0) -> None:
        taps, self.extra = model.taps, None
        if heads:
            scale = (2 * taps + 1) ** -0.5
            weights = scope.floats("static_weight", taps, channels)[::-1]
            self.extra = Linear.load(scope / "weight_proj", model.width, heads * taps, gain=scale)
        else:
            scale = (taps + 1) ** -0.5
            weights = scope.floats("conv1d.weight", channels, 1, taps)[:, 0].T
        self.layer = scope.convolution((weights + np.eye(taps)[:, -1:]) * scale)

    def __call__(self, ops: Ops, x: Value, layer_input: Value = None) -> Value:
        return ops.convolve(x, self.layer, self.extra and self.extra(ops, layer_input))


class _Attention:
    def __init__(self, scope: Scope, model: "Inkling", kind: _Kind) -> None:
        heads, shape, width = kind.query_heads, kind.shape, model.width

        def clipped(scope: Scope, size: int, length: float) -> tuple[Linear, HeadClip]:
            gain = scope.floats("norm.scale", heads, size).ravel()
            linear = Linear.load(scope / "linear", width, heads * size, gain=gain)
            return linear, HeadClip(size, length, kind.growth, model.growth_floor)

        def convolved(scope: Scope) -> tuple[Linear, _Convolution]:
            linear = Linear.load(scope / "linear", width, shape.width)
            dynamic_heads = 0 if shape.window else shape.heads
            return linear, _Convolution(scope / "sconv", model, shape.width, dynamic_heads)

        relative, inner = scope / "relative_position_bias", heads * shape.head_size
        self.query = clipped(scope / "q_proj", shape.head_size, model.key_length)
        self.relative = clipped(relative, model.features, model.relative_length)
        self.key, self.value = convolved(scope / "k_proj"), convolved(scope / "v_proj")
        self.key_clip = HeadClip(shape.head_size, model.key_length)
        self.sinks = Linear.load(scope / "sink_proj", width, heads)
        self.gate = Linear.load(scope / "o_proj.gate_proj", width, inner)
        self.out = Linear.load(scope / "o_proj.linear", inner, width)
        self.layer = Attention(
            scope.cache.add_layer(shape._replace(looped=scope.looped), heads),
            heads,
            value_norm=scope.vector(np.ones(shape.head_size)),
            epsilon=model.epsilon,
            distances=scope.vector(relative.floats("proj", model.features, kind.extent)),
        )

    def __call__(self, ops: Ops, x: Value, for_keys: Value, for_values: Value) -> Value:
        q, relative = (ops.clip_heads(of(ops, x), clip) for of, clip in (self.query, self.relative))
        k, v = (
            convolution(ops, of(ops, y), y)
            for (of, convolution), y in ((self.key, for_keys), (self.value, for_values))
        )
        qkv = ops.concat([q, ops.clip_heads(k, self.key_clip), v])
        y = ops.attention(qkv, None, self.layer, ScoreBias(relative, self.sinks(ops, x)))
        return self.out(ops, ops.multiply(self.gate(ops, x), y, SIGMOID))


class _Messages(NamedTuple):
    sources: Sequence[Value]  # normed
    wanted: Value  # 0 for rows in their first pass


class _MessageGate:
    """`(1 - tanh(forget)) * x + tanh(admit) * message`, which is `x` itself in the first pass."""

    def __init__(self, scope: Scope, model: "Inkling", query: Vector) -> None:
        width, rank = model.width, model.gate_rank
        self.query, self.norm = query, replace(model.unit, epsilon=model.epsilon)
        self.down = Linear.load(scope / "down_proj", 2 * width, rank)
        self.forget = Linear.load(scope / "forget_gate_proj", rank, width, gain=-1.0, precise=True)
        self.admit = Linear.load(scope / "message_gate_proj", rank, width, precise=True)

    def __call__(self, ops: Ops, x: Value, messages: _Messages) -> Value:
        message = ops.blend(messages.sources, self.query)
        both = ops.concat([self.norm(ops, x), self.norm(ops, message)])
        low = ops.multiply(messages.wanted, self.down(ops, both))
        x = ops.multiply(self.forget(ops, low), x, _TANH, add=x)
        return ops.multiply(self.admit(ops, low), message, _TANH, add=x)


class _Layer:
    def __init__(
        self, scope: Scope, model: "Inkling", index: int, message_queries: Sequence[Vector]
    ) -> None:
        kind, width = model.kinds[index], model.width
        self.unit, self.opens_block = model.unit, index % model.block_layers == 0
        # A full layer blends and norms apart for its queries, its keys and its values.
        names = ["input"] if kind.shape.window else ["q_input", "k_input", "v_input"]
        self.norms = [RMSNorm.load(scope / f"{n}_layernorm", width, model.epsilon) for n in names]
        self.queries = model.queries(scope / "attention_input", len(names)) if index else []
        [self.mlp_query] = model.queries(scope / "mlp_input")
        self.mlp_norm = RMSNorm.load(scope / "post_attention_layernorm", width, model.epsilon)
        self.attention = _Attention(scope / "self_attn", model, kind)
        self.mlp = model.mixture(scope / "mlp")
        self.after_attention = _Convolution(scope / "post_attention_convolution", model, width)
        self.after_mlp = _Convolution(scope / "post_mlp_convolution", model, width)
        self.gates = [
            _MessageGate(scope / f"{name}_message_gate", model, query)
            for name, query in zip(("q", "k", "v", "mlp"), message_queries, strict=False)
        ]

    def __call__(self, ops: Ops, stream: _Stream, messages: _Messages | None = None) -> None:
        sources = [*stream.blocks, self.unit(ops, stream.partial)]
        inputs = [ops.blend(sources, query) for query in self.queries]
        inputs = inputs or [stream.partial] * len(self.norms)
        norms = self.norms
        if messages:
            inputs, norms = _thrice(inputs), _thrice(norms)
            inputs = [gate(ops, x, messages) for gate, x in zip(self.gates, inputs, strict=False)]
        inputs = [norm(ops, x) for norm, x in zip(norms, inputs, strict=True)]
        y = self.after_attention(ops, self.attention(ops, *_thrice(inputs)))
        if self.opens_block:
            stream.blocks, stream.partial = sources, y
        else:
            stream.partial = ops.multiply(y, self.unit.weight, add=stream.partial)

        x = ops.blend([*stream.blocks, self.unit(ops, stream.partial)], self.mlp_query)
        x = self.gates[-1](ops, x, messages) if messages else x
        y = self.after_mlp(ops, self.mlp(ops, self.mlp_norm(ops, x)))
        stream.partial = ops.multiply(y, self.unit.weight, add=stream.partial)


def _thrice(items: list[Value]) -> list[Value]:
    return items * (3 // len(items))


class Inkling(Model):
    architectures = ["Inkling2LoopForCausalLM", "Inkling2LoopForConditionalGeneration"]
    usual_max_depth = 4

    def __init__(self, config: Config) -> None:
        for section, names in ((config, _OTHER_NAMES), (config.section("loop_config"), _LOOP_KEYS)):
            given = {name: section.get(key) for key, name in names.items() if key in section}
            config = config.updated(given)
        config.only("scoring_func", "sigmoid")
        config.only("hidden_act", "silu")
        count, number = config.count, config.number
        self.width, self.context = (
            count("hidden_size", 2304),
            count("max_position_embeddings", 2**20),
        )
        self.table_rows = count("vocab_size", 201024)
        self.vocabulary = count("unpadded_vocab_size", 200058)
        if self.vocabulary > self.table_rows:
            config.invalid("unpadded_vocab_size", "at most vocab_size")
        self.epsilon, self.taps = number("rms_norm_eps", 1e-6), count("conv_kernel_size", 4)
        self.features, self.growth_floor = count("d_rel", 16), count("log_scaling_n_floor", 8192)
        self.key_length = number("qk_l2_clip_threshold", math.sqrt(512))
        self.relative_length = number("rel_l2_clip_threshold", 8.0)
        self.logit_cap = number("final_logit_softcapping", 30.0)
        usual = {"n_routed_experts": 128, "num_experts_per_tok": 8}
        self.read_experts(config.with_defaults(usual), *usual)
        self.inner, self.route_scale = (
            count("moe_intermediate_size", 1152),
            number("route_scale", 8),
        )
        caps = number("mlp_gate_softcap", 4.0), number("mlp_up_softcap", 25.0)
        self.activation = Activation(gate_cap=caps[0], up_cap=caps[1])
        self._read_kinds(config)
        self._read_loop(config)

    def _read_kinds(self, config: Config) -> None:
        def kind(prefix: str, window: int | None, extent: int, growth: float) -> _Kind:
            queries = config.count(f"{prefix}num_attention_heads", 24)
            if queries % (heads := config.count(f"{prefix}num_key_value_heads", 8)):
                config.invalid(f"{prefix}num_key_value_heads", "a divisor of the query heads")
            if (size := config.count(f"{prefix}head_dim", 128)) % 2:
                config.refuse(f"{prefix}head_dim")
            return _Kind(queries, KVShape(heads, size, window), extent, growth)

        window = config.count("sliding_window_size", 1024)
        growth = config.number("log_scaling_alpha", 0.1, least=0)
        full = kind("", None, config.count("rel_extent", 1024), growth)
        kinds = {_FULL: full, _SLIDING: kind("swa_", window, window, 0)}
        layers = range(1, config.count("num_hidden_layers", 24) + 1)
        usual = [_SLIDING if number % 6 else _FULL for number in layers]
        self.kinds = [kinds[name] for name in config.each_layer("layer_types", usual, *kinds)]

    def _read_loop(self, config: Config) -> None:
        self.block_layers = size = config.count("n_layers_per_attn_res_block", 6)
        self.loops = config.count("loop_num_passes", 3)
        self.gate_rank = config.count("loop_gate_rank", 64)
        self.start = config.count("loop_layer_index_start", 6)
        self.end = config.count("loop_layer_index_end", 18, least=self.start + 1)
        for key, layer in (("start", self.start), ("end", self.end)):
            if layer % size or layer > len(self.kinds):
                config.invalid(f"loop_layer_index_{key}", "a layer at which a block begins or ends")
        # A pass hands on the sum of each of its blocks, and is fed those of the prelude's.
        self.recurring, self.carried = (self.end - self.start) // size, self.end // size + 1

    def load(self, scope: Scope) -> None:
        scope = replace(scope, reader=PublishedNames.over(scope.reader, self.table_rows))
        body = scope / "model"
        body = body / "language_model" if "language_model.norm.weight" in body else body
        self.unit = RMSNorm(scope.vector(np.ones(self.width)), _BLEND_EPSILON)
        looped = self.end - self.start
        queries = body.floats("message_input.query", looped, 4, self.width) * self.width**-0.5
        self.layers = [
            _Layer(body / f"layers.{i}", self, i, [*map(scope.vector, queries[i - self.start])])
            if self.start <= i < self.end
            else _Layer(body.outside_loop() / f"layers.{i}", self, i, ())
            for i in range(len(self.kinds))
        ]
        table = body / "embed_tokens"
        self.table = scope.backend.matrix(table.take("weight", self.table_rows, self.width))
        self.table_norm = RMSNorm.load(table / "embed_norm", self.width, self.epsilon)
        [self.final_query] = self.queries(body / "final_input")
        self.norm = RMSNorm.load(body / "norm", self.width, self.epsilon)
        self.lm_head = Linear.load(scope / "lm_head", self.width, self.vocabulary)
        self.cap = scope.vector(self.logit_cap)

    def queries(self, scope: Scope, count: int = 1) -> list[Vector]:
        shape = (count, self.width) if count > 1 else (self.width,)
        queries = scope.floats("query", *shape).reshape(count, -1) * self.width**-0.5
        return [*map(scope.vector, queries)]

    def mixture(self, scope: Scope) -> MixtureOfExperts:
        return MixtureOfExperts.of(
            scope,
            Linear.load(scope / "gate", self.width, self.experts, precise=True),
            take_experts(scope / "experts", self.experts, self.width, self.inner),
            self.top_k,
            self.activation,
            gains=[self.route_scale] * self.experts,
            choice_bias=scope.vector(scope.floats("gate.e_score_correction_bias", self.experts)),
        )

    def prelude(self, ops: Ops) -> Sequence[Value]:
        stream = _Stream([], self.table_norm(ops, ops.embed(self.table)))
        for layer in self.layers[: self.start]:
            layer(ops, stream)
        # The first pass takes no messages, so any finite state does.
        return [*[stream.partial] * self.recurring, *stream.blocks, stream.partial]

    def core(self, ops: Ops, *carried: Value) -> Sequence[Value]:
        made, fed = carried[: self.recurring], carried[self.recurring :]
        messages = _Messages([*made[:-1], self.unit(ops, made[-1])], ops.past_first_loop())
        stream = _Stream([*fed[:-1]], fed[-1])
        for layer in self.layers[self.start : self.end]:
            layer(ops, stream, messages)
        return [*stream.blocks[len(fed) :], stream.partial]

    def coda(self, ops: Ops, *carried: Value) -> Sequence[Value]:
        made, fed = carried[: self.recurring], carried[self.recurring :]
        stream = _Stream([*fed[:-1], self.unit(ops, fed[-1]), *made[:-1]], made[-1])
        for layer in self.layers[self.end :]:
            layer(ops, stream)
        return [ops.blend([*stream.blocks, self.unit(ops, stream.partial)], self.final_query)]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        logits = self.lm_head(ops, self.norm(ops, state))
        return [ops.multiply(logits, self.cap, Activation("tanh", 1 / self.logit_cap))]
