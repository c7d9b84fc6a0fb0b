"""Integer products against floats, on weights that int8 holds exactly."""

import numpy as np
import pytest
import torch

from tests.backends import CpuBackend, ReferenceBackend
from tests.kernels.test_ops import ROW_COUNTS, build, noise, plain_rows


def exact_weights(outputs, inputs, seed=0):
    steps = (noise(outputs, inputs, seed=seed) * 40).round().clamp(-127, 127)
    steps[:, 0] = 127
    return steps * (0.5 + noise(outputs, 1).abs()) / 40 / inputs**0.5


def run(backend, define, x):
    [out] = build(backend, define, [x.shape[1]])(plain_rows(len(x)), x)
    return out.copy()


def int8(threads=2):
    return CpuBackend(torch.float32, threads, int8=True)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 48), (50, 33), (192, 513), (20, 4701)])
def test_products_match_floats_and_do_not_depend_on_the_batch(outputs, inputs, gated):
    def define(backend):
        first, second = exact_weights(outputs, inputs), exact_weights(outputs, inputs, 1)
        if gated:
            matrix = backend.gated_matrix(first, second)
        else:
            matrix = backend.matrix(first, noise(outputs))
        return lambda ops, x: [ops.linear(x, matrix)]

    x = noise(200, inputs, seed=2).numpy()
    whole = run(int8(1), define, x)
    np.testing.assert_allclose(
        whole, run(ReferenceBackend(torch.float32), define, x), atol=1e-3, rtol=1e-3
    )
    stage = build(int8(3), define, [inputs])
    for count in ROW_COUNTS:
        np.testing.assert_array_equal(stage(plain_rows(count), x[-count:])[0], whole[-count:])


def test_the_largest_products_do_not_overflow_and_a_fault_stays_in_its_row():
    def define(backend):
        matrix = backend.matrix(torch.ones(3, 3001))
        return lambda ops, x: [ops.linear(x, matrix)]

    x = np.ones((6, 3001), np.float32)
    x[1], x[2], x[3, 5], x[4, -1], x[5, 9] = -1e20, 0, np.nan, np.nan, np.inf
    out = run(int8(), define, x)[:, 0]
    np.testing.assert_allclose(out, [3001, -3001e20, 0, np.nan, np.nan, np.nan], rtol=1e-6)


def test_embedding():
    table = exact_weights(101, 37)

    def define(backend):
        matrix = backend.matrix(table)
        return lambda ops: [ops.embed(matrix, 2.0)]

    [out] = build(int8(), define, [])(rows := plain_rows(200))
    np.testing.assert_allclose(out, 2 * table[rows.tokens], rtol=1e-6)
