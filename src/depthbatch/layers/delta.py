"""Gated DeltaNet: attention's stand-in, which keeps one state for a sequence and no keys."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from depthbatch.backends.interface import SILU, Convolution, DeltaRule, Ops, Value
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.rope import Angles
from depthbatch.weights.weight import concat


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True)
class GatedDeltaNet:
    qkv: Linear
    convolution: Convolution
    gates: Linear
    z: Linear
    rule: DeltaRule
    out: Linear

    @classmethod
    def load(cls, scope: Scope, width: int, shape: DeltaShape, epsilon: float) -> Self:
        heads, inner = shape.value_heads, shape.value_heads * shape.value_size
        channels = 2 * shape.key_heads * shape.key_size + inner
        taps = scope.floats("conv1d.weight", channels, 1, shape.taps)[:, 0].T
        rule = DeltaRule(
            *shape[:-1],
            decay_rates=scope.vector(-np.exp(scope.floats("A_log", heads))),
            decay_biases=scope.vector(scope.floats("dt_bias", heads)),
            norm=scope.vector(scope.floats("norm.weight", shape.value_size)),
            epsilon=epsilon,
        )
        offset = scope.cache.add_state(heads * rule.matrix_floats)
        gates = concat(*(scope.take(f"in_proj_{name}.weight", heads, width) for name in "ba"))
        return cls(
            Linear.load(scope / "in_proj_qkv", width, channels),
            scope.convolution(taps, SILU),
            Linear(scope.backend.matrix(gates, precise=True)),
            Linear.load(scope / "in_proj_z", width, inner),
            replace(rule, state_offset=offset),
            Linear.load(scope / "out_proj", inner, width),
        )

    def __call__(self, ops: Ops, x: Value, angles: Angles, add: Value | None = None) -> Value:
        qkv = ops.convolve(self.qkv(ops, x), self.convolution)
        y = ops.delta_rule(qkv, self.gates(ops, x), self.z(ops, x), self.rule)
        return self.out(ops, y, add)
