"""Reads memory and computes nothing, to find the limit that the other kernels are held to."""

import functools
from collections.abc import Callable

import numba

from depthbatch.backends.cpu.jit import FLOAT, INT, floats
from depthbatch.backends.cpu.vectors import CACHE_LINE, ZERO, lane_sum, load, prefetch, splat

# (Streams, bytes fetched ahead). A core that reads one stream alone may get only two thirds of
# what it gets from several, and which way is best depends on the processor.
PATTERNS = (1, 4096), (2, 384), (4, 0), (4, 384), (4, 1024), (8, 256), (8, 1024), (16, 192)

_STAGGER = 17 * CACHE_LINE  # streams a power of two apart would share cache sets


def _read(address: int, size: int, streams: int, ahead: int) -> float:
    """Sum the first vector of each cache line, which brings in the whole line."""
    spacing = max(0, size // streams - _STAGGER) // CACHE_LINE * CACHE_LINE
    total = splat(ZERO)
    for offset in range(0, spacing, CACHE_LINE):
        lines = splat(ZERO)
        for stream in range(streams):
            line = address + stream * spacing + offset
            prefetch(line + ahead)
            lines = lines + load(floats(line, 0), 0)
        total = total + lines
    for line in range(address + streams * spacing, address + size - CACHE_LINE + 1, CACHE_LINE):
        total = total + load(floats(line, 0), 0)
    return lane_sum(total)  # type: ignore[no-any-return]


@functools.cache
def reader() -> Callable[[int, int, int, int], float]:
    """`read(address, bytes, *pattern)`, which lets other threads run."""
    compiled: Callable[[int, int, int, int], float]
    compiled = numba.njit(FLOAT(INT, INT, INT, INT), nogil=True)(_read)
    return compiled
