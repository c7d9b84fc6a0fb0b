"""Causal grouped-query attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

from depthbatch.backends.interface import SIGMOID, Attention, Ops, Value
from depthbatch.core.groups import KVShape
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.rope import Angles, Rope
from depthbatch.weights.weight import Weight, concat


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    attention: Attention
    rope: Rope | None
    out: Linear
    gate: Linear | None = None  # its sigmoid multiplies what was attended to

    @classmethod
    def of(
        cls,
        scope: Scope,
        shape: KVShape,
        query_heads: int,
        qkv: Linear,
        rope: Rope | None,
        out: Linear,
        **details: Any,
    ) -> Self:
        """Takes a layer of the cache. `details` are the other fields of `Attention`."""
        layer = scope.cache.add_layer(shape._replace(looped=scope.looped), query_heads)
        return cls(qkv, Attention(layer, query_heads, **details), rope, out)

    def with_gate(self, gate: Linear) -> Self:
        return replace(self, gate=gate)

    def attend(self, ops: Ops, x: Value, angles: Angles) -> Value:
        """All but the last projection."""
        y = ops.attention(self.qkv(ops, x), angles[self.rope], self.attention)
        return ops.multiply(self.gate(ops, x), y, SIGMOID) if self.gate else y

    def __call__(self, ops: Ops, x: Value, angles: Angles, add: Value | None = None) -> Value:
        return self.out(ops, self.attend(ops, x, angles), add)


def projections(
    scope: Scope, width: int, outputs: dict[str, int], bias: bool = False
) -> tuple[list[Weight], list[Weight]]:
    """The weights of some linear layers, by name, and their biases if they have any."""
    weights = [scope.take(f"{name}.weight", count, width) for name, count in outputs.items()]
    return weights, [scope.take(f"{name}.bias", count) for name, count in outputs.items() if bias]


def joined(scope: Scope, weights: list[Weight], biases: list[Weight]) -> Linear:
    """One product in place of several that take the same input."""
    return Linear(scope.backend.matrix(concat(*weights), concat(*biases) if biases else None))
