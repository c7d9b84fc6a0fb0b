"""Huginn: layers before and after the loop, and a state that is fed the token at every loop."""

import math
from collections.abc import Sequence

import numpy as np

from depthbatch.backends.interface import Ops, Value
from depthbatch.core.arrays import Floats
from depthbatch.core.groups import KVShape
from depthbatch.layers.attention import SelfAttention
from depthbatch.layers.basic import Embedding, Linear, RMSNorm, Scope
from depthbatch.layers.mlp import GatedMLP, MLPWeights
from depthbatch.layers.rope import Angles, Rope, RopeSpec, plain_frequencies, run_layers
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.weights.weight import Weight

_STATE_DEVIATION, _STATE_CUT = math.sqrt(2 / 5), 3


class SandwichBlock:
    def __init__(self, scope: Scope, model: "Huginn") -> None:
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (
            RMSNorm.load(scope / f"norm_{i}", model.width, model.epsilon) for i in (1, 2, 3, 4)
        )
        self.attention = _attention(scope / "attn", model)
        gate, up = scope.take("mlp.fc.weight", 2 * model.mlp_width, model.width).split(2)
        down = scope.take("mlp.proj.weight", model.width, model.mlp_width)
        self.mlp = GatedMLP.of(scope, MLPWeights(gate, up, down))

    def __call__(self, ops: Ops, x: Value, angles: Angles) -> Value:
        x = self.norm_2(ops, self.attention(ops, self.norm_1(ops, x), angles, add=x))
        return self.norm_4(ops, self.mlp(ops, self.norm_3(ops, x), add=x))


class Huginn(Model):
    architectures = ["RavenForCausalLM"]
    exit_criteria = ("latent-diff", "cosine")
    turn_ends = ("<|end_turn|>", "<|end_text|>", "<|begin_text|>")
    carried = 2
    has_initial_state = runs_in_bfloat16 = True
    usual_max_depth = 1

    def __init__(self, config: Config) -> None:
        self.width, self.mlp_width = config.count("n_embd"), config.count("intermediate_size")
        self.vocabulary = config.count("padded_vocab_size", config.get("vocab_size"))
        self.context, self.loops = config.count("block_size"), config.count("mean_recurrence")
        self.epsilon = config.number("norm_eps", 1e-6)
        self.tied, self.qk_bias = config.flag("tie_embeddings", True), config.flag("qk_bias", True)
        self.before, self.inside, self.after = (
            config.count(f"n_layers_in_{part}") for part in ("prelude", "recurrent_block", "coda")
        )
        heads = config.count("n_heads")
        if self.width % (2 * heads):
            config.invalid("n_heads", "such that n_embd splits into heads of an even size")
        self.shape = KVShape(heads, self.width // heads)
        self.frequencies = plain_frequencies(config.number("rope_base"), self.shape.head_size)
        config.unset("bias")
        config.only("num_key_value_heads", heads)
        config.only("injection_type", "linear")
        config.only("block_class_name", "SandwichBlock")
        config.only("mlp_class_name", "GatedMLP")
        config.only("norm_class_name", "RMSNorm_llama")
        config.only("nonlin_name", "SiLU")
        config.only("state_init", "like-init")

    def load(self, scope: Scope) -> None:
        body, backend, width = scope / "transformer", scope.backend, self.width

        def blocks(part: Scope, count: int) -> list[SandwichBlock]:
            return [SandwichBlock(part / str(i), self) for i in range(count)]

        self.rope = Rope(scope, RopeSpec(self.frequencies))
        self.prelude_blocks = blocks(body.outside_loop() / "prelude", self.before)
        adapter = body.take("adapter.weight", width, 2 * width)
        self.from_state = Linear(backend.matrix(adapter.columns(0, width)))
        self.from_token = Linear(backend.matrix(adapter.columns(width, 2 * width)))
        self.core_blocks = blocks(body / "core_block", self.inside)
        self.coda_blocks = blocks(body.outside_loop() / "coda", self.after)
        self.final_norm = RMSNorm.load(body / "ln_f", width, self.epsilon)
        self.embedding = Embedding.load(
            body / "wte", scope / "lm_head", self.vocabulary, width, self.tied
        )

    def prelude(self, ops: Ops) -> Sequence[Value]:
        x = run_layers(ops, self.prelude_blocks, self.embedding(ops, math.sqrt(self.width)))
        # The token's half of the adapter is the same at every loop, so it is applied once.
        return [self.from_token(ops, x)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        return [run_layers(ops, self.core_blocks, self.from_state(ops, state, add=fed[0]))]

    def coda(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        return [run_layers(ops, self.coda_blocks, self.final_norm(ops, state))]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [self.embedding.lm_head(ops, self.final_norm(ops, state))]

    def initial_state(self, position: int) -> Floats:
        """A cut normal that depends on the position alone, so that prefixes can be shared."""
        generator = np.random.RandomState(position)  # unlike Generator, its stream is frozen
        noise = generator.standard_normal(self.width)
        while (wide := np.abs(noise) > _STATE_CUT).any():
            noise[wide] = generator.standard_normal(np.count_nonzero(wide))
        return _STATE_DEVIATION * noise


def _attention(scope: Scope, model: Huginn) -> SelfAttention:
    width, heads, size = model.width, model.shape.heads, model.shape.head_size
    # Huginn rotates neighbours, and we halves. Reordering queries and keys alike changes no score.
    halves = np.arange(2 * width).reshape(-1, size // 2, 2).transpose(0, 2, 1)
    order = np.append(halves, np.arange(2 * width, 3 * width))
    weight, bias = scope.take("Wqkv.weight", 3 * width, width).rows(order), None
    if model.qk_bias:
        stored = scope.take("qk_bias", 2, 1, heads, size).floats()
        bias = Weight.of(np.append(stored, np.zeros(width, np.float32))[order])
    qkv = Linear(scope.backend.matrix(weight, bias))
    out = Linear.load(scope / "proj", width, width)
    return SelfAttention.of(scope, model.shape, heads, qkv, model.rope, out)
