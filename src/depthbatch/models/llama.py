"""Llama, and the decoders that differ from it by a detail: Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence

from depthbatch.backends.interface import Attention, CacheShape, Ops, Value
from depthbatch.layers.blocks import Embedding, GatedMLP, RMSNorm, Scope, SelfAttention
from depthbatch.layers.rope import Rope
from depthbatch.models.base import Model
from depthbatch.models.config import Config, rope_frequencies


class DecoderLayer:
    def __init__(self, scope: Scope, model: "Llama", index: int) -> None:
        self.attention_norm = model.norm(scope / "input_layernorm")
        self.attention = SelfAttention.load(
            scope / "self_attn",
            model.width,
            model.cache,
            Attention(index, model.query_heads, model.windows[index], epsilon=model.epsilon),
            qkv_bias=model.qkv_bias,
            out_bias=model.out_bias,
            qk_norm=model.qk_norm,
        )
        self.mlp_norm = model.norm(scope / "post_attention_layernorm")
        self.mlp = GatedMLP.load(scope / "mlp", model.width, model.mlp_width)

    def __call__(self, ops: Ops, x: Value, rotation: Value) -> Value:
        x = self.attention(ops, self.attention_norm(ops, x), rotation, add=x)
        return self.mlp(ops, self.mlp_norm(ops, x), add=x)


class Llama(Model):
    architecture = "LlamaForCausalLM"
    layer_class = DecoderLayer
    qk_norm = False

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

    def load(self, scope: Scope) -> None:
        self.rope = Rope(scope.backend, self.frequencies)
        self.layers = [
            self.layer_class(scope / f"model.layers.{i}", self, i) for i in range(self.cache.layers)
        ]
        self.final_norm = self.norm(scope / "model.norm")
        self.embedding = Embedding.load(
            scope / "model.embed_tokens", scope / "lm_head", self.vocabulary, self.width, self.tied
        )

    def norm(self, scope: Scope) -> RMSNorm:
        return RMSNorm.load(scope, self.width, self.epsilon)

    def prelude(self, ops: Ops) -> Sequence[Value]:
        return [self.embedding(ops)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        rotation = self.rope(ops)
        for layer in self.layers:
            state = layer(ops, state, rotation)
        return [state]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [self.embedding.lm_head(ops, self.final_norm(ops, state))]


class Mistral(Llama):
    architecture = "MistralForCausalLM"

    def read_windows(self, config: Config) -> list[int | None]:
        config.unset("layer_types")
        return [_window(config)] * self.cache.layers


class Qwen3(Llama):
    architecture = "Qwen3ForCausalLM"
    qk_norm = True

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
    qk_norm = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias = True, False


def _window(config: Config) -> int | None:
    """A missing key means the publishers' default, and null means none."""
    if "sliding_window" in config and config.get("sliding_window") is None:
        return None
    return config.count("sliding_window", 4096)
