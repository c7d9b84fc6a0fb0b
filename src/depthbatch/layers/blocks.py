"""Norms, linear layers, the MLP, attention and the embedding.

`load` takes the names that Hugging Face checkpoints usually have. A family with other names makes
a block from its parts. `add` is a residual, which the back ends fuse into the last operation.
"""

from dataclasses import dataclass, replace
from typing import Self

from depthbatch.backends.interface import Attention, Backend, CacheShape, Matrix, Ops, Value, Vector
from depthbatch.weights.weight import Reader, Weight, concat


@dataclass(frozen=True)
class Scope:
    """The weights under one name prefix, and the back end that takes them over."""

    reader: Reader
    backend: Backend
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.reader

    def take(self, name: str, *shape: int) -> Weight:
        return self.reader.take(self.prefix + name, *shape)


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    epsilon: float

    @classmethod
    def load(cls, scope: Scope, width: int, epsilon: float) -> Self:
        return cls(scope.backend.vector(scope.take("weight", width)), epsilon)

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.norm(x, self.weight, self.epsilon, add)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix

    @classmethod
    def load(cls, scope: Scope, inputs: int, outputs: int, bias: bool = False) -> Self:
        weight = scope.take("weight", outputs, inputs)
        return cls(scope.backend.matrix(weight, scope.take("bias", outputs) if bias else None))

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.linear(x, self.matrix, add)


@dataclass(frozen=True)
class GatedMLP:
    """`down(silu(gate(x)) * up(x))`."""

    gate_up: Linear
    down: Linear

    @classmethod
    def load(cls, scope: Scope, width: int, inner: int) -> Self:
        gate, up = (scope.take(f"{name}_proj.weight", inner, width) for name in ("gate", "up"))
        gate_up = Linear(scope.backend.gated_matrix(gate, up))
        return cls(gate_up, Linear.load(scope / "down_proj", inner, width))

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return self.down(ops, self.gate_up(ops, x), add)


@dataclass(frozen=True)
class SelfAttention:
    """Causal grouped-query attention, with RoPE."""

    qkv: Linear
    attention: Attention
    out: Linear

    @classmethod
    def load(
        cls,
        scope: Scope,
        width: int,
        cache: CacheShape,
        attention: Attention,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
    ) -> Self:
        size, backend = cache.head_size, scope.backend
        heads = {"q": attention.query_heads, "k": cache.heads, "v": cache.heads}

        def joined(part: str, *inputs: int) -> Weight:
            return concat(
                *(scope.take(f"{x}_proj.{part}", heads[x] * size, *inputs) for x in "qkv")
            )

        if qk_norm:
            query, key = (backend.vector(scope.take(f"{x}_norm.weight", size)) for x in "qk")
            attention = replace(attention, query_norm=query, key_norm=key)
        qkv = Linear(backend.matrix(joined("weight", width), joined("bias") if qkv_bias else None))
        out = Linear.load(scope / "o_proj", heads["q"] * size, width, out_bias)
        return cls(qkv, attention, out)

    def __call__(self, ops: Ops, x: Value, rotation: Value, add: Value | None = None) -> Value:
        return self.out(ops, ops.attention(self.qkv(ops, x), rotation, self.attention), add)


@dataclass(frozen=True)
class Embedding:
    """From tokens to vectors, and back to logits."""

    table: Matrix
    lm_head: Linear

    @classmethod
    def load(cls, scope: Scope, head: Scope, vocabulary: int, width: int, tied: bool) -> Self:
        """A tied head may be stored too. It is then used only if it differs."""
        weight = scope.take("weight", vocabulary, width)
        table = scope.backend.matrix(weight)
        if tied and ("weight" not in head or head.take("weight", *weight.shape).equals(weight)):
            return cls(table, Linear(table))
        return cls(table, Linear.load(head, width, vocabulary))

    def __call__(self, ops: Ops, scale: float = 1.0) -> Value:
        return ops.embed(self.table, scale)
