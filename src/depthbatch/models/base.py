"""What every model is: a prelude, a core that runs once a loop, and a coda that ends in a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from depthbatch.backends.interface import CacheShape, Ops, Value
from depthbatch.core.arrays import Floats
from depthbatch.layers.blocks import Scope
from depthbatch.models.config import Config


class Model(ABC):
    architecture: ClassVar[str]
    exit_criteria: ClassVar[tuple[str, ...]] = ()  # the first is the default
    turn_ends: ClassVar[
        tuple[str, ...]
    ] = ()  # tokens that end a chat's reply, beside the declared ones
    has_outer_layers: ClassVar[bool] = False  # whether prelude and coda attend, sharing a plane
    has_initial_state: ClassVar[bool] = False
    can_loop_further: ClassVar[bool] = False  # whether a request may ask for more than `loops`
    runs_in_bfloat16: ClassVar[bool] = False  # even if it is stored wider

    width: int
    vocabulary: int
    context: int
    loops: int = 1
    query_heads: int
    cache: CacheShape

    @abstractmethod
    def __init__(self, config: Config) -> None:
        """Read the shape, and refuse what is not implemented, before any weight is fetched."""

    @abstractmethod
    def load(self, scope: Scope) -> None:
        """Make the blocks. Every tensor of the checkpoint must be taken."""

    @abstractmethod
    def prelude(self, ops: Ops) -> Sequence[Value]:
        """Returns the first state; or, beside an initial state, what every loop is fed."""

    @abstractmethod
    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        """Returns the next state, and then the exit gate's logit if there is a gate."""

    def coda(self, ops: Ops, state: Value) -> Sequence[Value]:
        """The layers after the loop, which every token runs."""
        return [state]

    @abstractmethod
    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        """Returns the logits. Only tokens that are sampled from run it."""

    def initial_state(self, position: int) -> Floats:
        raise NotImplementedError
