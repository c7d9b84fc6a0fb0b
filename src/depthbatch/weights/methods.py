"""Quantized safetensors: AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4.

A quantized matrix is several tensors under one name, and their suffixes and shapes tell its format.
So layers that a checkpoint leaves unquantized, or quantizes otherwise, need no list.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats
from depthbatch.core.errors import ConfigError
from depthbatch.weights.formats import FP4_TABLE, FP4_ZERO, Quantized, to_floats, unpack_bits
from depthbatch.weights.stored import FLOAT_TYPES, Tensor
from depthbatch.weights.weight import Weight

# For activations and the cache, which we keep wider than any of these methods does.
_UNNEEDED = (
    ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale",
    ".input_scale_ub", ".q_scale", ".k_scale", ".v_scale", ".kv_scale",
)  # fmt: skip
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs is in its word
_FP4 = Quantized(4, 16, "e4m3", FP4_ZERO, table=FP4_TABLE)

_Rows = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class Method:
    """What `quantization_config` says that the tensors don't."""

    name: str = ""
    bits: int = 0  # the fewest of any layer
    group: int = 0  # inputs that share a scale, where the last group may be short
    block_rows: int = 0
    zeros_less_one: bool = False  # GPTQ's first convention


def gather_weights(tensors: dict[str, Tensor], method: Method) -> dict[str, Weight]:
    left = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNNEEDED)}
    weights = {}
    for name in list(left):
        if name in left and (found := _reader(name, left, method)):
            prefix, read = found
            parts = _Parts(prefix, left, method)
            weights[name if read is _inkling else f"{prefix.rstrip('._')}.weight"] = read(parts)
    return {name: tensor.weight() for name, tensor in left.items()} | weights


def _reader(
    name: str, tensors: dict[str, Tensor], method: Method
) -> tuple[str, Callable[["_Parts"], Weight]] | None:
    """If this tensor holds a matrix's codes: the prefix of its fellows' names, and their reader."""
    kind, prefix = tensors[name].kind, name[: name.rfind(".") + 1]
    if name.endswith(".qweight"):
        if method.name not in ("awq", "gptq"):
            raise ConfigError(f"{name} is AWQ's or GPTQ's, but quantization_config names neither")
        return prefix, _awq if method.name == "awq" else _gptq
    if name.endswith("_blocks") and kind == "uint8":
        return name.removesuffix("blocks"), _gpt_oss
    if name.endswith(".weight_packed"):
        return prefix, _fp4 if kind == "uint8" else _packed_integers
    has_scale = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    if name.endswith(".weight") and has_scale and kind not in FLOAT_TYPES:
        return prefix, _fp4 if kind == "uint8" else _eight_bits
    if name.endswith("_weight") and has_scale and kind not in FLOAT_TYPES:
        return name.removesuffix("weight"), _inkling
    return None


