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
        """Gates alternate with what they gate, except in GGUF."""
        count, width, inner = self.experts, self.width, self.mlp_width
        if "0.gate_proj.weight" in scope:
            return [MLPWeights.take(scope / str(i), width, inner, True) for i in range(count)]

        def matrices(name: str, outputs: int, inputs: int) -> list[Weight]:
            if f"{name}.weight" in scope:  # quantized
                return scope.take(f"{name}.weight", count, outputs, inputs).split(count)
            stored = scope.take(name, count, inputs, outputs)
            return [expert.transposed() for expert in stored.split(count)]

        gates, ups = np.arange(2 * inner).reshape(-1, 2).T
        return [
            MLPWeights(
                both.rows(gates),
                both.rows(ups),
                down,
                Weight.of(bias[np.append(gates, ups)]),
                Weight.of(down_bias),
            )
            for both, down, bias, down_bias in zip(
                matrices("gate_up_proj", 2 * inner, width),
                matrices("down_proj", width, inner),
                scope.floats("gate_up_proj_bias", count, 2 * inner),
                scope.floats("down_proj_bias", count, width),
                strict=True,
            )
        ]
