"""Huginn: layers before and after the loop, and a state that is fed the token at every loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from depthbatch.arrays import Floats
from depthbatch.kernels.interface import Attention, Backend, CacheShape, Ops, Value
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.llama import Layer
from depthbatch.models.parts import Norm, load_embedding_and_head, plain_frequencies
from depthbatch.models.weights import Weights

_STATE_DEVIATION, _STATE_CUT = math.sqrt(2 / 5), 3


@dataclass(frozen=True)
class Block(Layer):
    after_attention: Norm
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Value, rotation: Value) -> Value:
        x = self.after_attention(ops, ops.linear(self.attend(ops, x, rotation), self.out, add=x))
        return self.after_mlp(ops, ops.linear(self.expand(ops, x), self.down, add=x))


class Huginn(Model):
    architecture = "RavenForCausalLM"
    exit_criteria = ("latent-diff", "cosine")
    turn_ends = ("<|end_turn|>", "<|end_text|>", "<|begin_text|>")
    has_outer_layers = has_initial_state = can_loop_further = runs_in_bfloat16 = True

    def __init__(self, config: Config) -> None:
        self.width, self.mlp_width = config.count("n_embd"), config.count("intermediate_size")
        self.vocabulary = config.count("padded_vocab_size", config.get("vocab_size"))
        self.context, self.loops = config.count("block_size"), config.count("mean_recurrence")
        self.epsilon = config.number("norm_eps", 1e-6)
        self.tied, self.qk_bias = config.flag("tie_embeddings", True), config.flag("qk_bias", True)
        self.before, self.inside, self.after = (
            config.count(f"n_layers_in_{part}") for part in ("prelude", "recurrent_block", "coda")
        )
        heads = self.query_heads = config.count("n_heads")
        if self.width % (2 * heads):
            config.invalid("n_heads", "such that n_embd splits into heads of an even size")
        # Prelude and coda share the outer plane's slot, which is as large as a loop's.
        layers = max(self.inside, self.before + self.after)
        self.cache = CacheShape(layers, heads, self.width // heads)
        self.frequencies = plain_frequencies(config.number("rope_base"), self.cache.head_size)
        config.unset("bias")
        config.only("num_key_value_heads", heads)
        config.only("injection_type", "linear")
        config.only("block_class_name", "SandwichBlock")
        config.only("mlp_class_name", "GatedMLP")
        config.only("norm_class_name", "RMSNorm_llama")
        config.only("nonlin_name", "SiLU")
        config.only("state_init", "like-init")

    def load(self, weights: Weights, backend: Backend) -> None:
        def blocks(part: str, count: int, first_cache_layer: int) -> list[Block]:
            return [
                self._load_block(weights, backend, f"transformer.{part}.{i}", first_cache_layer + i)
                for i in range(count)
            ]

        self.frequencies = backend.vector(self.frequencies)
        self.prelude_blocks = blocks("prelude", self.before, 0)
        adapter = weights.take("transformer.adapter.weight", self.width, 2 * self.width)
        self.from_state, self.from_token = map(backend.matrix, adapter.chunk(2, dim=1))
        self.core_blocks = blocks("core_block", self.inside, 0)
        self.coda_blocks = blocks("coda", self.after, self.before)
        self.final_norm = self._load_norm(weights, backend, "transformer.ln_f")
        self.embedding, self.unembedding = load_embedding_and_head(
            weights, backend, "transformer.wte.weight", (self.vocabulary, self.width), self.tied
        )

    def prelude(self, ops: Ops) -> Sequence[Value]:
        x = self._run(ops, self.prelude_blocks, ops.embed(self.embedding, math.sqrt(self.width)))
        # The token's half of the adapter is the same at every loop, so it is applied once.
        return [ops.linear(x, self.from_token)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        return [self._run(ops, self.core_blocks, ops.linear(state, self.from_state, add=fed[0]))]

    def coda(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [self._run(ops, self.coda_blocks, self.final_norm(ops, state))]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [ops.linear(self.final_norm(ops, state), self.unembedding)]

    def initial_state(self, position: int) -> Floats:
        """A cut normal that depends on the position alone, so that prefixes can be shared."""
        generator = np.random.RandomState(position)  # unlike Generator, its stream is frozen
        noise = generator.standard_normal(self.width)
        while (wide := np.abs(noise) > _STATE_CUT).any():
            noise[wide] = generator.standard_normal(np.count_nonzero(wide))
        return _STATE_DEVIATION * noise

    def _run(self, ops: Ops, blocks: list[Block], x: Value) -> Value:
        rotation = ops.rotation(self.frequencies)
        for block in blocks:
            x = block(ops, x, rotation)
        return x

    def _load_norm(self, weights: Weights, backend: Backend, name: str) -> Norm:
        return Norm(backend.vector(weights.take(f"{name}.weight", self.width)), self.epsilon)

    def _load_block(self, weights: Weights, backend: Backend, name: str, cache_layer: int) -> Block:
        width, heads, size = self.width, self.cache.heads, self.cache.head_size
        qkv = self._pair_by_halves(weights.take(f"{name}.attn.Wqkv.weight", 3 * width, width))
        bias = None
        if self.qk_bias:
            bias = weights.take(f"{name}.attn.qk_bias", 2, 1, heads, size).flatten()
            bias = self._pair_by_halves(torch.cat([bias, bias.new_zeros(width)]))
        norms = [self._load_norm(weights, backend, f"{name}.norm_{i}") for i in (1, 2, 3, 4)]
        gate, up = weights.take(f"{name}.mlp.fc.weight", 2 * self.mlp_width, width).chunk(2)
        return Block(
            attention_norm=norms[0],
            qkv=backend.matrix(qkv, bias),
            attention=Attention(cache_layer, heads),
            out=backend.matrix(weights.take(f"{name}.attn.proj.weight", width, width)),
            after_attention=norms[1],
            mlp_norm=norms[2],
            gate_up=backend.gated_matrix(gate, up),
            down=backend.matrix(weights.take(f"{name}.mlp.proj.weight", width, self.mlp_width)),
            after_mlp=norms[3],
        )

    def _pair_by_halves(self, qkv: Tensor) -> Tensor:
        """Huginn rotates neighbours. Reordering queries and keys alike changes no score."""
        rotated = torch.arange(2 * self.width).view(-1, self.cache.head_size // 2, 2)
        values = torch.arange(2 * self.width, 3 * self.width)
        return qkv[torch.cat([rotated.transpose(1, 2).flatten(), values])]