class _Parts:
    """Takes one matrix's tensors, and checks that they fit each other."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor], method: Method) -> None:
        self._prefix, self._tensors, self.method = prefix, tensors, method
        self._origins = [repr(method)]

    def __contains__(self, suffix: str) -> bool:
        return self._prefix + suffix in self._tensors

    def take(self, suffix: str, *kinds: str, axes: int | None = None) -> Tensor:
        if (tensor := self._tensors.pop(self._prefix + suffix, None)) is None:
            raise ConfigError(f"the checkpoint has no tensor {self._prefix}{suffix}")
        if tensor.kind not in kinds or axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
            found = f"{tensor.kind} of shape {list(tensor.shape)}"
            raise ConfigError(f"{self._prefix}{suffix} is {found}, which is not implemented")
        self._origins.append(tensor.origin)
        return tensor

    def require(self, fits: bool, suffix: str) -> None:
        if not fits:
            raise ConfigError(f"{self._prefix}{suffix} does not fit the tensors beside it")

    def group_size(self, inputs: int, groups: int, suffix: str) -> int:
        group = self.method.group
        if not group or -(-inputs // group) != groups:
            self.require(inputs % groups == 0, suffix)
            return inputs // groups
        return group

    def weight(self, format: Quantized, shape: tuple[int, ...], **fields: _Rows) -> Weight:
        """If the last group is short, all are cut into smaller ones that share their numbers."""
        inputs, stored = shape[-1], format.group
        format = replace(format, group=math.gcd(inputs, stored))
        groups = np.arange(0, inputs, format.group) // stored

        def read(start: int, stop: int) -> NDArray[Any]:
            rows = {name: field(start, stop) for name, field in fields.items()}
            shared = {name: rows[name][:, groups] for name in format.group_fields}
            return format.rows(stop - start, **rows | shared)

        return Weight(format, shape, read, " and ".join(self._origins))


def _awq(parts: _Parts) -> Weight:
    """Its tensors are [input, output], with eight outputs in a word."""
    codes, zeros = (parts.take(name, "int32", axes=2) for name in ("qweight", "qzeros"))
    scales = parts.take("scales", *FLOAT_TYPES[:3], axes=2)
    (inputs, words), (groups, outputs) = codes.shape, scales.shape
    parts.require(outputs == 8 * words and zeros.shape == (groups, words), "scales")

    def by_output(tensor: Tensor) -> _Rows:
        def read(start: int, stop: int) -> NDArray[Any]:
            nibbles = unpack_bits(tensor.array()[:, start // 8 : -(-stop // 8)], 4)
            ordered = nibbles.reshape(len(nibbles), -1, 8)[..., _AWQ_NIBBLES]
            return ordered.reshape(len(nibbles), -1)[:, start % 8 :][:, : stop - start].T

        return read

    format = Quantized(4, parts.group_size(inputs, groups, "scales"), scales.kind, has_zeros=True)
    fields = {"codes": by_output(codes), "zeros": by_output(zeros), "scales": _columns(scales)}
    return parts.weight(format, (outputs, inputs), **fields)


def _gptq(parts: _Parts) -> Weight:
    """Its tensors are [input, output]. Codes are packed along inputs, and zeros along outputs."""
    codes, zeros = (parts.take(name, "int32", axes=2) for name in ("qweight", "qzeros"))
    scales = parts.take("scales", *FLOAT_TYPES[:3], axes=2)
    (words, outputs), groups = codes.shape, scales.shape[0]
    bits = 32 * zeros.shape[1] // outputs
    parts.require(bits in (2, 3, 4, 8) and zeros.shape[0] == groups, "qzeros")
    parts.require(scales.shape[1] == outputs, "scales")
    inputs = 32 * words // bits

    def read_zeros(start: int, stop: int) -> NDArray[Any]:
        packed, missing = zeros.array().view(np.uint32), int(parts.method.zeros_less_one)
        if missing and bits != 3:  # it was taken from whole words, so a zero of 0 borrowed
            packed, missing = packed + np.uint32(0xFFFFFFFF // (2**bits - 1)), 0
        return (unpack_bits(packed, bits)[:, start:stop].T + missing) & (1 << bits) - 1

    def read_codes(start: int, stop: int) -> NDArray[Any]:
        return unpack_bits(_columns(codes)(start, stop), bits)

    format = Quantized(
        bits, parts.group_size(inputs, groups, "scales"), scales.kind, has_zeros=True
    )
    fields = {"zeros": read_zeros, "scales": _columns(scales)}
    return _in_act_order(parts, "g_idx", format, (outputs, inputs), read_codes, fields)


def _packed_integers(parts: _Parts) -> Weight:
    """Of compressed-tensors. Codes are packed along inputs, and zeros along outputs."""
    codes = parts.take("weight_packed", "int32", axes=2)
    shape = parts.take("weight_shape", "int32", "int64", axes=1).array().tolist()
    parts.require(len(shape) == 2 and shape[0] == codes.shape[0] and shape[1] > 0, "weight_shape")
    outputs, inputs = shape
    bits = 32 * codes.shape[1] // inputs
    parts.require(1 <= bits <= 8 and -(-inputs * bits // 32) == codes.shape[1], "weight_packed")
    scales = parts.take("weight_scale", *FLOAT_TYPES[:3])
    group, read_scales = _spread(parts, scales, outputs, inputs)
    format, fields = Quantized(bits, group, scales.kind, 1 << bits - 1), {"scales": read_scales}
    if "weight_zero_point" in parts:
        zeros = parts.take("weight_zero_point", "int32", axes=2)
        expected = -(-outputs * bits // 32), -(-inputs // group)
        parts.require(zeros.shape == expected, "weight_zero_point")
        format = replace(format, zero=0, has_zeros=True)
        fields["zeros"] = lambda start, stop: unpack_bits(zeros.array().T, bits).T[start:stop]

    def read_codes(start: int, stop: int) -> NDArray[Any]:
        return unpack_bits(codes.array()[start:stop], bits)[:, :inputs]

    return _in_act_order(parts, "weight_g_idx", format, (outputs, inputs), read_codes, fields)


def _in_act_order(
    parts: _Parts,
    suffix: str,
    format: Quantized,
    shape: tuple[int, int],
    codes: _Rows,
    fields: dict[str, _Rows],
) -> Weight:
    """With act-order, a tensor names each input's group. Sorting by it brings groups together."""
    in_order = np.arange(shape[1]) // format.group
    groups = parts.take(suffix, "int32", "int64").array() if suffix in parts else in_order
    if np.array_equal(groups, in_order):
        return parts.weight(format, shape, codes=codes, **fields)
    order = groups.argsort(kind="stable")
    parts.require(groups.ndim == 1 and np.array_equal(groups[order], in_order), suffix)
    weight = parts.weight(format, shape, codes=lambda *rows: codes(*rows)[:, order], **fields)
    return weight.with_inputs_from(order)


