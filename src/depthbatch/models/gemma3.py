"""Gemma 3: windows in five layers of six, and a norm on both sides of each branch."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from depthbatch.backends.interface import Activation, Ops, Value
from depthbatch.layers.basic import Scope
from depthbatch.layers.rope import Angles, RopeSpec
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, SLIDING, Block, Llama
from depthbatch.models.rope import read_rope


class GemmaLayer:
    def __init__(self, scope: Scope, model: Llama, index: int) -> None:
        self.before_attention = model.norm(scope / "input_layernorm")
        self.attention = model.attention(scope, index)
        self.after_attention = model.norm(scope / "post_attention_layernorm")
        self.before_mlp = model.norm(scope / "pre_feedforward_layernorm")
        self.mlp = model.mlp(scope, index)
        self.after_mlp = model.norm(scope / "post_feedforward_layernorm")

    def feed_forward(self, ops: Ops, x: Value) -> Value:
        return self.mlp(ops, self.before_mlp(ops, x))

    def __call__(self, ops: Ops, x: Value, angles: Angles) -> Value:
        x = self.after_attention(ops, self.attention(ops, self.before_attention(ops, x), angles), x)
        return self.after_mlp(ops, self.feed_forward(ops, x), add=x)


class Gemma3(Llama):
    architectures = ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"]
    defaults = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    turn_ends = ("<end_of_turn>",)
    layer_class: ClassVar[Callable[..., Block]] = GemmaLayer
    activation_key = "hidden_activation"
    norm_offset = 1
    qk_norm = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.unset("attn_logit_softcapping")
        config.only("use_bidirectional_attention", False, "vision")
        self.embedding_scale = math.sqrt(self.width)
        self.attention_details["scale"] = config.number("query_pre_attn_scalar", 256) ** -0.5
        self.cap = config.get("final_logit_softcapping") and config.number(
            "final_logit_softcapping"
        )

    def read_kinds(self, config: Config) -> list[str]:
        every = config.count("sliding_window_pattern", 6)
        usual = [SLIDING if (index + 1) % every else FULL for index in range(self.depth)]
        return config.each_layer("layer_types", usual, FULL, SLIDING)

    def read_ropes(self, config: Config) -> dict[str, RopeSpec]:
        # Older configs have these at the top, and scale only the global layers.
        bases = {
            FULL: config.get("rope_theta", 1e6),
            SLIDING: config.get("rope_local_base_freq", 1e4),
        }
        specs = {}
        for kind, shape in dict(zip(self.kinds, self.shapes, strict=True)).items():
            rope = config.section("rope_parameters").section(kind)
            if kind == FULL and config.get("rope_scaling"):
                rope = rope.updated(config.section("rope_scaling").values)
            specs[kind] = read_rope(
                config.updated({"rope_theta": bases[kind]}), rope, shape.head_size
            )
        return specs

    def load(self, scope: Scope) -> None:
        super().load(scope)
        self.cap_vector = scope.vector(self.cap or 1)

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        [logits] = super().head(ops, state)
        if not self.cap:
            return [logits]
        return [ops.multiply(logits, self.cap_vector, Activation("tanh", 1 / self.cap))]
