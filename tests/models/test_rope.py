"""RoPE's frequencies have the very bits that torch gives the publishers, at the usual sizes."""

import math

import numpy as np
import pytest
import torch

from depthbatch.layers.rope import llama3_frequencies, plain_frequencies

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="torch rounds in other ways on other processors",
)
BASES = [500, 1e4, 5e4, 1e5, 130_000, 5e5, 640_000, 1e6, 1.5e6, 5e6, 1e7, 7e7, 1e8, 12345.678]


def torch_frequencies(base, size):
    return 1.0 / base ** (torch.arange(0, size, 2).float() / size)


@pytest.mark.parametrize("size", [16, 64, 80, 128])
def test_plain(size):
    for base in BASES:
        np.testing.assert_array_equal(plain_frequencies(base, size), torch_frequencies(base, size))


def test_any_other_is_within_a_bit():
    for base in np.geomspace(2, 1e10, 300).tolist():
        ours, theirs = plain_frequencies(base, 256), torch_frequencies(base, 256).numpy()
        np.testing.assert_array_max_ulp(ours, theirs, 2)
        assert np.count_nonzero(ours != theirs) <= 1


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("factor", [3.0, 8.0, 32.0])
def test_llama3(size, factor):
    for base in BASES:
        plain = torch_frequencies(base, size)
        kept = ((8192.0 * plain / (2 * math.pi) - 1.0) / 3.0).clamp(0, 1)
        ours = llama3_frequencies(plain.numpy(), factor, 8192.0, 1.0, 4.0)
        np.testing.assert_array_equal(ours, torch.lerp(plain / factor, plain, kept))


def test_huginns():
    np.testing.assert_array_equal(plain_frequencies(5e4, 96), torch_frequencies(5e4, 96))