def _eight_bits(parts: _Parts) -> Weight:
    """FP8 or int8, with a scale for the tensor, each output, each group or each block."""
    codes = parts.take("weight", "e4m3", "int8", axes=2)
    # Despite its name, the second multiplies too.
    name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
    scales = parts.take(name, *FLOAT_TYPES[:3], "e8m0", "uint8")
    outputs, inputs = codes.shape
    group, read_scales = _spread(parts, scales, outputs, inputs)
    scale_type = "e8m0" if scales.kind == "uint8" else scales.kind
    fields = {"scales": read_scales, "codes": lambda start, stop: codes.array()[start:stop]}
    if codes.kind == "e4m3":
        return parts.weight(Quantized(8, group, scale_type, is_fp8=True), codes.shape, **fields)

    def unsigned(read: _Rows) -> _Rows:
        return lambda start, stop: read(start, stop).view(np.uint8) ^ 128

    format, fields["codes"] = Quantized(8, group, scale_type, 128), unsigned(fields["codes"])
    if "weight_zero_point" in parts:
        zeros = parts.take("weight_zero_point", "int8")
        parts.require(zeros.shape == scales.shape, "weight_zero_point")
        format = replace(format, zero=0, has_zeros=True)
        fields["zeros"] = unsigned(_spread(parts, zeros, outputs, inputs)[1])
    return parts.weight(format, codes.shape, **fields)


def _fp4(parts: _Parts) -> Weight:
    """NVFP4 has a scale for the tensor too, which ModelOpt multiplies by and others divide by."""
    codes = parts.take("weight_packed" if "weight_packed" in parts else "weight", "uint8", axes=2)
    scales = parts.take("weight_scale", "e4m3", "e8m0", "uint8", axes=2)
    if scales.kind != "e4m3":
        factor = 1.0
    elif "weight_scale_2" in parts:
        factor = _single(parts, "weight_scale_2")
    else:
        factor = 1 / _single(parts, "weight_global_scale")
    return _fp4_weight(parts, codes, scales, (codes.shape[0], 2 * codes.shape[1]), factor)


