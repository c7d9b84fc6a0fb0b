"""Ouro: Llama's layers with a norm on each branch, looped, with a learned exit gate."""

from collections.abc import Sequence

from depthbatch.backends.interface import Ops, Value
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.rope import Angles
from depthbatch.models.config import Config
from depthbatch.models.llama import DecoderLayer, Llama


class SandwichLayer(DecoderLayer):
    def __init__(self, scope: Scope, model: Llama, index: int) -> None:
        super().__init__(scope, model, index)
        self.after_attention = model.norm(scope / "input_layernorm_2")
        self.after_mlp = model.norm(scope / "post_attention_layernorm_2")

    def __call__(self, ops: Ops, x: Value, angles: Angles) -> Value:
        attended = self.attention(ops, self.attention_norm(ops, x), angles)
        x = self.after_attention(ops, attended, add=x)
        return self.after_mlp(ops, self.mlp(ops, self.mlp_norm(ops, x)), add=x)


class Ouro(Llama):
    architectures = ["OuroForCausalLM"]
    layer_class = SandwichLayer
    exit_criteria = ("gate-cdf",)
    turn_ends = ("<|endoftext|>", "<|im_end|>")  # some revisions declare only the first

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.loops = config.count("total_ut_steps")
        config.unset("mlp_bias")
        config.only("early_exit_step")
        if config.number("early_exit_threshold", 1) < 1:
            # The publisher reads an early loop out but runs them all, which no real exit equals.
            config.refuse("early_exit_threshold", ": set it to 1.0, and use --exit-threshold")

    def load(self, scope: Scope) -> None:
        super().load(scope)
        self.exit_gate = Linear.load(scope / "model.early_exit_gate", self.width, 1, bias=True)

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        state = self.final_norm(ops, *super().core(ops, state))
        return [state, self.exit_gate(ops, state)]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [self.embedding.lm_head(ops, state)]
