"""Requests as a file gives them, whatever its format."""

from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]

BLOCK_TOKENS = 512  # as in Mooncake's traces


@dataclass(slots=True)
class Sample:
    """One request of a file. Without a prompt, one of `input_tokens` is made up."""

    prompt: str | Messages | list[int] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    offset: float | None = None  # seconds into the trace
    blocks: range | tuple[int, ...] = ()  # equal ids stand for equal blocks of the prompt
    opening: int = 0  # how many of its first tokens are of a text that all prompts draw on
    body: dict[str, Any] | None = None  # the other fields of a ready-made request
    answer: str | None = None
    workload: str | None = None
    block_tokens: int = BLOCK_TOKENS


@dataclass
class Dataset:
    kind: str
    samples: list[Sample] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
