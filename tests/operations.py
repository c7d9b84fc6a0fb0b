"""Operations with every option on, at sizes that fit no tile. The CPU's and GPU's tests share them.

Each takes a back end, and gives a stage for it.
"""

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
