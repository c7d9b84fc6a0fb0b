"""Nanbeige4.2: Llama's layers, looped a fixed number of times."""

from collections.abc import Sequence

from depthbatch.backends.interface import Ops, Value
from depthbatch.models.config import Config
from depthbatch.models.llama import Llama


class Nanbeige(Llama):
    architectures = ["NanbeigeForCausalLM"]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.unset(
            "enable_double_loop_split",
            "loop_share_kv",
            "enable_hyper_connection",
            "enable_mhc",
            "enable_depth_attention",
            "qk_layernorm",
            "emb_neighbor_num",
        )
        if not isinstance(loss_weights := config.get("loop_loss_weights", []), list):
            config.invalid("loop_loss_weights", "a list")
        self.loops = len(loss_weights) + 1 if loss_weights else config.count("num_loops", 1)
        self.norms_each_loop = not config.flag("skip_loop_final_norm")

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        [state] = super().core(ops, state)
        return [self.final_norm(ops, state) if self.norms_each_loop else state]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        state = state if self.norms_each_loop else self.final_norm(ops, state)
        return [self.embedding.lm_head(ops, state)]
