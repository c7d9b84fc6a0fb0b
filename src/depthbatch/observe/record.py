"""A line of the request log. docs/latency.md describes each field."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from depthbatch.core.timings import Timings

Status = Literal["ok", "refused", "timeout", "aborted", "failed"]
Amount = Annotated[float, Field(ge=0, lt=1e11)]
Count = Annotated[int, Field(ge=0, lt=1 << 53)]

_REASONS = {400: "invalid_request", 413: "too_large", 500: "internal_error", 503: "unavailable"}


@dataclass(frozen=True)
class Texts:
    request: str
    answers: list[str]
    cut: bool


@dataclass(frozen=True)
class Attainment:
    target_ms: Amount
    ms: Amount  # the wait for the first token, or the longest gap
    met: bool
    late_gaps: Count = 0
    cause: str | None = None  # of a miss


@dataclass(frozen=True, kw_only=True)
class Record:
    format: Literal["depthbatch-request"] = "depthbatch-request"
    version: Literal[1] = 1
    id: str
    time: Amount
    route: str = ""
    model: str = ""
    key: str = ""
    workload: str
    status: Status
    http_status: int | None = None
    error: str | None = None
    error_code: str | None = None
    streamed: bool = False
    prompts: Count = 0
    choices: Count = 0
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    completion_tokens: Count = 0
    max_tokens: Count = 0
    finish_reasons: dict[str, int] = field(default_factory=dict)
    depth: Count = 0
    requested_depth: Count | None = None
    exit_threshold: float | None = None
    total_ms: Amount
    causes: dict[str, Amount] = field(default_factory=dict)
    reasons: dict[str, Amount] = field(default_factory=dict)
    holders: dict[str, int] = field(default_factory=dict)
    holder_shares: dict[str, Amount] = field(default_factory=dict)
    targets: dict[str, Attainment] = field(default_factory=dict)
    timings: Timings | None = None
    text: Texts | None = None

    @property
    def error_reason(self) -> str:
        """Why a request was not ok. It is one of a few fixed words, so it may be a label."""
        if self.http_status is None:
            return self.status
        return self.error_code or _REASONS.get(self.http_status, f"http_{self.http_status}")

    @property
    def is_encoding(self) -> bool:
        """Whether it had texts to embed or pairs to score."""
        return bool(self.prompts and not self.choices)

    @property
    def has_run(self) -> bool:
        """Whether it was in any step."""
        return bool(self.completion_tokens or (self.timings and self.timings.batch_size.max))

    def to_line(self) -> bytes:
        return f"{_encode(self)}\n".encode()


# ASCII, so that no reader splits a line at U+2028, and no terminal obeys what a user sent.
_encode = json.JSONEncoder(separators=(",", ":"), default=vars).encode

# Raises a ValueError for anything but a whole record of our version.
parse_record = TypeAdapter(Record).validate_json
