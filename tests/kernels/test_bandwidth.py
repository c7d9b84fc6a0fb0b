"""The probe must read all that it is credited with, or every share of the limit reads low."""

import numpy as np
import pytest

from depthbatch.backends.cpu.bandwidth import PATTERNS, reader


@pytest.mark.parametrize("lines", [1, 100, 1001, 4096])
def test_every_pattern_reads_each_line_once(lines):
    memory = np.zeros((lines + 1, 16), np.float32)
    memory[:, 0] = np.random.default_rng(0).integers(1, 1000, lines + 1)
    for pattern in PATTERNS:
        assert reader()(memory.ctypes.data, 64 * lines, *pattern) == memory[:lines].sum()
