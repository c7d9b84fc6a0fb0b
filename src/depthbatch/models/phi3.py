"""Phi-3 and Phi-4: Mistral's layers, with projections that are stored joined."""

from depthbatch.core.groups import KVShape
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.mlp import GatedMLP, MLPWeights
from depthbatch.layers.rope import RopeSpec
from depthbatch.models.config import Config
from depthbatch.models.llama import Block
from depthbatch.models.mistral import Mistral
from depthbatch.models.rope import read_rope, rope_section


class Phi3(Mistral):
    architectures = ["Phi3ForCausalLM"]
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}

    def read_ropes(self, config: Config) -> dict[str, RopeSpec]:
        rope = rope_section(config)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's early names
            rope = rope.updated({"rope_type": "longrope"})
        return dict.fromkeys(self.kinds, read_rope(config, rope, self.shapes[0].head_size, True))

    def qkv(self, scope: Scope, shape: KVShape) -> Linear:
        outputs = self.query_heads * shape.head_size + 2 * shape.width
        return Linear.load(scope / "qkv_proj", self.width, outputs)

    def mlp(self, layer: Scope, index: int) -> Block:
        gate, up = layer.take("mlp.gate_up_proj.weight", 2 * self.mlp_width, self.width).split(2)
        down = layer.take("mlp.down_proj.weight", self.width, self.mlp_width)
        return GatedMLP.of(layer, MLPWeights(gate, up, down), self.activation)
