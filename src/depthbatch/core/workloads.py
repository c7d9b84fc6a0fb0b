"""Classes of traffic, each batched in its own way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.params import check_number

_DAY_MS = 86_400_000
_RANGES = {
    "priority": (-1_000_000, 1_000_000, True),
    "window_ms": (0, _DAY_MS, False),
    "static_wait_ms": (0, _DAY_MS, False),
    "max_batch_size": (1, math.inf, True),
    "max_queue": (0, math.inf, True),
    "queue_timeout_ms": (1, _DAY_MS, False),
    "min_share": (0, 0.9, False),
    "max_slowdown": (1, math.inf, False),
    "max_step_ms": (0.001, _DAY_MS, False),
    "target_ttft_ms": (0.001, _DAY_MS, False),
    "target_gap_ms": (0.001, _DAY_MS, False),
    "overload_queue_ms": (1, _DAY_MS, False),
    "overload_exit_threshold": (0, math.inf, False),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    priority: int = 0  # lower goes first
    window_ms: float = 0  # the longest that a request is held for company
    adaptive_window: bool = False  # hold it only while others are arriving
    static_wait_ms: float = 2000  # in place of the window, under the static policy
    max_batch_size: int | None = None
    max_queue: int = 256
    queue_timeout_ms: float | None = None
    min_share: float = 0  # of the engine's time, however busy higher priorities are
    max_slowdown: float = 1.3  # how much lower priorities may stretch its steps
    max_step_ms: float | None = None  # of the steps that it leads
    target_ttft_ms: float | None = None  # to the first token
    target_gap_ms: float | None = None  # between tokens
    depth: int | None = None
    exit_criterion: str | None = None
    exit_threshold: float | None = None
    min_depth: int | None = None
    reasoning_depths: Mapping[str, int] = field(default_factory=dict, hash=False)  # by effort
    overload_queue_ms: float | None = None  # a longer wait lowers the depth, down to `min_depth`
    overload_exit_threshold: float | None = None  # or moves the exit threshold, as far as this

    def __post_init__(self) -> None:
        try:
            for name, (low, high, whole) in _RANGES.items():
                if (value := getattr(self, name)) is not None:
                    check_number(name, value, low, high, whole)
            if not isinstance(self.reasoning_depths, Mapping):
                raise ConfigError("reasoning_depths must be a table, such as {low = 1, high = 4}")
            for effort, depth in self.reasoning_depths.items():
                check_number(f"reasoning_depths.{effort}", depth, 1, math.inf, whole=True)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        if self.overload_queue_ms is None and self.overload_exit_threshold is not None:
            raise ConfigError("overload_exit_threshold needs overload_queue_ms")

    @property
    def deepest(self) -> int:
        """The greatest depth that it names."""
        return max([self.depth or 0, *self.reasoning_depths.values()])


def timeout_at(workload: Workload, arrived: float) -> float:
    """When a request that has not started is given up."""
    return arrived + (workload.queue_timeout_ms or math.inf) / 1000


Workloads = Mapping[str, Workload]

INTERACTIVE, BACKGROUND = "interactive", "background"
BUILT_IN: Workloads = {
    INTERACTIVE: Workload(window_ms=10, adaptive_window=True),
    BACKGROUND: Workload(priority=10, window_ms=200, max_queue=4096, min_share=0.1),
}
