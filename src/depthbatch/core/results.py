"""What `LLM` returns. The server writes its responses from the same objects."""

from dataclasses import dataclass, field

from depthbatch.core.timings import Timings


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float | None  # None for the first token of an echoed prompt
    top: dict[int, float]  # the likeliest tokens, best first
    text_offset: int  # where the token starts in the output's text


@dataclass(frozen=True)
class ToolCall:
    """In a stream it comes in pieces, of which only the first has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class CompletionOutput:
    index: int
    text: str = ""  # as the model wrote it, with any reasoning and calls
    token_ids: list[int] = field(default_factory=list)  # a stop token included
    depths: list[int] = field(default_factory=list)  # the loops behind each token
    logprobs: list[TokenLogprob] | None = None
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "error"
    error: str | None = None  # its cause
    # The parts of `text`.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    depth: int | None = None  # only if overload lowered it


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int  # of the prompt, found in the prefix cache
    timings: Timings
