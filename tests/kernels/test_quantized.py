"""Quantized weights and the 8-bit cache on the CPU, against the reference."""

import numpy as np
import pytest
import torch

from depthbatch.backends.cpu.target import PANEL
from depthbatch.backends.interface import Rows
from tests import operations, quantized
from tests.backends import CpuBackend, ReferenceBackend, one_group
from tests.kernels.test_ops import build, check_rowwise, plain_rows
from tests.operations import noise


@pytest.mark.parametrize("case", quantized.PRODUCTS)
def test_products_are_near_the_reference_and_the_same_in_any_batch(case):
    check_rowwise(torch.float32, *quantized.PRODUCTS[case], tolerance=0.04)


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_inputs_that_need_no_rounding_give_the_exact_product(name):
    define, widths = quantized.plain(name)
    x = np.random.default_rng(0).choice([-1, 0, 1], (6, quantized.INPUTS)).astype(np.float32)
    x[0], x[1] = 1, -1
    ours, expected = (
        build(backend, define, widths)(plain_rows(6), x, np.zeros((6, 70)))[0]
        for backend in (CpuBackend("float32", 2), ReferenceBackend("float32"))
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ordered", [False, True])
def test_threads_that_share_a_wide_row_give_the_bits_of_one(ordered):
    def define(backend):
        weight = quantized.random_weight("Q4_0", 8, ordered=ordered, inputs=6400)
        matrix = backend.matrix(weight, gain=quantized.gain(weight))
        return lambda ops, x: [ops.linear(x, matrix)]

    check_rowwise(torch.float32, define, [6400], tolerance=0.04)


@pytest.mark.parametrize(("gate", "up"), [("Q4_0", "Q4_0"), ("Q4_K", "Q6_K"), ("fp8", "fp8")])
def test_a_single_row_gets_the_same_bits_from_twin_panels(gate, up):
    def define(backend):
        gates, ups = (quantized.random_weight(name, 9 * PANEL) for name in (gate, up))
        matrices = backend.matrix(gates), backend.gated_matrix(gates, ups)
        return lambda ops, x: [ops.concat([ops.linear(x, matrix) for matrix in matrices])]

    stage = build(CpuBackend("float32", 1), define, [quantized.INPUTS])
    x = noise(2, quantized.INPUTS).numpy()
    expected = stage(plain_rows(2), x)[0].copy()
    np.testing.assert_array_equal(stage(plain_rows(1), x[1:])[0], expected[1:])


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_an_embedding_has_the_values_of_its_format(name):
    [rows] = build(CpuBackend("float32", 1), *quantized.embedding(name))(plain_rows(101))
    expected = quantized.random_weight(name, 101).floats()[plain_rows(101).tokens]
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize("name", ["Q4_K", "awq", "fp8"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_reaches_its_own_row_and_no_other(name, fault):
    x = noise(3, quantized.INPUTS).numpy()
    x[1, 5], x[2] = fault, 0
    [y] = build(CpuBackend("float32", 1), *quantized.plain(name))(
        plain_rows(3), x, np.zeros((3, 70))
    )
    assert np.isfinite(y).sum(1).tolist() == [70, 0, 70]


@pytest.mark.parametrize("coding", ["int8", "fp8"])
@pytest.mark.parametrize(("size", "window"), [(64, None), (40, 33)])
def test_an_8_bit_cache(coding, size, window):
    length, width = 150, 10 * size
    table = np.random.default_rng(0).permutation(length).astype(np.int32)[None]
    qkv = noise(length, width).numpy()

    def in_chunks(backend, chunk):
        define = operations.attention(6, size, False)
        stage = build(backend, define, [width], one_group(2, size, window), table)
        backend.cache.data[:] = 0xFF
        chunks = np.split(np.arange(length), range(chunk, length, chunk))
        return np.concatenate([stage(Rows(at, at, 0 * at), qkv[at])[0].copy() for at in chunks])

    whole = in_chunks(CpuBackend("bfloat16", 2, cache_type=coding), length)
    rounded, exact = (in_chunks(ReferenceBackend("float32", each), 50) for each in (coding, None))
    assert np.abs(whole - rounded).mean() < 0.01 * np.abs(whole - exact).mean()
    for chunk in (1, 65):
        again = in_chunks(CpuBackend("bfloat16", 2, cache_type=coding), chunk)
        np.testing.assert_array_equal(again, whole)
