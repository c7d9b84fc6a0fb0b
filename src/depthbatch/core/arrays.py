"""Names for the array types of the step path."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

NO_INTS: Ints = np.empty(0, np.int64)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`arange(start, start + count)` for each pair, end to end."""
    offsets = np.cumsum(counts) - counts
    joined: Ints = np.repeat(starts - offsets, counts) + np.arange(counts.sum())
    return joined


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
