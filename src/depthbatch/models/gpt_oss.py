"""gpt-oss: windows in every other layer, attention sinks, and experts with clamped gates."""

import numpy as np

from depthbatch.backends.interface import Activation
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.mlp import MixtureOfExperts, MLPWeights
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, SLIDING, Block, Llama
from depthbatch.weights.weight import Weight

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False}


class GptOss(Llama):
    architectures = ["GptOssForCausalLM"]
    defaults = {
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 4096},
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read_experts(config, "num_local_experts", "num_experts_per_tok")
        slope, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
        self.activation = Activation("swish", slope, limit=limit, shift=1.0)

    def read_kinds(self, config: Config) -> list[str]:
        usual = [FULL if index % 2 else SLIDING for index in range(self.depth)]
        return config.each_layer("layer_types", usual, FULL, SLIDING)

    def attention(self, layer: Scope, index: int) -> Block:
        scope = layer / "self_attn"
        sinks = scope.vector(scope.floats("sinks", self.query_heads))
        return self.attention_around(scope, index, self.qkv(scope, self.shapes[index]), sinks=sinks)

    def mlp(self, layer: Scope, index: int) -> Block:
        router = Linear.load(layer / "mlp.router", self.width, self.experts, True, precise=True)
        experts = self._experts(layer / "mlp.experts")
        return MixtureOfExperts.of(layer, router, experts, self.top_k, self.activation)

    def _experts(self, scope: Scope) -> list[MLPWeights]:
        """Its matrices are stored as [input, output], and gates alternate with what they gate."""
        count, width, inner = self.experts, self.width, self.mlp_width
        gates, ups = np.arange(2 * inner).reshape(-1, 2).T
        return [
            MLPWeights(
                both.transposed().rows(gates),
                both.transposed().rows(ups),
                down.transposed(),
                Weight.of(bias[np.append(gates, ups)]),
                Weight.of(down_bias),
            )
            for both, down, bias, down_bias in zip(
                scope.take("gate_up_proj", count, width, 2 * inner).split(count),
                scope.take("down_proj", count, inner, width).split(count),
                scope.floats("gate_up_proj_bias", count, 2 * inner),
                scope.floats("down_proj_bias", count, width),
                strict=True,
            )
        ]
