"""The CPU kernels against the reference, at shapes that fit no vector width."""

import numpy as np
import pytest
import torch

from depthbatch.backends.cpu import backend as cpu
from depthbatch.backends.cpu.splits import SPLIT_KEYS
from depthbatch.backends.cpu.target import BFLOAT16_DOT, PANEL
from depthbatch.backends.interface import Rows
from tests import operations
from tests.backends import CpuBackend, ReferenceBackend, one_group
from tests.operations import noise

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

ROW_COUNTS = [1, 2, 3, 5, 6, 7, 9, 13, 25, 97, 200]


@pytest.fixture(autouse=True)
def in_floats(monkeypatch):
    """Integer products have tests of their own."""
    monkeypatch.setattr(cpu, "INT16_PRODUCTS", False)


def build(backend, define, widths, groups=None, table=None, states=(1, 0)):
    table = np.zeros((1, 1), np.int32) if table is None else table
    backend.allocate_cache(groups or one_group(), int(table.max()) + 1, table, states)
    return backend.compile(define(backend), widths, 300)


def plain_rows(count):
    return Rows(
        np.arange(count) * 7 % 101,
        np.arange(count) * 41,
        *[np.zeros(count, int)] * 3,
        np.arange(count) % 2,
        np.arange(count) % 3,
    )


def check_rowwise(dtype, define, widths, tolerance=2e-5, multiplies=False):
    """Close to the reference; and the same bits whatever the batch or the number of threads."""
    inputs = [noise(200, width, seed=i).numpy() for i, width in enumerate(widths)]
    seen = list(inputs)
    if multiplies and BFLOAT16_DOT:
        seen[0] = torch.tensor(seen[0]).to(dtype).float().numpy()
    [expected] = build(ReferenceBackend(dtype), define, widths)(plain_rows(200), *seen)
    [whole] = build(CpuBackend(dtype, 1), define, widths)(plain_rows(200), *inputs)
    np.testing.assert_allclose(whole, expected, atol=tolerance, rtol=tolerance)
    stage = build(CpuBackend(dtype, 3), define, widths)
    for count in ROW_COUNTS:
        rows = Rows(*(column[-count:] for column in plain_rows(200) if np.ndim(column)))
        [part] = stage(rows, *(x[-count:] for x in inputs))
        np.testing.assert_array_equal(part, whole[-count:])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 48), (50, 33), (192, 512), (20, 2101)])
def test_linear_with_bias_and_residual(dtype, outputs, inputs):
    def define(backend):
        matrix = backend.matrix(noise(outputs, inputs) / inputs**0.5, noise(outputs))
        return lambda ops, x, add: [ops.linear(x, matrix, add=add)]

    check_rowwise(dtype, define, [inputs, outputs], multiplies=True)


@pytest.mark.parametrize("scale", [0.2, 20])
def test_gated_linear(dtype, scale):
    def define(backend):
        matrix = backend.gated_matrix(noise(70, 45, seed=1) * scale, noise(70, 45) / 50 / scale)
        return lambda ops, x: [ops.linear(x, matrix)]

    check_rowwise(dtype, define, [45], multiplies=True)


