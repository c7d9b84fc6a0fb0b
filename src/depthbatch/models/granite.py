"""Granite: Llama with four constant factors, and in GraniteMoe with experts."""

from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.mlp import MixtureOfExperts, split_experts, take_experts
from depthbatch.models.config import Config
from depthbatch.models.llama import Block, Llama


class Granite(Llama):
    architectures = ["GraniteForCausalLM"]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.residual_scale = config.number("residual_multiplier", 1)
        self.attention_details["scale"] = config.number("attention_multiplier", 1)
        self.logit_scale = 1 / config.number("logits_scaling", 1)


class GraniteMoe(Granite):
    architectures = ["GraniteMoeForCausalLM"]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read_experts(config, "num_local_experts", "num_experts_per_tok")

    def mlp(self, layer: Scope, index: int) -> Block:
        scope, count = layer / "block_sparse_moe", self.experts
        width, inner = self.width, self.mlp_width
        name = "router" if "router.weight" in scope else "router.layer"
        router = Linear.load(scope / name, width, count, precise=True)
        if "input_linear.weight" in scope:
            gate_up = scope.take("input_linear.weight", count, 2 * inner, width)
            down = scope.take("output_linear.weight", count, width, inner)
            experts = split_experts(gate_up, down, count)
        else:
            experts = take_experts(scope / "experts", count, width, inner)
        gains = [self.residual_scale] * count
        return MixtureOfExperts.of(scope, router, experts, self.top_k, self.activation, gains)
