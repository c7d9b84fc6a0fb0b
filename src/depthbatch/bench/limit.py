"""The physical limit: the bytes that a run had to read, over the bandwidth of memory."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core import host

COUNTERS = ("passes", "rows", "seconds", "expert_bytes")  # of a stage
PROBE_BYTES = 1 << 30  # far more than any cache holds
PROBE_SECONDS = 0.03


@functools.cache
def _probe() -> NDArray[np.float32]:
    """On huge pages, as the weights are."""
    count = min(PROBE_BYTES, host.free_memory() // 8) // 4
    memory = host.lazy_zeros((count,), np.float32, huge_pages=True)
    memory[:] = 1
    return memory


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` threads read together, in the way that suits them best."""
    from depthbatch.backends.cpu.bandwidth import PATTERNS, reader  # Numba is slow to import

    parts = np.array_split(_probe(), threads)
    return max(_read_together(parts, reader(), pattern) for pattern in PATTERNS)


def _read_together(
    parts: list[NDArray[np.float32]], reader: Callable[..., float], pattern: tuple[int, int]
) -> float:
    start = time.perf_counter()

    def read(part: NDArray[np.float32]) -> int:
        passes = 0
        while not passes or time.perf_counter() < start + PROBE_SECONDS:
            reader(part.ctypes.data, part.nbytes, *pattern)
            passes += 1
        return passes * part.nbytes

    with ThreadPoolExecutor(len(parts)) as pool:
        return sum(pool.map(read, parts)) / (time.perf_counter() - start)


@dataclass
class Work:
    """What some steps of an engine did."""

    seconds: float
    stages: dict[str, dict[str, Any]]  # each one's weight_bytes and COUNTERS
    cache_bytes: int
    bandwidth: float

    def figures(self) -> dict[str, Any]:
        weights = sum(stage["passes"] * stage["weight_bytes"] for stage in self.stages.values())
        weights += sum(stage["expert_bytes"] for stage in self.stages.values())
        least_seconds = (weights + self.cache_bytes) / self.bandwidth
        return {
            "seconds": self.seconds,
            "weight_bytes_read": weights,
            "cache_bytes_read": self.cache_bytes,
            "bandwidth_bytes_per_s": self.bandwidth,
            "share_of_limit": least_seconds / self.seconds if self.seconds else None,
            "stages": self.stages,
        }


def pooled(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The figures of several runs' work together, each held to the bandwidth of its own time."""
    stages = {
        name: stage | {key: sum(run["stages"][name][key] for run in runs) for key in COUNTERS}
        for name, stage in runs[0]["stages"].items()
    }
    seconds = [run["seconds"] for run in runs]
    bandwidths = [run["bandwidth_bytes_per_s"] for run in runs]
    bandwidth = float(np.average(bandwidths, weights=seconds if any(seconds) else None))
    cache_bytes = sum(run["cache_bytes_read"] for run in runs)
    return Work(sum(seconds), stages, cache_bytes, bandwidth).figures()
