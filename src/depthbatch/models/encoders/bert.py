"""BERT, and the families that differ from it in names and positions: RoBERTa, XLM-R and MPNet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from depthbatch.backends.interface import (
    GELU_TANH,
    SILU,
    Activation,
    Ops,
    PackedAttention,
    Value,
    Vector,
)
from depthbatch.core.arrays import Floats, Ints
from depthbatch.layers.attention import joined, projections
from depthbatch.layers.basic import Linear, Scope
from depthbatch.models.config import Config
from depthbatch.models.encoders.base import TANH, Backbone, Block, dense

_ACTIVATIONS = {"gelu": Activation("gelu"), "relu": Activation("relu"), "silu": SILU}
_ACTIVATIONS |= {"swish": SILU, "gelu_new": GELU_TANH, "gelu_pytorch_tanh": GELU_TANH}


def _architectures(name: str) -> list[str]:
    heads = "Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification"
    return [name + head for head in heads]


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    epsilon: float

    @classmethod
    def load(cls, scope: Scope, width: int, epsilon: float) -> Self:
        names = ("gamma", "beta") if "gamma" in scope else ("weight", "bias")
        weight, bias = (scope.vector(scope.floats(name, width)) for name in names)
        return cls(weight, bias, epsilon)

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)


class _Layer:
    def __init__(self, scope: Scope, model: "Bert", attention: PackedAttention) -> None:
        width, inner, (*qkv, out, norm) = model.width, model.mlp_width, model.attention_names
        own = scope / "attention"
        self.qkv = joined(scope, *projections(own, width, dict.fromkeys(qkv, width), bias=True))
        self.attention, self.activation = attention, model.activation
        self.out = Linear.load(own / out, width, width, bias=True)
        self.attention_norm = LayerNorm.load(own / norm, width, model.epsilon)
        self.up = Linear.load(scope / "intermediate.dense", width, inner, bias=True).matrix
        self.down = Linear.load(scope / "output.dense", inner, width, bias=True).matrix
        self.mlp_norm = LayerNorm.load(scope / "output.LayerNorm", width, model.epsilon)

    def __call__(self, ops: Ops, x: Value) -> Value:
        attended = ops.packed_attention(self.qkv(ops, x), None, self.attention)
        x = self.attention_norm(ops, self.out(ops, attended, add=x))
        return self.mlp_norm(ops, ops.feed_forward(x, self.up, self.activation, self.down, add=x))


class Bert(Backbone):
    architectures = _architectures("Bert")
    defaults = {"type_vocab_size": 2}
    prefix: ClassVar[str] = "bert"  # of its tensors, in a checkpoint that has a head too
    attention_names: ClassVar[tuple[str, ...]] = (
        *("self.query", "self.key", "self.value"),
        *("output.dense", "output.LayerNorm"),
    )

    def __init__(self, config: Config) -> None:
        config.only("position_embedding_type", "absolute")
        config.only("hidden_act", *_ACTIVATIONS)
        config.unset("is_decoder", "add_cross_attention", "pruned_heads", "is_causal")
        self.width, self.depth = config.count("hidden_size"), config.count("num_hidden_layers")
        self.mlp_width, self.heads = map(config.count, ("intermediate_size", "num_attention_heads"))
        if self.width % self.heads:
            config.invalid("num_attention_heads", "a divisor of hidden_size")
        self.vocabulary = config.count("vocab_size")
        self.context = self.positions = config.count("max_position_embeddings")
        self.types = config.count("type_vocab_size", 0, least=0)
        self.epsilon = config.number("layer_norm_eps", 1e-12)
        self.activation = _ACTIVATIONS[config.get("hidden_act", "gelu")]

    def load(self, scope: Scope) -> None:
        body = self._body(scope)
        own = body / "embeddings"
        words = own.take("word_embeddings.weight", self.vocabulary, self.width)
        self.words = scope.backend.matrix(words)
        places = own.floats("position_embeddings.weight", self.positions, self.width)
        if self.types:  # a place is a position in a type of text
            types = own.floats("token_type_embeddings.weight", self.types, self.width)
            places = (types[:2, None] + places).reshape(-1, self.width)
        self.place_table = scope.vector(places)
        self.norm = LayerNorm.load(own / "LayerNorm", self.width, self.epsilon)
        biases = self.score_biases(body)
        attention = PackedAttention(
            self.heads,
            self.heads,
            self.width // self.heads,
            biases=None if biases is None else scope.vector(biases),
        )
        layers = (body / f"encoder.layer.{index}" for index in range(self.depth))
        self.layers = [_Layer(layer, self, attention) for layer in layers]
        for counter in ("position_ids", "token_type_ids"):
            scope.reader.skip(own.prefix + counter)
        body.skip("pooler")
        for head_of_training in ("cls", "lm_head"):
            scope.skip(head_of_training)

    def _body(self, scope: Scope) -> Scope:
        has_prefix = "embeddings.word_embeddings.weight" in scope / self.prefix
        return scope / self.prefix if has_prefix else scope

    def score_biases(self, scope: Scope) -> Floats | None:
        return None

    def classifier(self, scope: Scope) -> Sequence[Block]:
        pooler = dense(self._body(scope) / "pooler.dense", self.width, self.width, True, TANH)
        return pooler, dense(scope / "classifier", self.width, 1, True)

    def __call__(self, ops: Ops) -> Value:
        x = self.norm(ops, ops.add_places(ops.embed(self.words), self.place_table))
        for layer in self.layers:
            x = layer(ops, x)
        return x

    def places(self, tokens: Ints, positions: Ints, types: Ints) -> Ints:
        return positions + types * self.positions if self.types > 1 else positions


class Roberta(Bert):
    architectures = _architectures("Roberta")
    defaults = {"type_vocab_size": 2, "pad_token_id": 1}
    prefix = "roberta"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.padding = config.count("pad_token_id", least=0)
        self.context -= self.padding + 1

    def classifier(self, scope: Scope) -> Sequence[Block]:
        inner = dense(scope / "classifier.dense", self.width, self.width, True, TANH)
        return inner, dense(scope / "classifier.out_proj", self.width, 1, True)

    def places(self, tokens: Ints, positions: Ints, types: Ints) -> Ints:
        """Positions count on from the padding token's id, and pass over that token."""
        is_real = tokens != self.padding
        counts = np.cumsum(is_real)
        counts -= (counts - is_real)[np.arange(len(tokens)) - positions]
        places: Ints = self.padding + counts * is_real
        return places


class XlmRoberta(Roberta):
    architectures = _architectures("XLMRoberta")


class MPNet(Roberta):
    architectures = _architectures("MPNet")
    defaults = {"pad_token_id": 1}
    prefix = "mpnet"
    attention_names = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"

    def __init__(self, config: Config) -> None:
        config.only("relative_attention_num_buckets", 32)
        config.only("pad_token_id", 1)
        super().__init__(config)
        self.types = 0

    def score_biases(self, scope: Scope) -> Floats:
        """Each direction has 16 buckets: 8 single distances, then two for each doubling."""
        table = scope.floats("encoder.relative_attention_bias.weight", 32, self.heads)
        distances = np.arange(-self.context, self.context + 1)
        starts = np.r_[1:8, 8 * 2 ** (np.arange(8) / 2)]
        buckets = np.searchsorted(starts, abs(distances), "right") + 16 * (distances > 0)
        biases: Floats = np.ascontiguousarray(table[buckets].T)
        return biases
