"""Where blocks load from, and the smallest blocks: norms, linear layers and the embedding.

`load` takes the names that Hugging Face checkpoints usually have. A family with other names makes
a block from its parts. `add` is a residual, which the back ends fuse into the last operation.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from depthbatch.backends.interface import (
    Activation,
    Backend,
    Convolution,
    Gain,
    Matrix,
    Ops,
    Value,
    Vector,
)
from depthbatch.core.arrays import Floats
from depthbatch.core.groups import CacheSpec
from depthbatch.weights.weight import Reader, Weight


@dataclass(frozen=True)
class Scope:
    """The weights under one name prefix, and the back end that takes them over."""

    reader: Reader
    backend: Backend
    cache: CacheSpec = field(default_factory=CacheSpec)
    prefix: str = ""
    looped: bool = True  # whether the blocks here run once a loop

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.reader

    def outside_loop(self) -> Self:
        return replace(self, looped=False)

    def take(self, name: str, *shape: int) -> Weight:
        return self.reader.take(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int) -> Floats:
        """A small tensor, to compute with before it goes to the back end."""
        return self.take(name, *shape).floats().reshape(shape)

    def skip(self, name: str) -> None:
        """Pass over the tensors under a name, which the publisher stores but never reads."""
        self.reader.skip(f"{self.prefix}{name}.")

    def vector(self, values: Floats | float) -> Vector:
        return self.backend.vector(Weight.of(np.array(values, np.float32, ndmin=1)))

    def convolution(self, weights: Floats, activation: Activation | None = None) -> Convolution:
        """Of `weights` as [tap, channel], the oldest first. It takes room in the state."""
        layer = Convolution(weights.shape[1], len(weights), self.vector(weights), activation)
        return replace(layer, state_offset=self.cache.add_state(layer.state_floats))


@dataclass(frozen=True)
class RMSNorm:
    weight: Vector
    epsilon: float

    @classmethod
    def load(
        cls, scope: Scope, width: int, epsilon: float, offset: float = 0, gain: float = 1
    ) -> Self:
        """Some families store the weight less an `offset` of one."""
        weight = scope.floats("weight", width)
        return cls(scope.vector((weight + offset if offset else weight) * gain), epsilon)

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.norm(x, self.weight, self.epsilon, add)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix

    @classmethod
    def load(
        cls,
        scope: Scope,
        inputs: int,
        outputs: int,
        bias: bool = False,
        gain: Gain = None,
        precise: bool = False,
    ) -> Self:
        weight = scope.take("weight", outputs, inputs)
        biases = scope.take("bias", outputs) if bias else None
        return cls(scope.backend.matrix(weight, biases, gain, precise))

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.linear(x, self.matrix, add)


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
