"""The physical limit: the bytes that a run had to read, over the bandwidth of memory."""

import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core import host

COUNTERS = ("passes", "rows", "seconds", "expert_bytes")  # of a stage
PROBE_BYTES = 1 << 30  # far more than any cache holds
PROBE_SECONDS = 0.015
_TRIALS = 2  # of each pattern
_PIECE_BYTES = 4 << 20  # small, so that the threads end together


@functools.cache
def _probe() -> NDArray[np.float32]:
    """On huge pages, as the weights are."""
    count = min(PROBE_BYTES, host.free_memory() // 8) // 4
    memory = host.lazy_zeros((count,), np.float32, huge_pages=True)
    memory[:] = 1
    return memory


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` threads read together, at their best way and moment."""
    from depthbatch.backends.cpu.bandwidth import PATTERNS, reader  # Numba is slow to import

    read, memory = reader(), _probe()
    pieces = np.array_split(memory, threads * max(1, memory.nbytes // threads // _PIECE_BYTES))
    # No piece comes again until all have been read, so none is in a cache.
    places = itertools.cycle([(piece.ctypes.data, piece.nbytes) for piece in pieces])
    together = threading.Barrier(threads)

    def reading(pattern: tuple[int, int]) -> tuple[float, float, int]:
        together.wait()
        start, total = time.perf_counter(), 0
        while not total or time.perf_counter() < start + PROBE_SECONDS:
            address, size = next(places)
            read(address, size, *pattern)
            total += size
        return start, time.perf_counter(), total

    def rate(pattern: tuple[int, int]) -> float:
        starts, ends, sizes = zip(*pool.map(reading, [pattern] * threads), strict=True)
        return float(sum(sizes) / (max(ends) - min(starts)))

    with ThreadPoolExecutor(threads) as pool:
        return max(map(rate, PATTERNS * _TRIALS))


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
