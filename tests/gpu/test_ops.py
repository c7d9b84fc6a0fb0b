"""The operations against the reference, at shapes that fit no block."""

import numpy as np
import pytest
import torch

from depthbatch.backends.cuda.attention import Tiling, write_tiles
from depthbatch.backends.cuda.backend import Ops
from depthbatch.backends.cuda.backend import TritonBackend as TakingWeights
from depthbatch.backends.cuda.cache import Cache
from depthbatch.backends.cuda.eager import EagerStage
from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.product import product
from depthbatch.backends.cuda.tiles import choose_tile
from depthbatch.backends.interface import Rows
from tests import operations
from tests.backends import ReferenceBackend, TakingTensors, one_group
from tests.gpu.support import DEVICE, ON_GPU, distance, records, send
from tests.operations import noise

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

# bfloat16 rounds to one part in 512, and an operation rounds up to four times.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 6e-3}


class TritonBackend(TakingTensors, TakingWeights):
    pass


def reference(dtype, define, rows, inputs, shape, table, states=(1, 0)):
    backend = ReferenceBackend(dtype)
    backend.allocate_cache(shape, int(table.max()) + 1, table, states)
    stage = backend.compile(define(backend), [x.shape[1] for x in inputs], len(rows.positions))
    return stage(rows, *(x.numpy() for x in inputs))[0]


def check_rowwise(dtype, define, widths, count=37, **modes):
    inputs = [noise(count, width, seed=i + 9) for i, width in enumerate(widths)]
    rows = Rows(
        np.arange(count) * 7 % 101,
        np.arange(count) * 3001,
        np.zeros(count, int),
        0,
        0,
        np.arange(count) % 2,
    )
    expected = reference(dtype, define, rows, inputs, one_group(), np.zeros((1, 1), int))
    backend = TritonBackend(DEVICE, dtype)
    batch = send(
        records(count, token=rows.tokens, position=rows.positions, long_context=rows.long_context)
    )
    ops = Ops(backend, None, batch, None, **modes)
    ours = ops.value(*define(backend)(ops, *map(send, inputs)))
    assert distance(ours.float().cpu(), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("mode", [{}, {"fixed_order": True}, {"wide_products": True}], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 48), (150, 301)])
def test_linear_with_bias_and_residual(dtype, mode, outputs, inputs):
    def define(backend):
        matrix = backend.matrix(noise(outputs, inputs) / inputs**0.5, noise(outputs))
        return lambda ops, x, add: [ops.linear(x, matrix, add=add)]

    check_rowwise(dtype, define, [inputs, outputs], **mode)


@pytest.mark.parametrize("scale", [0.2, 20])
def test_gated_linear(dtype, scale):
    def define(backend):
        matrix = backend.gated_matrix(noise(70, 45, seed=1) * scale, noise(70, 45) / 50 / scale)
        return lambda ops, x: [ops.linear(x, matrix)]

    check_rowwise(dtype, define, [45])


@pytest.mark.parametrize("width", [50, 5280 if ON_GPU else 130])
def test_every_fusion_of_norms_and_residuals(dtype, width):
    def define(backend):
        a, b = (backend.vector(noise(width, seed=seed)) for seed in (1, 2))
        matrix = backend.matrix(noise(width, width) / width**0.5)

        def stage(ops, x):
            x = ops.linear(ops.norm(x, a, 0.1), matrix, add=x)
            x = ops.norm(ops.linear(ops.norm(x, b, 1e-6), matrix), a, 0.5, add=x)
            x = ops.norm(ops.linear(ops.norm(x, b, 0.2), matrix, add=x), a, 1e-6)
            return [ops.linear(ops.norm(x, b, 1e-6), matrix, add=x)]

        return stage

    check_rowwise(dtype, define, [width])


