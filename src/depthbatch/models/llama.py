"""Llama, which most decoders follow. A family overrides the parts in which it differs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from depthbatch.backends.interface import GELU_TANH, SILU, Gain, Ops, Value
from depthbatch.core.groups import KVShape
from depthbatch.layers.attention import SelfAttention, joined, projections
from depthbatch.layers.basic import Embedding, Linear, RMSNorm, Scope
from depthbatch.layers.mlp import GatedMLP, MLPWeights
from depthbatch.layers.rope import Angles, Rope, RopeSpec, run_layers
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.rope import read_rope, rope_section

Block = Callable[..., Value]

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
FULL, SLIDING = "full_attention", "sliding_attention"


class DecoderLayer:
    def __init__(self, scope: Scope, model: "Llama", index: int) -> None:
        self.attention_norm = model.norm(scope / "input_layernorm")
        self.attention = model.attention(scope, index)
        self.mlp_norm = model.norm(scope / "post_attention_layernorm")
        self.mlp = model.mlp(scope, index)

    def __call__(self, ops: Ops, x: Value, angles: Angles) -> Value:
        x = self.attention(ops, self.attention_norm(ops, x), angles, add=x)
        return self.mlp(ops, self.mlp_norm(ops, x), add=x)


class Llama(Model):
    architectures = ["LlamaForCausalLM"]
    layer_class: ClassVar[Callable[..., Block]] = DecoderLayer
    activation_key: ClassVar[str] = "hidden_act"
    mlp_width_key: ClassVar[str] = "intermediate_size"
    norm_offset: ClassVar[float] = 0  # which the checkpoint leaves out of each norm's weight
    qk_norm: ClassVar[bool] = False
    partial_rotary: ClassVar[bool] = False
    embedding_scale = logit_scale = 1.0
    residual_scale: Gain = None  # of what attention and the MLP add

    def __init__(self, config: Config) -> None:
        config.only("is_causal", True)
        config.unset("dual_chunk_attention_config")
        self.width, self.depth = config.count("hidden_size"), config.count("num_hidden_layers")
        self.mlp_width = config.count(self.mlp_width_key)
        self.vocabulary = config.count("vocab_size")
        self.context = config.count("max_position_embeddings")
        self.query_heads = config.count("num_attention_heads")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.tied = config.flag("tie_word_embeddings")
        self.qkv_bias = self.out_bias = config.flag("attention_bias")
        self.mlp_bias = config.flag("mlp_bias")
        config.only(self.activation_key, *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[config.get(self.activation_key, "silu")]
        self.attention_details: dict[str, Any] = {}

        self.kinds = self.read_kinds(config)
        self.shapes = [self.read_shape(config, index) for index in range(self.depth)]
        self.rope_specs = self.read_ropes(config)
        for spec in self.rope_specs.values():
            self.context = max(self.context, spec.reach)
            self.short_context = spec.short_context or self.short_context

    def read_kinds(self, config: Config) -> list[str]:
        """Each layer's kind of attention."""
        config.unset("use_sliding_window")
        return config.each_layer("layer_types", [FULL] * self.depth, FULL)

    def read_shape(self, config: Config, index: int) -> KVShape:
        heads = config.count("num_key_value_heads", self.query_heads)
        size = config.count("head_dim", self.width // self.query_heads)
        if self.query_heads % heads:
            config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if size % 2:
            config.invalid("head_dim", "even")
        is_windowed = self.kinds[index] == SLIDING and config.get("sliding_window") is not None
        return KVShape(heads, size, config.count("sliding_window") if is_windowed else None)

    def read_ropes(self, config: Config) -> dict[str, RopeSpec]:
        """By kind of layer."""
        rope = rope_section(config)
        spec = read_rope(config, rope, self.shapes[0].head_size, self.partial_rotary)
        self.read_query_growth(rope)
        return dict.fromkeys(self.kinds, spec)

    def read_query_growth(self, rope: Config) -> None:
        rope.unset("llama_4_scaling_beta")

    def load(self, scope: Scope) -> None:
        ropes = {id(spec): Rope(scope, spec) for spec in self.rope_specs.values()}
        self.ropes = {kind: ropes[id(spec)] for kind, spec in self.rope_specs.items()}
        layer = type(self).layer_class
        self.layers = [layer(scope / f"model.layers.{i}", self, i) for i in range(self.depth)]
        self.final_norm = RMSNorm.load(
            scope / "model.norm", self.width, self.epsilon, self.norm_offset, self.logit_scale
        )
        self.embedding = Embedding.load(
            scope / "model.embed_tokens", scope / "lm_head", self.vocabulary, self.width, self.tied
        )

    def norm(self, scope: Scope, width: int | None = None) -> RMSNorm:
        return RMSNorm.load(scope, width or self.width, self.epsilon, self.norm_offset)

    def attention(self, layer: Scope, index: int) -> Block:
        scope = layer / "self_attn"
        return self.attention_around(scope, index, self.qkv(scope, self.shapes[index]))

    def qkv(self, scope: Scope, shape: KVShape) -> Linear:
        queries = self.query_heads * shape.head_size
        outputs = {"q_proj": queries, "k_proj": shape.width, "v_proj": shape.width}
        return joined(scope, *projections(scope, self.width, outputs, self.qkv_bias))

    def attention_around(self, scope: Scope, index: int, qkv: Linear, **more: Any) -> SelfAttention:
        shape, details = self.shapes[index], self.attention_details | more
        if self.qk_norm:
            query, key = (self.norm(scope / name, shape.head_size) for name in ("q_norm", "k_norm"))
            details |= {"query_norm": query.weight, "key_norm": key.weight, "epsilon": self.epsilon}
        inner = self.query_heads * shape.head_size
        out = Linear.load(scope / "o_proj", inner, self.width, self.out_bias, self.residual_scale)
        rope = self.ropes.get(self.kinds[index])
        return SelfAttention.of(scope, shape, self.query_heads, qkv, rope, out, **details)

    def mlp(self, layer: Scope, index: int) -> Block:
        weights = MLPWeights.take(layer / "mlp", self.width, self.mlp_width, self.mlp_bias)
        return GatedMLP.of(layer, weights, self.activation, self.residual_scale)

    def prelude(self, ops: Ops) -> Sequence[Value]:
        return [self.embedding(ops, self.embedding_scale)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        return [run_layers(ops, self.layers, state)]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [self.embedding.lm_head(ops, self.final_norm(ops, state))]
