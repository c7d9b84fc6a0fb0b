"""GGUF's types, each a block of bytes for 32 or 256 inputs, as our `Quantized` formats."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from depthbatch.core.errors import ConfigError
from depthbatch.weights.formats import FP4_TABLE, FP4_ZERO, Quantized, numpy_type, unpack_bits
from depthbatch.weights.gguf.header import Entry
from depthbatch.weights.quantizing import to_int8_groups
from depthbatch.weights.weight import Weight, as_matrix

_Fields = dict[str, NDArray[Any]]
_Split = Callable[[NDArray[Any]], _Fields]

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_IQ4_TABLE = tuple(value + 128 for value in gguf.quants.IQ4_NL.kvalues)


def _small(bits: int, zero: int = 0, **more: Any) -> Quantized:
    return Quantized(bits, 32, "float16", zero, activation_bits=8, **more)


def _large(bits: int, group: int, zero: int = 0, **more: Any) -> Quantized:
    kind = "int8" if zero else "uint8"
    format = Quantized(bits, group, kind, zero, has_offsets=not zero, block=256, activation_bits=8)
    return replace(format, **more)


def _small_fields(b: NDArray[Any]) -> _Fields:
    names = b.dtype.names or ()
    codes = unpack_bits(b["low"], 4, 16)
    if "high" in names:
        codes |= unpack_bits(b["high"], 1) << 4
    return {"codes": codes, "scales": b["d"]} | ({"offsets": -b["m"]} if "m" in names else {})


def _q8_0(b: NDArray[Any]) -> _Fields:
    return {"codes": b["low"] ^ 128, "scales": b["d"]}


def _mxfp4(b: NDArray[Any]) -> _Fields:
    # One less, since our table holds twice the values.
    return {"codes": unpack_bits(b["low"], 4, 16), "scales": np.maximum(b["e"], 1) - 1}


def _q2_k(b: NDArray[Any]) -> _Fields:
    groups = {"scales": b["scales"] & 15, "offsets": b["scales"] >> 4}
    return {"codes": unpack_bits(b["low"], 2, 32), "block_offsets": b["m"]} | groups


def _q3_k(b: NDArray[Any]) -> _Fields:
    scales = unpack_bits(b["scales"][:, :8], 4, 8) | unpack_bits(b["scales"][:, 8:], 2, 4) << 4
    codes = unpack_bits(b["low"], 2, 32) | unpack_bits(b["high"], 1, 32) << 2
    return {"codes": codes, "scales": scales.view(np.int8) - 32}


def _q4_k_or_q5_k(b: NDArray[Any]) -> _Fields:
    """The first four scales and offsets have a byte each. Their top bits belong to the others."""
    scales, offsets, rest = np.split(b["scales"], 3, axis=1)
    codes = unpack_bits(b["low"], 4, 32)
    if "high" in (b.dtype.names or ()):
        codes |= unpack_bits(b["high"], 1, 32) << 4
    return {
        "codes": codes,
        "scales": np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "offsets": np.hstack([offsets & 63, rest >> 4 | offsets >> 6 << 4]),
        "block_offsets": b["m"],
    }


def _q6_k(b: NDArray[Any]) -> _Fields:
    codes = unpack_bits(b["low"], 4, 64) | unpack_bits(b["high"], 2, 32) << 4
    return {"codes": codes, "scales": b["scales"].view(np.int8)}


def _iq4_xs(b: NDArray[Any]) -> _Fields:
    scales = unpack_bits(b["scales"], 4) | unpack_bits(b["high"], 2) << 4
    return {"codes": unpack_bits(b["low"], 4, 16), "scales": scales.view(np.int8) - 32}


# A block's fields in order, with their sizes in bytes. `d` and `m` are 16-bit floats.
_TYPES: dict[str, tuple[Quantized, str, _Split]] = {
    "Q4_0": (_small(4, 8), "d low:16", _small_fields),
    "Q4_1": (_small(4, has_offsets=True), "d m low:16", _small_fields),
    "Q5_0": (_small(5, 16), "d high:4 low:16", _small_fields),
    "Q5_1": (_small(5, has_offsets=True), "d m high:4 low:16", _small_fields),
    "Q8_0": (_small(8, 128), "d low:32", _q8_0),
    "IQ4_NL": (_small(4, 128, table=_IQ4_TABLE), "d low:16", _small_fields),
    "MXFP4": (
        replace(_small(4, FP4_ZERO, table=FP4_TABLE), scale_type="e8m0"),
        "e:1 low:16",
        _mxfp4,
    ),
    "Q2_K": (_large(2, 16), "scales:16 low:64 d m", _q2_k),
    "Q3_K": (_large(3, 16, 4), "high:32 low:64 scales:12 d", _q3_k),
    "Q4_K": (_large(4, 32), "d m scales:12 low:128", _q4_k_or_q5_k),
    "Q5_K": (_large(5, 32), "d m scales:12 high:32 low:128", _q4_k_or_q5_k),
    "Q6_K": (_large(6, 16, 32), "low:128 high:64 scales:16 d", _q6_k),
    "IQ4_XS": (_large(4, 32, 128, table=_IQ4_TABLE), "d high:2 scales:4 low:128", _iq4_xs),
}


def is_widened(type: str) -> bool:
    """Whether we have no kernel for a type, and hold it in 8 bits."""
    return type not in _TYPES and type not in _FLOATS


def weight_of(name: str, entry: Entry) -> Weight:
    """With all but its last axis as rows."""
    type, shape, octets = entry
    if type in _FLOATS:
        return replace(octets, kind=_FLOATS[type], shape=as_matrix(shape)).weight()
    if len(shape) == 1 or is_widened(type):
        return _decoded_by_library(name, entry)
    format, layout, split = _TYPES[type]

    def read(start: int, stop: int) -> NDArray[Any]:
        blocks = octets.array()[start:stop].reshape(-1).view(_block_type(layout))
        outer = {"block_scales": blocks["d"]} if format.block else {}
        return format.rows(stop - start, **split(blocks), **outer)

    return Weight(format, as_matrix(shape), read, octets.origin)


def _decoded_by_library(name: str, entry: Entry) -> Weight:
    kind, octets = gguf.GGMLQuantizationType[entry.type], entry.octets
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise ConfigError(f"{name} has type {entry.type}, which is not implemented") from None
    if len(entry.shape) == 1:
        return Weight.of(gguf.dequantize(octets.array(), kind))

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.asarray(gguf.dequantize(octets.array()[start:stop], kind))

    return to_int8_groups(Weight("float32", as_matrix(entry.shape), read, octets.origin))


@functools.cache
def _block_type(layout: str) -> np.dtype[np.void]:
    fields = [field.partition(":") for field in layout.split()]
    return np.dtype(
        [
            (name, numpy_type("uint8" if size else "float16"), (int(size or 1),))
            for name, _, size in fields
        ]
    )