@pytest.mark.parametrize("count", [3, 300 if ON_GPU else 20])
def test_int8_multiplies_by_the_rounded_weights(dtype, count):
    def rounded(weight):
        weight = weight.to(DEVICE.place)  # whose division may break a tie another way
        scales = weight.abs().amax(1, keepdim=True) / 127
        return ((weight / scales).round() * scales).cpu()

    table, gate, up = (noise(101, 48, seed=i).to(dtype).float() / 4 for i in range(3))
    backend, tokens = TritonBackend(DEVICE, dtype, int8=True), np.arange(count) * 7 % 101
    ops = Ops(backend, None, send(records(count, token=tokens)), None)
    x, expected = ops.embed(backend.matrix(table)), rounded(table)[tokens]
    assert distance(x.cpu(), expected) < 1e-6
    matrix = backend.gated_matrix(gate, up)
    expected = torch.nn.functional.silu(expected @ rounded(gate).T) * (expected @ rounded(up).T)
    assert distance(ops.linear(x, matrix).float().cpu(), expected) < TOLERANCE[dtype]
    assert matrix.nbytes == 2 * 101 * 48


@pytest.mark.parametrize("name", operations.GATED)
def test_gates_with_bias_and_gain(dtype, name):
    check_rowwise(dtype, *operations.GATED[name])


def test_products_of_elements(dtype):
    check_rowwise(dtype, *operations.PRODUCTS)


@pytest.mark.parametrize("name", operations.EXPERTS)
def test_experts_alone_and_together(dtype, name):
    define, widths = operations.EXPERTS[name]
    count = 300 if ON_GPU else 19
    check_rowwise(dtype, define, widths, count)
    backend, tally = TritonBackend(DEVICE, dtype), send(np.zeros(1, np.int32))
    stage, inputs = define(backend), [send(noise(count, width)) for width in widths]

    def run(rows, padding):
        ops = Ops(backend, None, send(records(rows, padding)), None, experts_read=tally.zero_())
        return ops.value(*stage(ops, *(x[: rows + padding] for x in inputs)))[:rows]

    assert torch.equal(run(count, 0)[:1], run(1, 3))
    assert tally.item() == int(name[0])


def test_the_delta_rule_cut_anywhere_and_resumed_from_a_snapshot(dtype):
    seats, states = np.array([0] * 6 + [1] * 2), (4, operations.DELTA_STATE)
    sources, targets = np.array([[0, 1, 1, 1, 2, 2, 0, 3], [1, 1, 1, 2, 2, 2, 3, 3]])
    inputs = [noise(8, width, seed=width) for width in operations.DELTA_WIDTHS]
    rows, table = Rows(seats, seats, seats, sources, targets), np.zeros((1, 1), np.int32)
    expected = reference(dtype, operations.delta_rule, rows, inputs, one_group(), table, states)
    backend = TritonBackend(DEVICE, dtype)
    cache, stage = (
        Cache(one_group(), 1, send(table), dtype, 1, states),
        operations.delta_rule(backend),
    )

    def run(part):
        columns = {"seat": seats[part], "source": sources[part], "target": targets[part]}
        ops = Ops(backend, cache, send(records(len(seats[part]), **columns)), None)
        return stage(ops, *(send(x[part]) for x in inputs))[0].cpu()

    whole = run(slice(8))
    assert distance(whole, expected) < 2e-5
    assert torch.equal(torch.cat([run(slice(3, 5)), run(slice(5, 6))]), whole[3:6])


def test_embedding(dtype):
    def define(backend):
        table = backend.matrix(noise(101, 37))
        return lambda ops: [ops.embed(table, 2.0)]

    check_rowwise(dtype, define, [])


def test_rotation_far_into_a_context(dtype):
    def define(backend):
        rotary = backend.rotary(noise(9).abs(), 1.2)
        return lambda ops: [ops.rotation(rotary)]

    check_rowwise(dtype, define, [])


def test_a_product_in_fixed_order_has_the_same_bits_with_any_tile(dtype):
    outputs, inputs, counts = (
        (6144, 4096, [1, 17, 64, 100, 200, 300, 700]) if ON_GPU else (40, 32, [1, 17])
    )
    x = noise(2048 if ON_GPU else 70, inputs).to(DEVICE.place, dtype)
    weight = noise(outputs, inputs, seed=1).to(DEVICE.place, dtype)

    def last(count):
        tile = choose_tile(count, outputs, inputs, dtype, DEVICE.processors)
        return product(x[-count:], Matrix(weight), torch.float32, tile)

    whole = last(len(x))
    assert distance(whole.cpu(), (x.double() @ weight.double().T).cpu()) < 1e-4
    for count in counts:
        assert torch.equal(last(count), whole[-count:])


