"""What goes into an encoder, which is any model that makes one pass over a text and pools it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from depthbatch.core.arrays import Ints
from depthbatch.core.errors import RequestError
from depthbatch.core.workloads import INTERACTIVE

Task = Literal["generate", "embed", "score"]

_KINDS = {"generate": "a model that generates text", "embed": "an embedder", "score": "a reranker"}
_JOBS = {"generate": "generate text", "embed": "embed texts", "score": "score pairs"}


def can_do(own: Task, wanted: Task) -> bool:
    """An embedder scores a pair by the cosine of its vectors."""
    return own == wanted or (own, wanted) == ("embed", "score")


def wrong_model(name: str, own: Task, wanted: Task, advice: str = "") -> RequestError:
    message = f"{name} is {_KINDS[own]}, and cannot {_JOBS[wanted]}{advice}"
    return RequestError(message, "model", "model_not_supported")


@dataclass(frozen=True)
class EncoderInfo:
    """What it takes to make requests and read results, away from the engine."""

    task: Task
    vocabulary: int
    context: int
    context_limited_by: str | None
    width: int  # of a result
    prompts: Mapping[str, str]  # that go before a text, by name
    default_prompt: str
    pools_prompt: bool
    lower_case: bool
    normalizes: bool
    dimensions: tuple[int, ...] | None  # to which a vector may be cut; None if to any
    default_dimensions: int
    sigmoid: bool  # whether a score is the sigmoid of the result
    is_decoder: bool
    answers_yes_or_no: bool  # whether a score is read from the token that it would write next


@dataclass(frozen=True, eq=False)
class EncodeRequest:
    """Texts that are checked and complete. Their results come back together, in `Finished`."""

    id: int
    model: int  # its index among the server's models
    tokens: Ints  # of all the texts, end to end
    lengths: Ints
    types: Ints  # for each token: 1 in the second text of a pair, and else 0
    unpooled: int = 0  # tokens at the start of each text that pooling leaves out
    workload: str = INTERACTIVE
    owner: str = ""  # the name of its API key
