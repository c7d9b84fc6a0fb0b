"""Makes up weights, for benchmarks of a model of which only the config is at hand."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from depthbatch.weights.formats import to_bfloat16
from depthbatch.weights.weight import Weight, as_matrix

_PERIOD = 1_000_003  # prime, so that no two rows of a matrix are equal


class RandomReader:
    """Repeats one block of noise, since drawing billions of numbers would take minutes.

    The noise is torch's, which NumPy cannot draw. Other noise would change where tokens exit, and
    so every figure measured on random weights.
    """

    def __init__(self) -> None:
        self._noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).numpy()
        self._scaled: dict[int, NDArray[Any]] = {}  # by the number of inputs

    def __contains__(self, name: str) -> bool:
        return False

    def skip(self, prefix: str) -> None:
        pass

    def take(self, name: str, *shape: int) -> Weight:
        shape = as_matrix(shape)
        if len(shape) == 1 and name.endswith(("weight", "scalar")):  # a norm's
            return Weight.of(np.ones(shape, np.float32))
        if (inputs := shape[-1]) not in self._scaled:
            self._scaled[inputs] = to_bfloat16(self._noise / math.sqrt(inputs))
        noise, shift = self._scaled[inputs], zlib.crc32(name.encode())

        def read(start: int, stop: int) -> NDArray[Any]:
            shifted = np.roll(noise, shift - start * math.prod(shape[1:]))
            return np.resize(shifted, (stop - start, *shape[1:]))

        return Weight("bfloat16", shape, read)