def _gpt_oss(parts: _Parts) -> Weight:
    """All of a layer's experts, as [expert, output, group, 16 bytes]."""
    codes, scales = parts.take("blocks", "uint8", axes=4), parts.take("scales", "uint8", axes=3)
    *rows, groups, size = codes.shape
    return _fp4_weight(parts, codes, scales, (*rows, 2 * groups * size), 1.0)


def _inkling(parts: _Parts) -> Weight:
    """All of a layer's experts: in NVFP4 with a scale for each expert, or else in MXFP8."""
    if "weight_amax" not in parts:
        codes = parts.take("weight", "e4m3", axes=3)
        scales = parts.take("weight_scale", "e8m0", "uint8", axes=3)
        parts.require((*scales.shape[:2], 32 * scales.shape[2]) == codes.shape, "weight_scale")
        return parts.weight(
            Quantized(8, 32, "e8m0", is_fp8=True),
            codes.shape,
            codes=lambda start, stop: codes.array()[start:stop],
            scales=lambda start, stop: scales.array()[start:stop],
        )
    codes, scales = (
        parts.take("weight", "uint8", axes=3),
        parts.take("weight_scale", "e4m3", axes=3),
    )
    experts, rows, size = codes.shape
    largest, divisor = (
        parts.take(name, *FLOAT_TYPES) for name in ("weight_amax", "weight_outer_scale_denominator")
    )
    parts.require(largest.shape == (experts,), "weight_amax")
    parts.require(divisor.shape in ((), (1,), (experts,)), "weight_outer_scale_denominator")
    factors = to_floats(largest.kind, largest.array()) / to_floats(divisor.kind, divisor.array())
    return _fp4_weight(parts, codes, scales, (experts, rows, 2 * size), factors.repeat(rows))


def _fp4_weight(
    parts: _Parts, codes: Tensor, scales: Tensor, shape: tuple[int, ...], factor: float | Floats
) -> Weight:
    """`factor` is one for all rows, or one for each."""
    halves = np.broadcast_to(factor / 2, math.prod(shape[:-1]))
    group, kind = (16, "e4m3") if scales.kind == "e4m3" else (32, "e8m0")
    parts.require((*scales.shape[:-1], scales.shape[-1] * group) == shape, "weight_scale")
    return parts.weight(
        replace(_FP4, group=group, scale_type=kind, block=shape[-1], block_type="float32"),
        shape,
        codes=lambda start, stop: unpack_bits(
            codes.array().reshape(-1, shape[-1] // 2)[start:stop], 4
        ),
        scales=lambda start, stop: scales.array()[start:stop],
        block_scales=lambda start, stop: halves[start:stop],
    )


def _single(parts: _Parts, suffix: str) -> float:
    tensor = parts.take(suffix, *FLOAT_TYPES)
    parts.require(math.prod(tensor.shape) == 1 and tensor.number() != 0, suffix)
    return tensor.number()


def _spread(parts: _Parts, tensor: Tensor, outputs: int, inputs: int) -> tuple[int, _Rows]:
    """Of scales that may be shared by rows too: the group size, and each row's scales."""
    parts.require(len(tensor.shape) <= 2, "weight_scale")
    height, groups = (*tensor.shape, 1, 1)[:2]
    rows = 1 if height == outputs else outputs if height == 1 else parts.method.block_rows
    parts.require(rows > 0 and -(-outputs // rows) == height, "weight_scale")

    def read(start: int, stop: int) -> NDArray[Any]:
        return tensor.array().reshape(height, groups)[np.arange(start, stop) // rows]

    return parts.group_size(inputs, groups, "weight_scale"), read


def _columns(tensor: Tensor) -> _Rows:
    return lambda start, stop: tensor.array()[:, start:stop].T
