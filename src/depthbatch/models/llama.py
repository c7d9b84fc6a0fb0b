"""Llama, and the decoders that differ from it by a detail: Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from depthbatch.kernels.interface import Attention, Backend, CacheShape, Matrix, Ops, Value
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.parts import Norm, load_embedding_and_head, rope_frequencies
from depthbatch.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix

    def __call__(self, ops: Ops, x: Value, rotation: Value) -> Value:
        x = ops.linear(self.attend(ops, x, rotation), self.out, add=x)
        return ops.linear(self.expand(ops, x), self.down, add=x)

    def attend(self, ops: Ops, x: Value, rotation: Value) -> Value:
        qkv = ops.linear(self.attention_norm(ops, x), self.qkv)
        return ops.attention(qkv, rotation, self.attention)

    def expand(self, ops: Ops, x: Value) -> Value:
        return ops.linear(self.mlp_norm(ops, x), self.gate_up)


class Llama(Model):
    architecture = "LlamaForCausalLM"
    norms_heads = False

    def __init__(self, config: Config) -> None:
        config.only("hidden_act", "silu", "swish")
        config.only("is_causal", True)
        config.unset("mlp_bias", "dual_chunk_attention_config")
        self.width = config.count("hidden_size")
        self.mlp_width = config.count("intermediate_size")
        self.vocabulary = config.count("vocab_size")
        self.context = config.count("max_position_embeddings")
        self.query_heads = config.count("num_attention_heads")
        self.cache = CacheShape(
            layers=config.count("num_hidden_layers"),
            heads=config.count("num_key_value_heads", self.query_heads),
            head_size=config.count("head_dim", self.width // self.query_heads),
        )
        if self.query_heads % self.cache.heads:
            config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if self.cache.head_size % 2:
            config.invalid("head_dim", "even")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.tied = config.flag("tie_word_embeddings")
        self.qkv_bias = self.out_bias = config.flag("attention_bias")
        self.windows = self.read_windows(config)
        self.frequencies = rope_frequencies(config, self.cache.head_size)

    def read_windows(self, config: Config) -> list[int | None]:
        """Each layer's sliding window."""
        config.only("layer_types", ["full_attention"] * self.cache.layers)
        config.unset("use_sliding_window")
        return [None] * self.cache.layers

    def load(self, weights: Weights, backend: Backend) -> None:
        self.frequencies = backend.vector(self.frequencies)
        self.layers = [self.load_layer(weights, backend, i) for i in range(self.cache.layers)]
        self.final_norm = self.load_norm(weights, backend, "model.norm")
        self.embedding, self.unembedding = load_embedding_and_head(
            weights, backend, "model.embed_tokens.weight", (self.vocabulary, self.width), self.tied
        )

    def load_norm(self, weights: Weights, backend: Backend, name: str) -> Norm:
        return Norm(backend.vector(weights.take(f"{name}.weight", self.width)), self.epsilon)

    def load_layer(self, weights: Weights, backend: Backend, index: int) -> Layer:
        layer, width, size = f"model.layers.{index}", self.width, self.cache.head_size
        rows = {"q": self.query_heads * size, **dict.fromkeys("kv", self.cache.heads * size)}

        def take(name: str, *shape: int) -> torch.Tensor:
            return weights.take(f"{layer}.{name}", *shape)

        def joined(part: str, *inputs: int) -> torch.Tensor:
            return torch.cat([take(f"self_attn.{x}_proj.{part}", rows[x], *inputs) for x in "qkv"])

        query_norm, key_norm = (
            backend.vector(take(f"self_attn.{x}_norm.weight", size)) if self.norms_heads else None
            for x in "qk"
        )
        return Layer(
            self.load_norm(weights, backend, f"{layer}.input_layernorm"),
            backend.matrix(joined("weight", width), joined("bias") if self.qkv_bias else None),
            Attention(
                index, self.query_heads, self.windows[index], query_norm, key_norm, self.epsilon
            ),
            backend.matrix(
                take("self_attn.o_proj.weight", width, rows["q"]),
                take("self_attn.o_proj.bias", width) if self.out_bias else None,
            ),
            self.load_norm(weights, backend, f"{layer}.post_attention_layernorm"),
            backend.gated_matrix(
                take("mlp.gate_proj.weight", self.mlp_width, width),
                take("mlp.up_proj.weight", self.mlp_width, width),
            ),
            backend.matrix(take("mlp.down_proj.weight", width, self.mlp_width)),
        )

    def prelude(self, ops: Ops) -> Sequence[Value]:
        return [ops.embed(self.embedding)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        rotation = ops.rotation(self.frequencies)
        for layer in self.layers:
            state = layer(ops, state, rotation)
        return [state]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [ops.linear(self.final_norm(ops, state), self.unembedding)]


class Mistral(Llama):
    architecture = "MistralForCausalLM"

    def read_windows(self, config: Config) -> list[int | None]:
        config.unset("layer_types")
        return [_window(config)] * self.cache.layers


class Qwen3(Llama):
    architecture = "Qwen3ForCausalLM"
    norms_heads = True

    def read_windows(self, config: Config) -> list[int | None]:
        window = _window(config) if config.flag("use_sliding_window") else None
        first = config.count("max_window_layers", 28, least=0)
        by_kind = {"full_attention": None, "sliding_attention": window}
        if (kinds := config.get("layer_types")) is None:
            return [window if i >= first else None for i in range(self.cache.layers)]
        if not isinstance(kinds, list) or len(kinds) != self.cache.layers:
            config.invalid("layer_types", "a list with an entry for each layer")
        if any(str(kind) not in by_kind for kind in kinds):
            config.refuse("layer_types")
        return [by_kind[kind] for kind in kinds]


class Qwen2(Qwen3):
    architecture = "Qwen2ForCausalLM"
    norms_heads = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias = True, False


def _window(config: Config) -> int | None:
    """A missing key means the publishers' default, and null means none."""
    if "sliding_window" in config and config.get("sliding_window") is None:
        return None
    return config.count("sliding_window", 4096)
