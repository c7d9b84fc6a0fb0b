"""What every model is: a prelude, a core that runs once a loop, and a coda that ends in a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from depthbatch.backends.interface import Backend, Ops, Value
from depthbatch.core.arrays import Floats
from depthbatch.core.groups import CacheSpec
from depthbatch.layers.basic import Scope
from depthbatch.models.config import Config
from depthbatch.weights.weight import Reader


class Model(ABC):
    architectures: ClassVar[list[str]]  # what config.json may name; the first is the usual
    defaults: ClassVar[dict[str, Any]] = {}  # the publisher's, for keys that a config leaves out
    exit_criteria: ClassVar[tuple[str, ...]] = ()  # the first is the default
    # Tokens that end a chat's reply, beside the declared ones.
    turn_ends: ClassVar[tuple[str, ...]] = ()
    has_initial_state: ClassVar[bool] = False  # which takes the place of the prelude's first vector
    # If not 0, a request may ask for more than `loops`: this many, or what the operator allows.
    usual_max_depth: ClassVar[int] = 0
    runs_in_bfloat16: ClassVar[bool] = False  # even if it is stored wider

    width: int
    vocabulary: int
    context: int
    loops: int = 1
    carried: int = 1  # vectors that go into each loop: the state, and what it is fed
    recurring: int = 1  # how many of those are the state, which each loop makes anew
    keeps_last_loop: bool = False  # see `Layout`
    experts = top_k = 0
    short_context: int | None = None  # see `RopeSpec`
    cache: CacheSpec  # once it is loaded

    def load_from(self, reader: Reader, backend: Backend) -> None:
        self.cache = CacheSpec()
        self.load(Scope(reader, backend, self.cache))

    def read_experts(self, config: Config, count_key: str, top_key: str) -> None:
        self.experts, self.top_k = config.count(count_key), config.count(top_key)
        if self.top_k > self.experts:
            config.invalid(top_key, f"at most {count_key}")

    @abstractmethod
    def __init__(self, config: Config) -> None:
        """Read the shape, and refuse what is not implemented, before any weight is fetched."""

    @abstractmethod
    def load(self, scope: Scope) -> None:
        """Make the blocks. Every tensor of the checkpoint must be taken."""

    @abstractmethod
    def prelude(self, ops: Ops) -> Sequence[Value]:
        """Returns the first state, unless there is an initial one, and what every loop is fed."""

    @abstractmethod
    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        """Returns the next state, and then the exit gate's logit if there is a gate."""

    def coda(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        """The layers after the loop, which every token runs."""
        return [state]

    @abstractmethod
    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        """Returns the logits. Only tokens that are sampled from run it."""

    def initial_state(self, position: int) -> Floats:
        raise NotImplementedError
