"""Where a request's time went."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class BatchSize:
    """Requests in the steps that this one took part in."""

    first: int = 0
    mean: float = 0.0
    max: int = 0


@dataclass(frozen=True)
class Drafts:
    made: int = 0
    kept: int = 0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """The six parts from `window_ms` to `other_ms` add up to `total_ms`."""

    workload: str = "interactive"
    window_ms: float = 0.0  # held on purpose
    queue_ms: float = 0.0  # waiting for room
    prefill_ms: float = 0.0  # in steps, until the first token
    decode_ms: float = 0.0  # in steps, after it
    paused_ms: float = 0.0  # started, but left out of steps
    other_ms: float = 0.0  # outside the engine
    total_ms: float = 0.0
    ttft_ms: float = 0.0
    batch_size: BatchSize = field(default_factory=BatchSize)
    mean_depth: float = 0.0
    preemptions: int = 0
    drafts: Drafts = field(default_factory=Drafts)

    def as_json(self) -> dict[str, Any]:
        """As `dataclasses.asdict`, in a tenth of its time."""
        return vars(self) | {"batch_size": vars(self.batch_size), "drafts": vars(self.drafts)}

    def seen_from_outside(self, total_seconds: float, ttft_seconds: float) -> "Timings":
        """Widen to the caller's view, which includes text and the trip to the engine."""
        total = max(self.total_ms, milliseconds(total_seconds))
        other = round(self.other_ms + total - self.total_ms, 3)
        return replace(self, other_ms=other, total_ms=total, ttft_ms=milliseconds(ttft_seconds))


@dataclass(frozen=True)
class Explanation:
    """The engine's part of a record in the request log, whose fields have the same names."""

    causes: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, float] = field(default_factory=dict)
    holders: dict[str, int] = field(default_factory=dict)
    holder_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Delays:
    """Milliseconds by cause, in the parts of a request that latency targets are about."""

    first_token: dict[str, float] = field(default_factory=dict)
    late_gaps: dict[str, float] = field(default_factory=dict)


def milliseconds(seconds: float) -> float:
    return round(max(0.0, seconds) * 1000, 3)
