"""The gated MLP, and the mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from depthbatch.backends.interface import (
    SILU,
    Activation,
    Experts,
    Gain,
    Matrix,
    Ops,
    Value,
    Vector,
)
from depthbatch.layers.basic import Linear, Scope
from depthbatch.weights.weight import Weight, concat

_NAMES = "gate_proj", "up_proj", "down_proj"


class MLPWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight
    gate_up_bias: Weight | None = None
    down_bias: Weight | None = None

    @classmethod
    def take(
        cls, scope: Scope, width: int, inner: int, bias: bool = False, names: Sequence[str] = _NAMES
    ) -> "MLPWeights":
        gate, up, down = (scope / name for name in names)
        return cls(
            gate.take("weight", inner, width),
            up.take("weight", inner, width),
            down.take("weight", width, inner),
            concat(gate.take("bias", inner), up.take("bias", inner)) if bias else None,
            down.take("bias", width) if bias else None,
        )

    def gate_up(self, scope: Scope, activation: Activation, gain: Gain = None) -> Matrix:
        return scope.backend.gated_matrix(self.gate, self.up, activation, self.gate_up_bias, gain)


@dataclass(frozen=True)
class GatedMLP:
    """`down(activation(gate(x)) * up(x)) * gain`."""

    gate_up: Linear
    down: Linear

    @classmethod
    def of(
        cls, scope: Scope, weights: MLPWeights, activation: Activation = SILU, gain: Gain = None
    ) -> Self:
        gate_up = Linear(weights.gate_up(scope, activation))
        return cls(gate_up, Linear(scope.backend.matrix(weights.down, weights.down_bias, gain)))

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return self.down(ops, self.gate_up(ops, x), add)


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Linear
    experts: Experts

    @classmethod
    def of(
        cls,
        scope: Scope,
        router: Linear,
        experts: Sequence[MLPWeights],
        top_k: int,
        activation: Activation = SILU,
        gains: Sequence[Gain] | None = None,
        renormalize: bool = True,
        choice_bias: Vector | None = None,
    ) -> Self:
        backend = scope.backend
        gate_up = backend.stack([expert.gate_up(scope, activation) for expert in experts])
        downs = zip(experts, gains or [None] * len(experts), strict=True)
        down = backend.stack([backend.matrix(e.down, e.down_bias, gain) for e, gain in downs])
        return cls(router, Experts(gate_up, down, top_k, renormalize, choice_bias))

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.experts(x, self.router(ops, x), self.experts, add)


def take_experts(scope: Scope, count: int, width: int, inner: int) -> list[MLPWeights]:
    """Checkpoints hold a tensor for each expert, under one of two sets of names, or one for all."""
    if "gate_up_proj" in scope:
        gate_up = scope.take("gate_up_proj", count, 2 * inner, width)
        return split_experts(gate_up, scope.take("down_proj", count, width, inner), count)
    names = ("w1", "w3", "w2") if "0.w1.weight" in scope else _NAMES
    return [MLPWeights.take(scope / str(i), width, inner, names=names) for i in range(count)]


def split_experts(gate_up: Weight, down: Weight, count: int) -> list[MLPWeights]:
    halves = gate_up.split(2 * count)
    return list(map(MLPWeights, halves[::2], halves[1::2], down.split(count)))
