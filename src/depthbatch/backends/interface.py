"""What a back end offers. Models are written against `Ops`; a runner drives a `Backend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.weights.weight import Weight

# A back end chooses the form of these, and a model only hands them on.
Value = Any  # activations, a vector for each row of the batch
Matrix = Any  # has `nbytes`
Vector = Any


class Rows(NamedTuple):
    """A batch. Rows of one plane are adjacent, in order of position."""

    tokens: Ints
    positions: Ints
    planes: Ints  # the line of the slot table that each row reads and writes


@dataclass(frozen=True)
class CacheShape:
    """What one slot holds: a key and a value for each of these layers and heads."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Key heads and head size are those of the cache."""

    cache_layer: int
    query_heads: int
    window: int | None = None  # how many positions a row sees, itself included
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    epsilon: float = 0.0


class Ops(Protocol):
    """The operations of a stage. No row's result depends on another request's rows."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        """The table's row for each token, times `scale`."""

    def rotation(self, frequencies: Vector) -> Value:
        """Cosines, then sines, of each row's position times the frequencies."""

    def norm(self, x: Value, weight: Vector, epsilon: float, add: Value | None = None) -> Value:
        """`RMSNorm(x) + add`."""

    def linear(self, x: Value, matrix: Matrix, add: Value | None = None) -> Value:
        """`matrix(x) + add`, where a gated matrix gives `silu(gate(x)) * up(x)`."""

    def attention(self, qkv: Value, rotation: Value, layer: Attention) -> Value:
        """Rotate queries and keys by halves, store keys and values, and attend. Consumes `qkv`."""


class Stage(Protocol):
    """It runs on arrays of its own, which the runner fills in place."""

    columns: Ints  # [field of `Rows`, row], as int64
    inputs: Sequence[Floats]

    def run(self, count: int) -> Sequence[Floats]:
        """Run the first rows. The results may have more, and last until this stage runs again."""

    def __call__(self, rows: Rows, *inputs: Floats) -> Sequence[Floats]:
        """Copy a batch in, and run it."""
        count = len(rows.positions)
        self.columns[:, :count] = rows
        for buffer, value in zip(self.inputs, inputs, strict=True):
            buffer[:count] = value
        return [result[:count] for result in self.run(count)]


class Backend(Protocol):
    """Takes over a model's weights."""

    def matrix(self, weight: Weight, bias: Weight | None = None) -> Matrix:
        """Take over a weight of shape [outputs, inputs]."""

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix: ...

    def vector(self, weight: Weight) -> Vector: ...

    def slot_bytes(self, shape: CacheShape) -> int: ...


class HostBackend(Backend, Protocol):
    """One whose stages take and return host arrays. A GPU's are in `runner/device/`."""

    def allocate_cache(self, shape: CacheShape, slots: int, table: Ints) -> None:
        """Make the cache. `table[plane, position]` is a slot, as int32; the runner writes it."""

    def compile(
        self, stage: Callable[..., Sequence[Value]], input_widths: Sequence[int], max_rows: int
    ) -> Stage:
        """Prepare `stage(ops, *inputs)` to be run many times, on the cache made last."""

    def sample(self, logits: Floats, table: SamplingTable, seats: Ints, positions: Ints) -> Samples:
        """Draw the token at each position of each seat, from the first rows of `logits`."""
