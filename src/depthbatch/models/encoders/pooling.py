"""From the vectors of a text's tokens to one vector. It runs on the host, a text at a time."""

from collections.abc import Callable

import numpy as np

from depthbatch.core.arrays import Floats

# Given the vectors and the position of the first.
Pooling = Callable[[Floats, int], Floats]


def _weighted_mean(x: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + 1 + len(x), dtype=np.float32)
    mean: Floats = (x * weights[:, None]).sum(0) / weights.sum()
    return mean


# By sentence-transformers' names, in the order in which its older files join them.
POOLINGS: dict[str, Pooling] = {
    "cls": lambda x, first: x[0],
    "max": lambda x, first: x.max(0),
    "mean": lambda x, first: np.add.reduce(x) / len(x),
    "mean_sqrt_len_tokens": lambda x, first: np.add.reduce(x) / len(x) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda x, first: x[-1],
}