SHAPES = [(6, 2, 10, None, False), (1, 1, 96, 70, True), (20, 1, 16, 5, False)]
SHAPES += [(2, 1, 20, 33, "all")]
REAL_SHAPES = [(32, 8, 128, None, False), (55, 55, 96, None, False), (8, 4, 256, 300, True)]
REAL_SHAPES += [(28, 4, 128, 1000, False), (9, 3, 64, None, False)]


@pytest.mark.parametrize(
    ("query_heads", "heads", "size", "window", "extras"), SHAPES + REAL_SHAPES * ON_GPU
)
def test_attention_over_scattered_slots(dtype, query_heads, heads, size, window, extras):
    """A long line whose start is cached already, and a short one, with NaN in all else."""
    length, fresh = (3000, 200) if ON_GPU else (300, 6)
    shape, width = one_group(heads, size, window), (query_heads + 2 * heads) * size
    table = 1 + np.random.default_rng(0).permutation(3 * length).astype(np.int32).reshape(3, -1)
    positions = np.concatenate([np.arange(length), np.arange(3)])
    lines = np.repeat([2, 0], [length, 3])
    qkv = noise(len(lines), width).to(dtype).float()

    define = operations.attention(query_heads, size, extras)
    expected = reference(dtype, define, Rows(positions, positions, lines), [qkv], shape, table)
    backend = TritonBackend(DEVICE, dtype)
    cache, stage = (
        Cache(shape, 3 * length + 1, send(table), dtype, DEVICE.processors),
        define(backend),
    )
    cache.data.fill_(np.nan)
    cache.arrivals = cache.arrivals.new_zeros(heads * (length + 9))

    def run(rows, lanes=16, parts=1, crowded=False, attends=True):
        at, line = positions[rows], lines[rows]
        batch = records(len(rows), 2, position=at, line=line, slot=table[line, at])
        tiling = Tiling.of(len(batch), 2, query_heads // heads, lanes, 0)
        tiling = tiling._replace(parts=parts, crowded=crowded)
        bounds = np.flatnonzero(np.diff(line, prepend=-1, append=-1))
        if attends:
            write_tiles(batch, bounds[:-1], np.diff(bounds), tiling)
        else:
            tiling = tiling._replace(tiles=1)
        x = send(torch.cat([qkv[rows], torch.full((2, width), np.nan)]))
        return stage(Ops(backend, cache, send(batch), tiling), x)[0][: len(rows)].float().cpu()

    run(np.arange(length - fresh), attends=False)
    rows = np.arange(length - fresh, length + 3)
    tall = 64 if dtype == torch.bfloat16 else 16
    whole = run(rows, tall)
    assert distance(whole, expected[rows]) < TOLERANCE[dtype] * (1 + (extras == "all"))
    for way in [(16, 16), (16, 3), (16, 1), (16, 1, True), (tall, 4)] if ON_GPU else [(16, 3)]:
        assert torch.equal(run(rows, *way), whole)
    assert not cache.arrivals.any()
    for part in ([fresh - 1], [0, 2, fresh + 1]):  # as a resumed span does, with a gap
        assert torch.equal(run(rows[part], tall), whole[part])
    written = cache.data.isfinite().all(2)
    assert (written[:2].sum(), written[2:].sum()) == (0, 2 * len(lines))


@pytest.mark.parametrize("name", operations.ENCODER)
def test_an_encoders_operations(dtype, name, monkeypatch):
    if not ON_GPU:  # unlike a tensor core, the interpreter rounds once for each tile of inputs
        tile = choose_tile(16, 64, 64, dtype, DEVICE.processors)
        monkeypatch.setattr("depthbatch.backends.cuda.backend.choose_tile", lambda *_: tile)
    backend, plain = TritonBackend(DEVICE, dtype), ReferenceBackend(dtype)
    operations.check_packed(
        name,
        lambda define, *sizes: EagerStage(backend, define(backend), *sizes),
        lambda define, *sizes: plain.compile(define(plain), *sizes),
        [5, 1, 530, 16, 257] if ON_GPU else [3, 67, 1],
        2e-5 if dtype == torch.float32 else 0.02,
    )
