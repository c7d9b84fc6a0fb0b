"""Ouro: Llama's layers with a norm on each branch, looped, with a learned exit gate."""

from collections.abc import Sequence
from dataclasses import dataclass

from depthbatch.kernels.interface import Backend, Ops, Value
from depthbatch.models.config import Config
from depthbatch.models.llama import Layer, Llama
from depthbatch.models.parts import Norm
from depthbatch.models.weights import Weights


@dataclass(frozen=True)
class SandwichLayer(Layer):
    after_attention: Norm
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Value, rotation: Value) -> Value:
        x = self.after_attention(ops, ops.linear(self.attend(ops, x, rotation), self.out), add=x)
        return self.after_mlp(ops, ops.linear(self.expand(ops, x), self.down), add=x)


class Ouro(Llama):
    architecture = "OuroForCausalLM"
    exit_criteria = ("gate-cdf",)
    turn_ends = ("<|endoftext|>", "<|im_end|>")  # some revisions declare only the first

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.loops = config.count("total_ut_steps")
        config.only("early_exit_step")
        if config.number("early_exit_threshold", 1) < 1:
            # The publisher reads an early loop out but runs them all, which no real exit equals.
            config.refuse("early_exit_threshold", ": set it to 1.0, and use --exit-threshold")

    def load(self, weights: Weights, backend: Backend) -> None:
        super().load(weights, backend)
        self.gate = backend.matrix(
            weights.take("model.early_exit_gate.weight", 1, self.width),
            weights.take("model.early_exit_gate.bias", 1),
        )

    def load_layer(self, weights: Weights, backend: Backend, index: int) -> Layer:
        name = f"model.layers.{index}"
        return SandwichLayer(
            **vars(super().load_layer(weights, backend, index)),
            after_attention=self.load_norm(weights, backend, f"{name}.input_layernorm_2"),
            after_mlp=self.load_norm(weights, backend, f"{name}.post_attention_layernorm_2"),
        )

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        state = self.final_norm(ops, *super().core(ops, state))
        return [state, ops.linear(state, self.gate)]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [ops.linear(state, self.unembedding)]
