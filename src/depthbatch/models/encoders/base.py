"""An encoder is a backbone, which gives a vector for each token, then pooling, then a head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from depthbatch.backends.interface import Activation, Ops, Value
from depthbatch.core.arrays import Ints
from depthbatch.layers.basic import Linear, Scope
from depthbatch.models.config import Config

Block = Callable[[Ops, Value], Value]
TANH = Activation("tanh")


class Backbone(ABC):
    architectures: ClassVar[list[str]]
    defaults: ClassVar[dict[str, Any]] = {}
    is_decoder: ClassVar[bool] = False

    width: int
    vocabulary: int
    context: int

    @abstractmethod
    def __init__(self, config: Config) -> None:
        """Read the shape, and refuse what is not implemented, before any weight is fetched."""

    @abstractmethod
    def load(self, scope: Scope) -> None: ...

    @abstractmethod
    def classifier(self, scope: Scope) -> Sequence[Block]:
        """The head of a checkpoint for sequence classification with one label."""

    @abstractmethod
    def __call__(self, ops: Ops) -> Value: ...

    def places(self, tokens: Ints, positions: Ints, types: Ints) -> Ints:
        """For `Rows.places`, of whole sequences end to end."""
        return positions


def dense(
    scope: Scope, inputs: int, outputs: int, bias: bool, activation: Activation | None = None
) -> Block:
    linear, one = Linear.load(scope, inputs, outputs, bias, precise=True), scope.vector(1)
    return (lambda ops, x: ops.multiply(linear(ops, x), one, activation)) if activation else linear
