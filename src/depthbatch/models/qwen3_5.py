"""Qwen3.5: Gated DeltaNet in most layers, and attention with a gate in the others."""

import numpy as np

from depthbatch.backends.interface import SIGMOID, Ops, Value
from depthbatch.layers.attention import joined, projections
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.delta import DeltaShape, GatedDeltaNet
from depthbatch.layers.mlp import GatedMLP, MixtureOfExperts, MLPWeights, take_experts
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, Block, Llama

LINEAR = "linear_attention"
_DELTA_KEYS = (
    "num_key_heads",
    "num_value_heads",
    "key_head_dim",
    "value_head_dim",
    "conv_kernel_dim",
)


class Qwen35(Llama):
    architectures = ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"]
    defaults = {"head_dim": 256, "partial_rotary_factor": 0.25}
    norm_offset = 1
    qk_norm = partial_rotary = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.only("hidden_act", "silu", "swish")
        config.only("attn_output_gate", True)
        config.unset("mlp_only_layers")
        self.delta = DeltaShape(*(config.count(f"linear_{key}") for key in _DELTA_KEYS))
        if self.delta.value_heads % self.delta.key_heads:
            config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")

    def read_kinds(self, config: Config) -> list[str]:
        every = config.count("full_attention_interval", 4)
        usual = [LINEAR if (index + 1) % every else FULL for index in range(self.depth)]
        return config.each_layer("layer_types", usual, FULL, LINEAR)

    def attention(self, layer: Scope, index: int) -> Block:
        if self.kinds[index] == LINEAR:
            return GatedDeltaNet.load(layer / "linear_attn", self.width, self.delta, self.epsilon)
        scope, shape = layer / "self_attn", self.shapes[index]
        both = 2 * self.query_heads * shape.head_size
        outputs = {"q_proj": both, "k_proj": shape.width, "v_proj": shape.width}
        weights, biases = projections(scope, self.width, outputs, self.qkv_bias)
        # In q_proj, each head's query is followed by its gate.
        queries, gates = (
            np.arange(both).reshape(-1, 2, shape.head_size).swapaxes(0, 1).reshape(2, -1)
        )
        qkv = joined(scope, *([x[0].rows(queries), *x[1:]] if x else [] for x in (weights, biases)))
        gate = joined(scope, *([x[0].rows(gates)] if x else [] for x in (weights, biases)))
        return self.attention_around(scope, index, qkv).with_gate(gate)


class Qwen35Moe(Qwen35):
    architectures = ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
    mlp_width_key = "shared_expert_intermediate_size"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read_experts(config, "num_experts", "num_experts_per_tok")
        self.expert_width = config.count("moe_intermediate_size")

    def mlp(self, layer: Scope, index: int) -> Block:
        scope, width = layer / "mlp", self.width
        shared = GatedMLP.of(scope, MLPWeights.take(scope / "shared_expert", width, self.mlp_width))
        shared_gate = Linear.load(scope / "shared_expert_gate", width, 1, precise=True)
        router = Linear.load(scope / "gate", width, self.experts, precise=True)
        experts = take_experts(scope / "experts", self.experts, width, self.expert_width)
        routed = MixtureOfExperts.of(scope, router, experts, self.top_k)

        def both(ops: Ops, x: Value, add: Value) -> Value:
            return routed(ops, x, ops.multiply(shared_gate(ops, x), shared(ops, x), SIGMOID, add))

        return both
