import numpy as np
import pytest
import torch
import triton

from depthbatch.backends.cuda import rows as words
from depthbatch.backends.cuda.device import open_device

ON_GPU = not triton.knobs.runtime.interpret
DEVICE = open_device()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU and TRITON_INTERPRET=0")


def send(array):
    return torch.tensor(np.asarray(array)).to(DEVICE.place)


def records(count, padding=0, **columns):
    """A batch as `resolve` leaves it."""
    batch = words.padding(count + padding)
    batch[count:, words.TOKEN.value] = 0
    for name, column in ({"seat": 0, "token": 0} | columns).items():
        batch[:count, getattr(words, name.upper()).value] = column
    return batch


def distance(ours, expected):
    """Relative, and NaN if anything is."""
    ours, expected = (np.asarray(x, np.float64) for x in (ours, expected))
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)
