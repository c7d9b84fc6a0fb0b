"""Gemma 4: Gemma 3's layers, with an input for each layer, shared keys and values, and experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from depthbatch.backends.interface import Attention, Ops, Value
from depthbatch.core.groups import KVShape
from depthbatch.layers.attention import SelfAttention, joined, projections
from depthbatch.layers.basic import Linear, RMSNorm, Scope
from depthbatch.layers.mlp import GatedMLP, MixtureOfExperts, MLPWeights, take_experts
from depthbatch.layers.rope import Angles
from depthbatch.models.config import Config
from depthbatch.models.gemma3 import Gemma3, GemmaLayer
from depthbatch.models.llama import FULL, SLIDING, Block


class Gemma4Layer(GemmaLayer):
    def __init__(self, scope: Scope, model: "Gemma4", index: int) -> None:
        super().__init__(scope, model, index)
        self.scalar = scope.vector(scope.floats("layer_scalar", 1))
        self.has_experts, width = bool(model.experts), model.width
        if not self.has_experts:
            return
        self.after_dense = model.norm(scope / "post_feedforward_layernorm_1")
        self.before_experts = model.norm(scope / "pre_feedforward_layernorm_2")
        self.after_experts = model.norm(scope / "post_feedforward_layernorm_2")
        scale = scope.floats("router.scale", width) / math.sqrt(width)
        self.before_router = RMSNorm(scope.vector(scale), model.epsilon)
        self.mixture = MixtureOfExperts.of(
            scope,
            Linear.load(scope / "router.proj", width, model.experts, precise=True),
            take_experts(scope / "experts", model.experts, width, model.expert_width),
            model.top_k,
            model.activation,
            scope.floats("router.per_expert_scale", model.experts).tolist(),
        )

    def feed_forward(self, ops: Ops, x: Value) -> Value:
        dense = super().feed_forward(ops, x)
        if not self.has_experts:
            return dense
        logits = self.mixture.router(ops, self.before_router(ops, x))
        routed = ops.experts(self.before_experts(ops, x), logits, self.mixture.experts)
        return self.after_experts(ops, routed, add=self.after_dense(ops, dense))


class LayerInput:
    """What a layer adds from the token: its own embedding, and a projection of the main one."""

    def __init__(self, scope: Scope, model: "Gemma4", parts: Sequence[Value]) -> None:
        self.table, self.projection, self.norm = parts
        self.activation, size = model.activation, model.input_width
        self.table_scale = math.sqrt(size / 2)
        self.gate = Linear.load(scope / "per_layer_input_gate", model.width, size)
        self.out = Linear.load(scope / "per_layer_projection", size, model.width)
        self.after = model.norm(scope / "post_per_layer_input_norm")

    def __call__(self, ops: Ops, x: Value, embedded: Value) -> Value:
        own = ops.embed(self.table, self.table_scale)
        own = self.norm(ops, ops.linear(embedded, self.projection), add=own)
        gated = ops.multiply(self.gate(ops, x), own, self.activation)
        return self.after(ops, self.out(ops, gated), add=x)


class Gemma4(Gemma3):
    architectures = ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"]
    defaults = Gemma3.defaults | {
        "vocab_size": 262_144,
        "sliding_window": 512,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    turn_ends = ("<turn|>",)
    layer_class = Gemma4Layer
    norm_offset = 0

    def __init__(self, config: Config) -> None:
        self.keys_are_values = config.flag("attention_k_eq_v")
        super().__init__(config)
        self.attention_details["scale"] = 1.0
        self.input_width = config.count("hidden_size_per_layer_input", 256, least=0)
        self.input_vocabulary = config.count("vocab_size_per_layer_input", 262_144)
        if self.input_width and self.input_vocabulary < self.vocabulary:
            config.invalid("vocab_size_per_layer_input", "at least vocab_size")
        self.first_sharing = self.depth - config.count("num_kv_shared_layers", 0, least=0)
        if set(self.kinds[: max(0, self.first_sharing)]) != set(self.kinds):
            config.invalid("num_kv_shared_layers", "such that each kind of layer has one to share")
        self.sharing_mlp_width = self.mlp_width * (1 + config.flag("use_double_wide_mlp"))
        if config.flag("enable_moe_block"):
            self.read_experts(config, "num_experts", "top_k_experts")
            self.expert_width = config.count("moe_intermediate_size")

    def read_kinds(self, config: Config) -> list[str]:
        return [*super().read_kinds(config)[:-1], FULL]

    def read_shape(self, config: Config, index: int) -> KVShape:
        if "per_layer_config" in config:
            layers = config.section("per_layer_config")
            key = next((key for key in layers.values if key.lstrip("0") == str(index or "")), "")
            own = layers.section(key)
            own.unset(*own.values.keys() - {"head_dim", "num_key_value_heads"})
            config = config.updated(own.values)
        elif self.kinds[index] == FULL:
            config = config.updated({"head_dim": config.count("global_head_dim", 512)})
            if self.keys_are_values and (heads := config.get("num_global_key_value_heads")):
                config = config.updated({"num_key_value_heads": heads})
        return super().read_shape(config, index)

    def load(self, scope: Scope) -> None:
        self._last_stored: dict[str, Attention] = {}
        super().load(scope)
        self.inputs = self._layer_inputs(scope / "model") if self.input_width else []

    def _layer_inputs(self, scope: Scope) -> list[LayerInput]:
        size, width, matrix = self.input_width, self.width, scope.backend.matrix
        tables = scope.take(
            "embed_tokens_per_layer.weight", self.input_vocabulary, self.depth * size
        )
        projections = scope.take("per_layer_model_projection.weight", self.depth * size, width)
        norm = RMSNorm.load(scope / "per_layer_projection_norm", size, self.epsilon, gain=2**-0.5)
        inputs = []
        for index, projection in enumerate(projections.split(self.depth)):
            table = matrix(tables.columns(index * size, (index + 1) * size))
            parts = table, matrix(projection, gain=width**-0.5), norm
            inputs.append(LayerInput(scope / f"layers.{index}", self, parts))
        return inputs

    def attention(self, layer: Scope, index: int) -> Block:
        scope, shape, kind = layer / "self_attn", self.shapes[index], self.kinds[index]
        outputs = {"q_proj": self.query_heads * shape.head_size}
        if index >= self.first_sharing:
            for unused in ("k_proj", "v_proj", "k_norm"):
                scope.skip(unused)
            norm = self.norm(scope / "q_norm", shape.head_size).weight
            return SelfAttention(
                joined(scope, *projections(scope, self.width, outputs, self.qkv_bias)),
                replace(self._last_stored[kind], query_norm=norm, stores=False),
                self.ropes[kind],
                Linear.load(scope / "o_proj", outputs["q_proj"], self.width, self.out_bias),
            )
        if self.keys_are_values and kind == FULL:
            parts = projections(scope, self.width, outputs | {"k_proj": shape.width}, self.qkv_bias)
            qkv = joined(scope, *([*part, *part[1:]] for part in parts))
        else:
            qkv = self.qkv(scope, shape)
        block = self.attention_around(
            scope, index, qkv, value_norm=scope.vector(np.ones(shape.head_size))
        )
        self._last_stored[kind] = block.attention
        return block

    def mlp(self, layer: Scope, index: int) -> Block:
        inner = self.sharing_mlp_width if index >= self.first_sharing else self.mlp_width
        return GatedMLP.of(
            layer, MLPWeights.take(layer / "mlp", self.width, inner), self.activation
        )

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        embedded, angles = state, Angles(ops)
        for index, layer in enumerate(cast(list[Gemma4Layer], self.layers)):
            state = layer(ops, state, angles)
            if self.inputs:
                state = self.inputs[index](ops, state, embedded)
            state = ops.multiply(state, layer.scalar)
        return [state]
