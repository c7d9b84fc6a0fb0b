"""Activation functions, and the product of two values element by element."""

from typing import Any

from depthbatch.backends.cpu.jit import Record, arguments, floats, kernel, record_at
from depthbatch.backends.cpu.rowwise import task_rows
from depthbatch.backends.cpu.target import LANES
from depthbatch.backends.cpu.vectors import (
    INFINITY,
    ONE,
    ZERO,
    exp,
    gelu,
    load,
    maximum,
    splat,
    store,
)
from depthbatch.backends.interface import Activation

_NONE, _SWISH, _SIGMOID, _TANH, _GELU, _RELU = range(6)
_KINDS = {"swish": _SWISH, "sigmoid": _SIGMOID, "tanh": _TANH, "gelu": _GELU, "relu": _RELU}
ACTIVATION_FLOATS = " ".join(Activation._fields[1:])

MULTIPLY = arguments(
    "x x_stride spreads by by_stride add width out stride activation", ACTIVATION_FLOATS
)
multiply_at = record_at(MULTIPLY)


def activation_arguments(activation: Activation | None) -> dict[str, Any]:
    if activation is None:
        return {}
    numbers = activation._asdict()
    return {"activation": _KINDS[numbers.pop("kind")]} | numbers


@kernel
def activate(op: Record, x: Any) -> Any:
    if op.activation == _NONE:
        return x
    if op.activation == _GELU:
        return gelu(x)
    if op.activation == _RELU:
        return maximum(splat(ZERO), x)
    s = x * (splat(op.slope) + splat(op.cubic) * x * x) if op.cubic else x * splat(op.slope)
    if op.activation == _TANH:
        return _tanh(s)
    return (x if op.activation == _SWISH else splat(ONE)) / (splat(ONE) + exp(splat(ZERO) - s))


@kernel
def _tanh(x: Any) -> Any:
    return splat(ONE) - splat(ONE + ONE) / (splat(ONE) + exp(x + x))


@kernel
def apply_gate(op: Record, gate: Any, up: Any) -> Any:
    if op.gate_cap:
        bent = _tanh(gate / splat(op.gate_cap)) * _tanh(up / splat(op.up_cap))
        return bent * splat(op.gate_cap * op.up_cap) / (splat(ONE) + exp(splat(ZERO) - gate))
    if op.limit < INFINITY:
        zero, lowest = splat(ZERO), splat(-op.limit)
        gate = zero - maximum(lowest, zero - gate)
        up = splat(op.shift) - maximum(lowest, zero - maximum(lowest, up))
    return activate(op, gate) * up


@kernel
def run_multiply(op: Record, task: int) -> None:
    for row in task_rows(op, task):
        x, by = floats(op.x, row * op.x_stride), floats(op.by, row * op.by_stride)
        for i in range(0, op.width, LANES):
            y = activate(op, splat(x[0]) if op.spreads else load(x, i)) * load(by, i)
            if op.add:
                y = y + load(floats(op.add, row * op.stride), i)
            store(floats(op.out, row * op.stride), i, y)
