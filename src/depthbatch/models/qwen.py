"""Qwen2, and Qwen3 with and without experts."""

from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.mlp import MixtureOfExperts, take_experts
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, SLIDING, Block, Llama


class Qwen3(Llama):
    architectures = ["Qwen3ForCausalLM"]
    defaults = {"sliding_window": 4096}
    qk_norm = True

    def read_kinds(self, config: Config) -> list[str]:
        first = config.count("max_window_layers", 28, least=0)
        usual = [SLIDING if index >= first else FULL for index in range(self.depth)]
        kinds = config.each_layer("layer_types", usual, FULL, SLIDING)
        return kinds if config.flag("use_sliding_window") else [FULL] * self.depth


class Qwen2(Qwen3):
    architectures = ["Qwen2ForCausalLM"]
    qk_norm = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias = True, False


class Qwen3Moe(Qwen3):
    architectures = ["Qwen3MoeForCausalLM"]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        key = "num_local_experts" if "num_local_experts" in config else "num_experts"
        self.read_experts(config, key, "num_experts_per_tok")
        self.expert_width = config.count("moe_intermediate_size")
        self.renormalize = config.flag("norm_topk_prob")
        step, dense = config.count("decoder_sparse_step", 1), config.numbers("mlp_only_layers")
        self.sparse_layers = set(range(step - 1, self.depth, step)) - set(dense)

    def read_kinds(self, config: Config) -> list[str]:
        return [SLIDING if config.flag("use_sliding_window") else FULL] * self.depth

    def mlp(self, layer: Scope, index: int) -> Block:
        if index not in self.sparse_layers:
            return super().mlp(layer, index)
        router = Linear.load(layer / "mlp.gate", self.width, self.experts, precise=True)
        experts = take_experts(layer / "mlp.experts", self.experts, self.width, self.expert_width)
        return MixtureOfExperts.of(
            layer, router, experts, self.top_k, self.activation, renormalize=self.renormalize
        )
