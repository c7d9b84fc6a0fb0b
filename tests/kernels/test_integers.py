"""Integer products against floats: int8 on weights that it holds exactly, and int16 on bfloat16."""

import numpy as np
import pytest
import torch

from depthbatch.backends.cpu import backend as cpu
from tests import operations
from tests.backends import CpuBackend, ReferenceBackend
from tests.kernels.test_ops import ROW_COUNTS, build, check_rowwise, noise, plain_rows

both = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["int8", "int16"])


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(cpu, "INT16_PRODUCTS", True)


def exact_weights(outputs, inputs, seed=0):
    steps = (noise(outputs, inputs, seed=seed) * 40).round().clamp(-127, 127)
    steps[:, 0] = 127
    return steps * (0.5 + noise(outputs, 1).abs()) / 40 / inputs**0.5


def run(backend, define, x):
    [out] = build(backend, define, [x.shape[1]])(plain_rows(len(x)), x)
    return out.copy()


def integers(dtype, threads=2):
    return CpuBackend(dtype, threads, int8=dtype == torch.float32)


def product(weights):
    def define(backend):
        matrix = backend.matrix(weights)
        return lambda ops, x: [ops.linear(x, matrix)]

    return define


@both
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 48), (50, 33), (192, 513), (20, 4701)])
def test_products_match_floats_and_do_not_depend_on_the_batch(dtype, outputs, inputs, gated):
    def define(backend):
        first, second = exact_weights(outputs, inputs), exact_weights(outputs, inputs, 1)
        if gated:
            matrix = backend.gated_matrix(first, second)
        else:
            matrix = backend.matrix(first, noise(outputs))
        return lambda ops, x: [ops.linear(x, matrix)]

    x = noise(200, inputs, seed=2).numpy()
    whole, expected = run(integers(dtype, 1), define, x), run(ReferenceBackend(dtype), define, x)
    np.testing.assert_allclose(whole, expected, atol=1e-3 * expected.std() * 4, rtol=1e-3)
    stage = build(integers(dtype, 3), define, [inputs])
    for count in ROW_COUNTS:
        np.testing.assert_array_equal(stage(plain_rows(count), x[-count:])[0], whole[-count:])


@pytest.mark.parametrize("outlier", [1, 30, 1000])
def test_int16_is_closer_than_activations_in_bfloat16(outlier):
    define, x = product(noise(64, 2048)), noise(50, 2048, seed=1)
    x[:, 700] *= outlier
    reference = ReferenceBackend(torch.bfloat16)
    exact, rounded = (run(reference, define, each.float().numpy()) for each in (x, x.bfloat16()))
    found = run(integers(torch.bfloat16), define, x.numpy())
    assert (found - exact).std() < (rounded - exact).std() / 4


@both
def test_no_sum_overflows_though_inputs_point_along_the_weights(dtype):
    weights = exact_weights(200, 1030) * torch.linspace(1, 2, 200)[:, None]
    weights[:20] = weights[:20].sign()
    x = np.concatenate([weights.numpy() * size for size in (-1, 1e-22, 1e20)])
    for part in np.split(x, 3):
        found, expected = (
            run(backend, product(weights), part).diagonal()
            for backend in (integers(dtype), ReferenceBackend(dtype))
        )
        np.testing.assert_allclose(found, expected, rtol=1e-3)


@both
def test_a_fault_stays_in_its_row_or_column(dtype):
    weights, x = torch.ones(3, 3001), np.ones((6, 3001), np.float32)
    x[1], x[2], x[3, 5], x[4, -1], x[5, 9] = -1e20, 0, np.nan, np.nan, np.inf
    weights[1, 2000], weights[2] = torch.nan, 0
    out = run(integers(dtype), product(weights), x)
    np.testing.assert_allclose(out[:, 0], [3001, -3001e20, 0, np.nan, np.nan, np.nan], rtol=1e-3)
    assert np.isnan(out[:, 1]).all() and not out[:3, 2].any()


@pytest.mark.parametrize("name", operations.EXPERTS)
def test_experts_in_int16(name):
    check_rowwise(torch.bfloat16, *operations.EXPERTS[name], tolerance=3e-3)


@both
def test_embedding(dtype):
    table = exact_weights(101, 37)

    def define(backend):
        matrix = backend.matrix(table)
        return lambda ops: [ops.embed(matrix, 2.0)]

    [out] = build(integers(dtype), define, [])(rows := plain_rows(200))
    expected = 2 * table[rows.tokens].to(dtype).float().numpy()
    large = abs(expected) > abs(expected).max(1, keepdims=True) / 16
    np.testing.assert_allclose(out[large], expected[large], rtol=1e-6)
    np.testing.assert_allclose(out, expected, atol=2e-4)
