"""Operations with every option on, at sizes that fit no tile. The CPU's and GPU's tests share them.

Each takes a back end, and gives a stage for it.
"""

import numpy as np
import torch

from depthbatch.backends.interface import (
    GELU_TANH,
    SIGMOID,
    SILU,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    PackedAttention,
    Rows,
)

CLAMPED = Activation("swish", 1.702, limit=0.7, shift=1.0)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def gated(activation):
    def define(backend):
        gate, up, gain = noise(70, 45, seed=1) / 5, noise(70, 45) / 5, noise(140, seed=2).numpy()
        matrix = backend.gated_matrix(gate, up, activation, noise(140, seed=3), gain)
        return lambda ops, x: [ops.linear(x, matrix)]

    return define, [45]


def products(backend):
    vector, scalar = backend.vector(noise(37)), backend.vector(torch.tensor([3.0]))

    def stage(ops, x, y, single):
        x = ops.multiply(ops.multiply(x, y, GELU_TANH, add=y), vector)
        return [ops.multiply(ops.multiply(single, x, SIGMOID), scalar, Activation("tanh", 0.4))]

    return stage


def experts(count, top_k, renormalize):
    def define(backend):
        gate_up = [
            backend.gated_matrix(
                noise(50, 33, seed=i) / 6, noise(50, 33, seed=-i) / 6, CLAMPED, noise(100, seed=i)
            )
            for i in range(1, count + 1)
        ]
        down = [
            backend.matrix(noise(33, 50, seed=i) / 7, noise(33, seed=i), 1 / (1 + i))
            for i in range(count)
        ]
        layer = Experts(backend.stack(gate_up), backend.stack(down), top_k, renormalize)
        return lambda ops, x, logits, add: [ops.experts(x, logits, layer, add)]

    return define, [33, count, 33]


GATED = {"gelu": gated(GELU_TANH), "clamped": gated(CLAMPED)}
PRODUCTS = products, [37, 37, 1]
EXPERTS = {"2 of 2": experts(2, 2, True), "3 of 11": experts(11, 3, False)}


def attention(query_heads, size, extras):
    """With `extras`, it also has a second layer that reads the first one's cache."""

    def define(backend):
        def vector(count, seed):
            return backend.vector(noise(count, seed=seed))

        details = {}
        if extras:
            details = {"query_norm": vector(size, 1), "key_norm": vector(size, 2), "epsilon": 1e-6}
        if extras == "all":
            details |= {"value_norm": vector(size, 3), "sinks": vector(query_heads, 4)}
            details |= {"query_gain": vector(query_heads * size, 5), "growth": 0.3, "period": 20}
            details |= {"scale": 0.07}
        layer, reader = (
            Attention(1, query_heads, **details),
            Attention(1, query_heads, stores=False),
        )
        rotary = backend.rotary(noise(size // (5 if extras == "all" else 2)).abs())

        def stage(ops, x):
            y = ops.attention(x, ops.rotation(rotary), layer)
            return [ops.attention(y, None, reader) if extras == "all" else y]

        return stage

    return define


DELTA_WIDTHS, DELTA_STATE = [2 * 2 * 20 + 4 * 70, 8, 4 * 70, 3 * 4], 1088 + 4 * 20 * 128


def delta_rule(backend):
    """After a convolution whose weights each row adds to."""
    convolution = Convolution(360, 4, backend.vector(noise(4, 360) / 2), SILU)
    vectors = -noise(4, seed=1).abs() / 4, noise(4, seed=2), noise(70, seed=3)
    layer = DeltaRule(2, 4, 20, 70, *map(backend.vector, vectors), 1e-6, convolution.state_floats)
    assert layer.state_offset + 4 * layer.matrix_floats == DELTA_STATE
    return lambda ops, qkv, gates, z, extra: [
        ops.delta_rule(ops.convolve(qkv, convolution, extra), gates, z, layer)
    ]


def encoder_layer(activation):
    def define(backend):
        up = backend.matrix(noise(150, 48, seed=1) / 7, noise(150, seed=2))
        down = backend.matrix(noise(37, 150, seed=3) / 12, noise(37, seed=4))
        first, second = (
            [backend.vector(noise(width, seed=seed)) for seed in (5, 6)] for width in (48, 37)
        )
        places = backend.vector(noise(5, 48))

        def stage(ops, x, add):
            x = ops.layer_norm(ops.add_places(x, places), *first, 0.1)
            x = ops.feed_forward(x, up, Activation(activation), down, add)
            return [ops.layer_norm(x, *second, 1e-12)]

        return stage

    return define, [48, 37]


def packed_attention(query_heads, heads, size, kind):
    def define(backend):
        details = {}
        if kind == "biased":
            details = {"biases": backend.vector(noise(query_heads, 2 * 600 + 1))}
        elif kind == "causal":
            query_norm, key_norm = (backend.vector(noise(size, seed=seed)) for seed in (1, 2))
            details = {"causal": True, "query_norm": query_norm, "key_norm": key_norm}
        layer = PackedAttention(query_heads, heads, size, epsilon=1e-6, **details)
        rotary = backend.rotary(noise(size // 2).abs() / 9) if kind == "causal" else None
        return lambda ops, qkv: [ops.packed_attention(qkv, rotary and ops.rotation(rotary), layer)]

    return define, [(query_heads + 2 * heads) * size]


ENCODER = {
    "gelu": encoder_layer("gelu"),
    "relu": encoder_layer("relu"),
    "plain attention": packed_attention(2, 2, 32, "plain"),
    "biased attention": packed_attention(2, 2, 21, "biased"),
    "causal attention": packed_attention(4, 2, 20, "causal"),
}


def check_packed(name, compile_ours, compile_reference, lengths, tolerance):
    """Close to the reference; and a sequence has the same bits alone and among others."""
    define, widths = ENCODER[name]
    positions = np.concatenate([np.arange(length) for length in lengths])
    inputs = [noise(len(positions), width, seed=width).numpy() for width in widths]

    def run(stage, rows):
        own = positions[rows]
        return stage(Rows(own * 0, own, own * 0, places=own % 5), *(x[rows] for x in inputs))[0]

    ours, reference = (
        make(define, widths, len(positions)) for make in (compile_ours, compile_reference)
    )
    whole, expected = run(ours, slice(None)).copy(), run(reference, slice(None))
    errors = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        rows = slice(end - length, end)
        np.testing.assert_array_equal(run(ours, rows), whole[rows])
