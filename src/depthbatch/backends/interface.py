"""What a back end offers. Models are written against `Ops`; a runner drives a `Backend`."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from depthbatch.core.arrays import Floats, Ints, round_up
from depthbatch.core.errors import ConfigError
from depthbatch.core.groups import CacheGroup
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.weights.weight import Weight

# A back end chooses the form of these, and a model only hands them on.
Value = Any  # activations, a vector for each row of the batch
Matrix = Any  # has `nbytes`
Vector = Any
Gain = Floats | float | None  # for each output, or one for all

STATE_UNIT = 64  # floats; parts of a recurrent state are padded to the widest tile


class Rows(NamedTuple):
    """A batch. Rows of one sequence at one loop are adjacent, in order of position."""

    tokens: Ints
    positions: Ints
    planes: Ints  # each row's line of the slot table, for the first cache group of its stage
    sources: Ints | int = 0  # the recurrent state that each row reads
    targets: Ints | int = 0  # and the one that it writes
    long_context: Ints | int = 0
    loops: Ints | int = 0  # run so far
    places: Ints | int = 0  # each row's line in an encoder's table of learned positions


class Activation(NamedTuple):
    """With `s = slope * x + cubic * x**3`: "swish" is x * sigmoid(s), and the next two are of s."""

    kind: Literal["swish", "sigmoid", "tanh", "gelu", "relu"] = "swish"
    slope: float = 1.0
    cubic: float = 0.0
    # Of a gated matrix only. The gate is cut off above the limit. What it gates is cut off on both
    # sides, and then shifted.
    limit: float = math.inf
    shift: float = 0.0
    # Or both are bent softly, as `cap * tanh(x / cap)`. The sigmoid still sees the gate unbent.
    gate_cap: float = 0.0
    up_cap: float = 0.0


SILU, SIGMOID = Activation(), Activation("sigmoid")
GELU_TANH = Activation("swish", math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class Rotary:
    frequencies: Vector  # in radians a position, for each pair that turns
    long_frequencies: Vector  # those of rows with `long_context`
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Its key heads, head size and window are those of its cache layer."""

    cache_layer: int
    query_heads: int
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    value_norm: Vector | None = None
    epsilon: float = 0.0
    scale: float | None = None  # of scores; by default 1 / sqrt(head size)
    query_gain: Vector | None = None  # applied after the rotation, to all heads end to end
    # Queries are also multiplied by 1 + growth * log(1 + position // period).
    growth: float = 0.0
    period: int = 1
    sinks: Vector | None = None  # for each head, the score of a key that has no value
    stores: bool = True  # if not, it is given queries alone, and reads another layer's cache
    # [feature, distance], for `ScoreBias`. Keys that are farther back get no bias.
    distances: Vector | None = None


@dataclass(frozen=True)
class PackedAttention:
    """One layer's attention in a batch of whole sequences, each of which starts at position 0."""

    query_heads: int
    heads: int
    head_size: int
    causal: bool = False
    query_norm: Vector | None = None  # both or neither
    key_norm: Vector | None = None
    epsilon: float = 0.0
    # Added to scores. [head, key's position - query's], with a distance of 0 in the middle.
    biases: Vector | None = None


class ScoreBias(NamedTuple):
    """What each row adds to its attention's scores."""

    relative: Value  # features for each head, whose product with `distances` is a key's bias
    sinks: Value  # in place of the layer's


@dataclass(frozen=True)
class HeadClip:
    """Shortens each head that is longer than `length`."""

    size: int
    length: float
    # It is then multiplied by 1 + growth * log(max(1, (position + 1) / floor)).
    growth: float = 0.0
    floor: int = 1


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix  # stacks, of a matrix for each expert
    down: Matrix
    top_k: int
    renormalize: bool = True  # whether the softmax is over the chosen experts alone
    # With this, sigmoids take the softmax's place. It is added to them to choose, but not to weigh.
    choice_bias: Vector | None = None


@dataclass(frozen=True)
class Convolution:
    """A short one over time, for each channel apart. Its state is its last inputs."""

    channels: int
    taps: int
    weights: Vector  # [tap, channel], the oldest first
    activation: Activation | None = None
    state_offset: int = 0

    @property
    def state_floats(self) -> int:
        return round_up((self.taps - 1) * self.channels, STATE_UNIT)


