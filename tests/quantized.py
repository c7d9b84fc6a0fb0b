"""Random weights in every inner format, and operations on them. The CPU and the GPU share these."""

from dataclasses import replace

import numpy as np

from depthbatch.backends.interface import Experts
from depthbatch.weights.formats import FP4_TABLE, FP4_ZERO, Quantized, numpy_type, to_bfloat16
from depthbatch.weights.gguf.blocks import _TYPES
from depthbatch.weights.weight import Weight, concat
from tests.operations import CLAMPED, noise

INPUTS = 768
FORMATS = {name: format for name, (format, *_) in _TYPES.items()} | {
    "awq": Quantized(4, 128, "float16", has_zeros=True),
    "gptq3": Quantized(3, 96, "float16", has_zeros=True),
    "w8": Quantized(8, INPUTS, "bfloat16", 128),
    "fp8": Quantized(8, 128, "float32", is_fp8=True),
    "nvfp4": Quantized(
        4, 16, "e4m3", FP4_ZERO, block=INPUTS, block_type="float32", table=FP4_TABLE
    ),
    "int6": Quantized(6, 32, "uint8", has_offsets=True, block=64, activation_bits=8),
}


def random_weight(name, outputs, seed=0, ordered=False, inputs=INPUTS):
    """Its first row has the largest codes, which sums must not overflow on."""
    format, generator = FORMATS[name], np.random.default_rng(seed)
    rows = np.zeros(outputs, format.row_type(inputs))
    for field, kind in (format.group_fields | format.block_fields).items():
        sizes = generator.uniform(0.2, 1, rows[field].shape).astype(np.float32)
        by_kind = {"bfloat16": to_bfloat16(sizes), "e8m0": 120 + 6 * sizes, "e4m3": 70 * sizes}
        whole = {"uint8": 2**format.bits * sizes, "int8": 100 * sizes - 60}
        rows[field] = (by_kind | whole).get(kind, sizes).astype(numpy_type(kind))
    rows["codes"] = generator.integers(0, 2**format.bits, rows["codes"].shape)
    rows["codes"][0] = np.argmax(format.table) if format.table else 2**format.bits - 1
    if format.is_fp8:
        rows["codes"][rows["codes"] & 127 == 127] -= 1  # NaN
    weight = replace(Weight.of(rows), format=format, shape=(outputs, inputs))
    return weight.with_inputs_from(generator.permutation(inputs)) if ordered else weight


def gain(*weights):
    """Brings results to about 1."""
    return np.concatenate([1 / np.linalg.norm(weight.floats(), axis=1) for weight in weights])


def plain(name, ordered=False):
    def define(backend):
        weight = random_weight(name, 70, ordered=ordered)
        matrix = backend.matrix(weight, noise(70), gain(weight))
        return lambda ops, x, add: [ops.linear(x, matrix, add=add)]

    return define, [INPUTS, 70]


def embedding(name):
    def define(backend):
        table = backend.matrix(random_weight(name, 101))
        return lambda ops: [ops.embed(table)]

    return define, []


def gated(first, second):
    def define(backend):
        parts = random_weight(first, 50), random_weight(second, 50, seed=1)
        matrix = backend.gated_matrix(*parts, CLAMPED, noise(100), gain(*parts))
        return lambda ops, x: [ops.linear(x, matrix)]

    return define, [INPUTS]


def joined(*counts):
    def define(backend):
        weight = concat(*map(random_weight, ("Q4_K", "Q6_K", "awq"), counts))
        matrix = backend.matrix(weight, noise(sum(counts)), gain(weight))
        return lambda ops, x: [ops.linear(x, matrix)]

    return define, [INPUTS]


def experts(name, ordered):
    def define(backend):
        gate_up, down = [], []
        for seed in range(3):
            gate = random_weight(name, INPUTS, seed, ordered and seed > 0)
            up, last = (
                gate.rows(np.arange(INPUTS)[::-1]),
                random_weight(name, INPUTS, seed + 9, ordered),
            )
            gate_up.append(backend.gated_matrix(gate, up, CLAMPED, None, gain(gate, up)))
            down.append(backend.matrix(last, None, gain(last)))
        layer = Experts(backend.stack(gate_up), backend.stack(down), 2)
        return lambda ops, x, logits: [ops.experts(x, logits, layer)]

    return define, [INPUTS, 3]


PRODUCTS = {name: plain(name) for name in FORMATS} | {
    "act-order": plain("awq", ordered=True),
    "gated": gated("Q4_K", "Q4_K"),
    "gated in two formats": gated("IQ4_XS", "Q6_K"),
    "gated beside fp8": gated("fp8", "w8"),
    "joined": joined(64, 128, 30),
    "joined within a panel": joined(10, 20, 30),
    "experts": experts("Q4_K", False),
    "experts in act-order": experts("awq", True),
}
