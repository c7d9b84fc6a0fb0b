"""What goes into the engine and what comes out: token ids, never text."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from depthbatch.core.arrays import NO_INTS, Floats, Ints
from depthbatch.core.params import SamplingParams
from depthbatch.core.sampling import Samples
from depthbatch.core.timings import Delays, Explanation, Timings
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE, Workloads

FinishReason = Literal["stop", "length", "abort", "error", "timeout"]

BLOCK_TOKENS = 16  # prefixes are cached in whole blocks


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
    workloads: Workloads = field(default_factory=lambda: BUILT_IN)
    default_workload: str = INTERACTIVE
    clamps_max_tokens: bool = False  # to the room that the prompt leaves, in place of a refusal


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to generate, checked and complete. `core.requests` makes them."""

    id: int
    prompt: Ints
    max_tokens: int
    depth: int
    seed: int
    stop_tokens: tuple[int, ...] = ()
    exit_rule: ExitRule | None = None
    random_state: bool = False
    long_context: bool = False  # whether it is past the length at which LongRoPE changes its angles
    sampling: SamplingParams = field(default_factory=SamplingParams)
    workload: str = INTERACTIVE
    owner: str = ""  # the name of its API key
    priority: int = 0  # lower goes first, among the waiting requests of one owner and workload
    cache_salt: str = ""  # it shares prefixes only with requests of the same salt
    parent_id: int | None = None  # shared by all the choices and prompts of one call
    scores_prompt: bool = False
    forced: tuple[int, ...] = ()  # output that is given, and scored in place of being drawn
    grammar: str | None = None  # in llguidance's format
    overload: tuple[ExitRule, float] | None = None  # its usual rule, and the farthest threshold
    least_depth: int | None = None  # to which overload may lower it instead


class Gaps(NamedTuple):
    """Between a request's tokens, as the engine made them."""

    longest_ms: float = 0.0
    late: int = 0  # those over its workload's `target_gap_ms`


@dataclass(frozen=True)
class Finished:
    id: int
    reason: FinishReason
    timings: Timings
    cached_tokens: int
    explanation: Explanation = field(default_factory=Explanation)
    exit_threshold: float | None = None
    error: str | None = None
    lowered_depth: int | None = None  # by overload
    gaps: Gaps | None = None  # if its workload has a target for them
    pooled: Floats | None = None  # an encoder's result for each text
    delays: Delays = field(default_factory=Delays)


class PromptScores(NamedTuple):
    """The logprobs of a run of a prompt's tokens. The first token has none."""

    id: int
    first_position: int
    samples: Samples


class WorkloadLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    room: int = 0  # for how many more there is a seat at once

    def capacity(self, max_queue: int) -> int:
        """How many requests it may have open now, running and queued."""
        return self.running + self.room + max_queue


class StepTrace(NamedTuple):
    """A step's times, and an entry for each row of its core."""

    began: float
    ended: float
    request_ids: Ints
    seats: Ints
    loops: Ints  # from 1


_NO_SAMPLES = Samples.zeros(0)


@dataclass
class Output:
    """The result of a step: a row for each new token, then the requests that ended."""

    request_ids: Ints = field(default_factory=lambda: NO_INTS)
    samples: Samples = _NO_SAMPLES
    depths: Ints = field(default_factory=lambda: NO_INTS)  # the loops behind each token
    finished: list[Finished] = field(default_factory=list)
    prompt_scores: list[PromptScores] = field(default_factory=list)  # they precede its tokens