@dataclass(frozen=True)
class DeltaRule:
    """One layer of Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decay_rates: Vector  # by value head, and negative
    decay_biases: Vector
    norm: Vector
    epsilon: float
    state_offset: int = 0

    @property
    def matrix_floats(self) -> int:
        """Its state is a matrix for each value head."""
        return self.key_size * round_up(self.value_size, STATE_UNIT)


class Ops(Protocol):
    """The operations of a stage. No row's result depends on another request's rows."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        """The table's row for each token, times `scale`."""

    def past_first_loop(self) -> Value:
        """One number a row: 1 if it has run the core before, and else 0."""

    def concat(self, parts: Sequence[Value]) -> Value:
        """The parts end to end."""

    def blend(self, values: Sequence[Value], query: Vector) -> Value:
        """The mean of the values, weighted by the softmax of their products with the query."""

    def clip_heads(self, x: Value, clip: HeadClip) -> Value: ...

    def convolve(self, x: Value, layer: Convolution, extra: Value | None = None) -> Value:
        """`extra` is added to the weights, as [run of channels, tap], the newest tap first."""

    def rotation(self, rotary: Rotary) -> Value:
        """Cosines, then sines, of each row's position times the frequencies."""

    def norm(self, x: Value, weight: Vector, epsilon: float, add: Value | None = None) -> Value:
        """`RMSNorm(x) + add`."""

    def add_places(self, x: Value, table: Vector) -> Value:
        """`x` plus the table's line for each row's place."""

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value: ...

    def feed_forward(
        self, x: Value, up: Matrix, activation: Activation, down: Matrix, add: Value | None = None
    ) -> Value:
        """`down(activation(up(x))) + add`."""

    def linear(self, x: Value, matrix: Matrix, add: Value | None = None) -> Value:
        """`matrix(x) + add`, where a gated matrix gives `activation(gate(x)) * up(x)`."""

    def multiply(
        self,
        x: Value,
        by: Value | Vector,
        activation: Activation | None = None,
        add: Value | None = None,
    ) -> Value:
        """`activation(x) * by + add`. `x` may be one number a row, and a vector one number."""

    def attention(
        self, qkv: Value, rotation: Value | None, layer: Attention, bias: ScoreBias | None = None
    ) -> Value:
        """Rotate queries and keys, store keys and values, and attend. Consumes `qkv`.

        The rotation turns the two halves of as much of a head as it is wide.
        """

    def packed_attention(self, qkv: Value, rotation: Value | None, layer: PackedAttention) -> Value:
        """As `attention`, but a row sees its own sequence in this batch, and nothing is stored."""

    def experts(self, x: Value, logits: Value, experts: Experts, add: Value | None = None) -> Value:
        """`add`, plus the experts with the highest logits, weighted, in order of their index."""

    def delta_rule(self, qkv: Value, gates: Value, z: Value, layer: DeltaRule) -> Value:
        """Update the state token by token, and read it with the queries.

        `gates` has the logits of each head's writing strength, and then those of its decay. Each
        head's result is normed, and multiplied by `silu(z)`.
        """


class Stage(Protocol):
    """It runs on arrays of its own, which the runner fills in place."""

    columns: Ints  # [field of `Rows`, row], as int64
    inputs: Sequence[Floats]
    experts_read: int = 0  # by its last run, in all layers
    # If it can run a sublayer (an attention or an MLP) at a time: the share of its weights that
    # lies before each, and then 1.
    sublayer_bounds: tuple[float, ...] = (0.0, 1.0)

    def run(self, count: int) -> Sequence[Floats]:
        """Run the first rows. The results may have more, and last until this stage runs again."""

    def run_sublayer(self, index: int, count: int) -> None:
        """From `carried_into(index)` to `carried_into(index + 1)`, with the bits of a whole run."""
        raise TypeError("this stage runs only as a whole")

    def carried_into(self, index: int) -> Sequence[Floats]:
        """All that a row needs to go on from here: first the inputs, and last the results."""
        raise TypeError("this stage runs only as a whole")

    def __call__(self, rows: Rows, *inputs: Floats) -> Sequence[Floats]:
        """Copy a batch in, and run it."""
        count = len(rows.positions)
        for column, values in zip(self.columns, rows, strict=True):
            column[:count] = values
        for buffer, value in zip(self.inputs, inputs, strict=True):
            buffer[:count] = value
        return [result[:count] for result in self.run(count)]


class Backend(Protocol):
    """Takes over a model's weights."""

    def matrix(
        self, weight: Weight, bias: Weight | None = None, gain: Gain = None, precise: bool = False
    ) -> Matrix:
        """`(weight @ x + bias) * gain`, for a weight of shape [outputs, inputs].

        A `precise` one, such as a router, is never quantized, and its result is never rounded.
        """

    def gated_matrix(
        self,
        gate: Weight,
        up: Weight,
        activation: Activation = SILU,
        bias: Weight | None = None,
        gain: Gain = None,
    ) -> Matrix:
        """`bias` and `gain` are those of the gate, and then those of `up`."""

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        """Experts' matrices of one shape. `nbytes` stays that of one."""

    def vector(self, weight: Weight) -> Vector: ...

    def slot_bytes(self, groups: Sequence[CacheGroup]) -> int: ...


class HostBackend(Backend, Protocol):
    """One whose stages take and return host arrays. A GPU's are in `engine/runner/device/`."""

    def allocate_cache(
        self, groups: Sequence[CacheGroup], slots: int, table: Ints, states: tuple[int, int] = ...
    ) -> None:
        """Make the cache, with `states` as [count, floats] of zeros.

        `table[plane, position]` is a slot, as int32; the runner writes it.
        """

    def compile(
        self, stage: Callable[..., Sequence[Value]], input_widths: Sequence[int], max_rows: int
    ) -> Stage:
        """Prepare `stage(ops, *inputs)` to be run many times, on the cache made last, if any."""

    def sample(self, logits: Floats, table: SamplingTable, seats: Ints, positions: Ints) -> Samples:
        """Draw the token at each position of each seat, from the first rows of `logits`."""


class Stack(list[Matrix]):
    """For back ends: a matrix for each expert."""

    @property
    def nbytes(self) -> int:
        return int(self[0].nbytes)


class Segments(list[Matrix]):
    """For back ends: runs of a matrix's outputs that have different formats."""

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self)


def segments(
    weight: Weight, bias: Weight | None, gain: Gain
) -> Iterator[tuple[Weight, Weight | None, Gain]]:
    """For back ends: a weight's `parts`, each with its share of the bias and the gain."""
    end = 0
    for part in weight.parts:
        first, end = end, end + part.shape[0]
        own_gain = gain[first:end] if isinstance(gain, np.ndarray) else gain
        yield part, bias and bias.span(first, end), own_gain


def check_alike(formats: Iterable[Hashable]) -> None:
    """For back ends, which multiply all of a layer's experts with one kernel."""
    if len(set(formats)) > 1:
        raise ConfigError(
            "a layer's experts are quantized in several ways, which is not implemented"
        )
