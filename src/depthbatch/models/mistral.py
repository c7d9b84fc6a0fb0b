"""Mistral's decoders: Llama with one window for all layers, and with experts in Mixtral."""

from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.mlp import MixtureOfExperts, take_experts
from depthbatch.models.config import Config
from depthbatch.models.llama import SLIDING, Block, Llama


class Mistral(Llama):
    architectures = ["MistralForCausalLM", "Mistral3ForConditionalGeneration"]
    defaults = {"sliding_window": 4096}

    def read_kinds(self, config: Config) -> list[str]:
        config.unset("layer_types")
        return [SLIDING] * self.depth


class Ministral3(Mistral):
    architectures = ["Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"]
    defaults = {"head_dim": 128, "rms_norm_eps": 1e-5}

    def read_query_growth(self, rope: Config) -> None:
        self.attention_details["growth"] = rope.number("llama_4_scaling_beta", least=0)
        self.attention_details["period"] = rope.count("original_max_position_embeddings")


class Mixtral(Mistral):
    architectures = ["MixtralForCausalLM"]
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read_experts(config, "num_local_experts", "num_experts_per_tok")

    def mlp(self, layer: Scope, index: int) -> Block:
        scope = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
        router = Linear.load(scope / "gate", self.width, self.experts, precise=True)
        experts = take_experts(scope / "experts", self.experts, self.width, self.mlp_width)
        return MixtureOfExperts.of(scope, router, experts, self.top_k, self.activation)