@pytest.mark.parametrize("integers", [None, "int8", "int16"])
@pytest.mark.parametrize("panels", [16, 17, 18])
def test_a_single_row_gets_the_same_bits_from_twin_panels(dtype, panels, integers, monkeypatch):
    monkeypatch.setattr(cpu, "INT16_PRODUCTS", integers == "int16")
    width = panels * PANEL

    def define(backend):
        gated = backend.gated_matrix(noise(width // 2, 600, seed=1), noise(width // 2, 600))
        plain = backend.matrix(noise(width, width // 2), noise(width))
        return lambda ops, x, add: [ops.linear(ops.linear(x, gated), plain, add=add)]

    stage = build(CpuBackend(dtype, 2, integers == "int8"), define, [600, width])
    x, add = noise(2, 600).numpy(), noise(2, width).numpy()
    expected = stage(plain_rows(2), x, add)[0].copy()
    np.testing.assert_array_equal(stage(plain_rows(1), x[1:], add[1:])[0], expected[1:])


def test_an_odd_last_input_is_not_paired_with_what_its_memory_last_held(dtype):
    def define(backend):
        wide, narrow = (backend.vector(torch.ones(width)) for width in (40, 33))
        matrix = backend.matrix(noise(5, 33))

        def stage(ops, broken, x):
            ops.norm(broken, wide, 1e-6)
            return [ops.linear(ops.norm(x, narrow, 1e-6), matrix)]

        return stage

    stage = build(CpuBackend(dtype, 1), define, [40, 33])
    [y] = stage(plain_rows(2), np.full((2, 40), np.nan, np.float32), noise(2, 33).numpy())
    assert np.isfinite(y).all()


@pytest.mark.parametrize("width", [3, 50, 576])
def test_norm(dtype, width):
    def define(backend):
        weight = backend.vector(noise(width))
        return lambda ops, x, add: [ops.norm(ops.norm(x, weight, 0.1), weight, 1e-6, add=add)]

    check_rowwise(dtype, define, [width, width])


@pytest.mark.parametrize("name", operations.GATED)
def test_gates_with_bias_and_gain(dtype, name):
    check_rowwise(dtype, *operations.GATED[name], multiplies=True)


def test_products_of_elements(dtype):
    check_rowwise(dtype, *operations.PRODUCTS)


@pytest.mark.parametrize("name", operations.EXPERTS)
def test_experts(dtype, name):
    tolerance = 2e-2 if BFLOAT16_DOT and dtype == torch.bfloat16 else 2e-5
    check_rowwise(dtype, *operations.EXPERTS[name], tolerance)


def test_only_chosen_experts_are_read_and_a_row_of_nan_harms_no_other(dtype):
    stage = build(CpuBackend(dtype, 2, int8=True), *operations.EXPERTS["3 of 11"])
    x, logits = noise(2, 33).numpy(), noise(2, 11).numpy()
    alone = stage(plain_rows(1), x[:1], logits[:1], x[:1])[0].copy()
    assert stage.experts_read == 3
    x[1] = logits[1] = np.nan
    [both] = stage(plain_rows(2), x, logits, x)
    assert np.array_equal(both[:1], alone) and np.isnan(both[1]).all()


def test_the_delta_rule_cut_anywhere_and_resumed_from_a_snapshot(dtype):
    widths, length = operations.DELTA_WIDTHS, 40
    inputs = [noise(2, length, width, seed=width).numpy() for width in widths]
    # Two sequences. The first leaves its state after 16 tokens behind, in number 1.
    targets = np.array([[1] * 16 + [2] * 24, [3] * length])
    sources = np.pad(targets, ((0, 0), (1, 0)))[:, :-1]

    def run(stage, first, end):
        planes = np.repeat([0, 1], end - first)
        rows = Rows(planes, planes, planes, *(x[:, first:end].ravel() for x in (sources, targets)))
        [result] = stage(rows, *(np.concatenate(x[:, first:end]) for x in inputs))
        return result.reshape(2, end - first, -1).copy()

    def new(backend):
        return build(backend, operations.delta_rule, widths, states=(4, operations.DELTA_STATE))

    whole = run(new(CpuBackend(dtype, 1)), 0, length)
    np.testing.assert_allclose(whole, run(new(ReferenceBackend(dtype)), 0, length), atol=2e-4)
    for chunk in (1, 7):
        stage = new(CpuBackend(dtype, 3))
        parts = [run(stage, first, min(first + chunk, length)) for first in range(0, length, chunk)]
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)
    np.testing.assert_array_equal(run(stage, 16, length)[0], whole[0, 16:])


def test_embedding(dtype):
    def define(backend):
        table = backend.matrix(noise(101, 37))
        return lambda ops: [ops.embed(table, 2.0)]

    check_rowwise(dtype, define, [], tolerance=0)


def test_rotation(dtype):
    def define(backend):
        rotary = backend.rotary(noise(9).abs(), 1.2)
        return lambda ops: [ops.rotation(rotary)]

    check_rowwise(dtype, define, [])


@pytest.mark.parametrize(
    ("query_heads", "heads", "size", "window", "extras"),
    [
        (9, 3, 64, None, False),
        (2, 2, 96, None, True),
        (4, 1, 10, 70, False),
        (2, 1, 128, 5, True),
        (100, 1, 16, None, False),
        (6, 2, 40, 33, "all"),
    ],
)
def test_attention_over_scattered_slots(dtype, query_heads, heads, size, window, extras):
    length, width = 150, (query_heads + 2 * heads) * size
    shape = one_group(heads, size, window)
    table = np.random.default_rng(0).permutation(3 * length).astype(np.int32).reshape(3, -1)
    qkv = noise(2, length, width).numpy()

    define = operations.attention(query_heads, size, extras)

    def in_chunks(backend, chunk):
        stage, out = build(backend, define, [width], shape, table), []
        if isinstance(backend, CpuBackend):
            backend.cache.data.view(np.uint8)[:] = 0xFF  # NaN in both types
        for start in range(0, length, chunk):
            positions = np.arange(start, min(start + chunk, length))
            both = np.tile(positions, 2)
            rows = Rows(both, both, np.repeat([2, 0], len(positions)))
            [result] = stage(rows, qkv[:, positions].reshape(-1, width))
            out.append(result.reshape(2, len(positions), -1).copy())
        return np.concatenate(out, axis=1)

    whole = in_chunks(CpuBackend(dtype, 2), length)
    # In bfloat16, a key that differs in its last float32 bit can round the other way.
    # Dot products round the queries and the weights too.
    tolerance = 2e-5 if dtype == torch.float32 else 1e-2 if BFLOAT16_DOT else 5e-3
    np.testing.assert_allclose(whole, in_chunks(ReferenceBackend(dtype), length), atol=tolerance)
    for chunk in (1, 7, 65):
        np.testing.assert_array_equal(in_chunks(CpuBackend(dtype, 2), chunk), whole)


@pytest.mark.parametrize(("window", "extras"), [(None, False), (700, "all"), (33, True)])
def test_threads_that_share_a_long_context_give_the_bits_of_one(dtype, window, extras):
    length, size = 3 * SPLIT_KEYS + 20, 16
    table = np.random.default_rng(0).permutation(length).astype(np.int32)[None]
    qkv = noise(length, 10 * size).numpy()

    def in_chunks(backend, chunk):
        define = operations.attention(6, size, extras)
        stage = build(backend, define, [10 * size], one_group(2, size, window), table)
        chunks = np.split(np.arange(length), range(chunk, length, chunk))
        return np.concatenate([stage(Rows(at, at, 0 * at), qkv[at])[0].copy() for at in chunks])

    whole = in_chunks(CpuBackend(dtype, 1), 300)
    tolerance = 2e-4 if dtype == torch.float32 else 1e-2
    np.testing.assert_allclose(whole, in_chunks(ReferenceBackend(dtype), 300), atol=tolerance)
    for threads, chunk in (2, 1), (5, 7), (5, 70):
        np.testing.assert_array_equal(in_chunks(CpuBackend(dtype, threads), chunk), whole)


def test_more_threads_than_cores_lose_no_task(dtype):
    def define(backend):
        matrix, weight = backend.matrix(noise(130, 130)), backend.vector(torch.ones(130))

        def stage(ops, x):
            for _ in range(20):
                x = ops.norm(ops.linear(x, matrix, add=x), weight, 1e-6)
            return [x]

        return stage

    x = noise(40, 130).numpy()
    [expected] = build(CpuBackend(dtype, 1), define, [130])(plain_rows(40), x)
    stage = build(CpuBackend(dtype, 8), define, [130])
    for turn in range(1000):
        count = 1 + turn % 40
        np.testing.assert_array_equal(stage(plain_rows(count), x[:count])[0], expected[:count])


@pytest.mark.parametrize("name", operations.ENCODER)
def test_an_encoders_operations(dtype, name):
    def on(backend):
        return lambda define, *sizes: backend.compile(define(backend), *sizes)

    ours, tolerance = on(CpuBackend(dtype, 3)), 2e-5 if dtype == torch.float32 else 0.02
    lengths = [5, 1, 530, 16, 257, 33]
    operations.check_packed(name, ours, on(ReferenceBackend(dtype)), lengths, tolerance)
