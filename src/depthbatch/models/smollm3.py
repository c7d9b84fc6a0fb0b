"""SmolLM3: Llama, with no rotation in some layers."""

from dataclasses import replace

from depthbatch.layers.basic import Scope
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, SLIDING, Block, Llama


class SmolLM3(Llama):
    architectures = ["SmolLM3ForCausalLM"]
    defaults = {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4}

    def read_kinds(self, config: Config) -> list[str]:
        every = config.count("no_rope_layer_interval", 4)
        usual = [int((index + 1) % every > 0) for index in range(self.depth)]
        self.rotates = config.each_layer("no_rope_layers", usual, 0, 1)  # despite its name
        windowed = SLIDING if config.flag("use_sliding_window") else FULL
        usual_kinds = [FULL if rotates else windowed for rotates in self.rotates]
        return config.each_layer("layer_types", usual_kinds, FULL, SLIDING)

    def attention(self, layer: Scope, index: int) -> Block:
        scope = layer / "self_attn"
        block = self.attention_around(scope, index, self.qkv(scope, self.shapes[index]))
        return block if self.rotates[index] else replace(block, rope=None)
