"""What goes into the engine and what comes out: token ids, never text."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from depthbatch.arrays import NO_INTS, Ints
from depthbatch.kernels.sampling import Samples
from depthbatch.params import SamplingParams
from depthbatch.timeline.timings import Timings

FinishReason = Literal["stop", "length", "abort", "error"]


class ExitRule(NamedTuple):
    criterion: str
    threshold: float
    min_depth: int


@dataclass(frozen=True)
class ModelInfo:
    """What it takes to check a request and fill in its defaults, away from the engine."""

    vocabulary: int
    context: int  # the least of the model's, --max-model-len and what the cache can hold
    context_limited_by: str | None
    max_depth: int
    exit_criteria: tuple[str, ...]
    has_initial_state: bool
    eos_tokens: tuple[int, ...]
    turn_ends: tuple[str, ...]  # tokens that end a chat turn, whatever the checkpoint declares
    defaults: SamplingParams


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to generate, checked and complete. `engine.requests` makes them."""

    id: int
    prompt: Ints
    max_tokens: int
    depth: int
    seed: int
    stop_tokens: tuple[int, ...] = ()
    exit_rule: ExitRule | None = None
    random_state: bool = False
    sampling: SamplingParams = field(default_factory=SamplingParams)


@dataclass(frozen=True)
class Finished:
    id: int
    reason: FinishReason
    timings: Timings
    cached_tokens: int


_NO_SAMPLES = Samples.zeros(0)


@dataclass
class Output:
    """The result of a step: a row for each new token, then the requests that ended."""

    request_ids: Ints = field(default_factory=lambda: NO_INTS)
    samples: Samples = _NO_SAMPLES
    depths: Ints = field(default_factory=lambda: NO_INTS)  # the loops behind each token
    finished: list[Finished] = field(default_factory=list)
