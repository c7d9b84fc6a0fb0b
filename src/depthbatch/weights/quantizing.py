"""Rounds floats to few bits as they load, for `--quantization int4` and `fp8`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats
from depthbatch.weights.formats import FP8_LARGEST, UNIT, Quantized, to_floats, to_fp8
from depthbatch.weights.weight import Weight, derived

INT8 = Quantized(8, UNIT, "float32", 128)
_BLOCK = 256
_REFITS = 4
_TINY = np.float32(1e-30)


def to_fp8_rows(weight: Weight) -> Weight:
    """With a scale for each output."""
    format = Quantized(8, weight.shape[1], "float32", is_fp8=True)

    def encode(values: Floats) -> NDArray[Any]:
        scales = np.maximum(np.abs(values).max(1, keepdims=True) / FP8_LARGEST, _TINY)
        return format.rows(len(values), codes=to_fp8(values / scales), scales=scales)

    return _encoded(weight, format, encode)


def to_int8_groups(weight: Weight) -> Weight:
    def encode(values: Floats) -> NDArray[Any]:
        groups = values.reshape(-1, UNIT)
        scales = np.maximum(np.abs(groups).max(1, keepdims=True) / 127, _TINY)
        return INT8.rows(len(values), codes=np.rint(groups / scales) + 128, scales=scales)

    return _encoded(weight, INT8, encode)


def to_few_bits(weight: Weight, bits: int) -> Weight:
    """Groups of 32 have a scale and an offset of a byte each, in units that their block sets."""
    block, top = math.gcd(weight.shape[1], _BLOCK), 2**bits - 1
    format = Quantized(bits, UNIT, "uint8", has_offsets=True, block=block, activation_bits=8)

    def in_bytes(values: Floats) -> tuple[Floats, Floats, Floats]:
        """The bytes, their blocks' units, and the values that they stand for."""
        blocks = values.reshape(-1, block // UNIT)
        # Raised a little, so that rounding to 16 bits never leaves a unit too small.
        units = (blocks.max(1, keepdims=True) / 254.5 + 2.0**-24).astype(np.float16)
        counts = np.rint(blocks / units)
        return counts, units, (counts * units).reshape(-1)

    def encode(values: Floats) -> NDArray[Any]:
        groups = np.ascontiguousarray(values.reshape(-1, UNIT).T)  # so that NumPy's loops are long
        scale, offset = _fit(groups, top)
        scales, block_scales, scale = in_bytes(scale)
        offsets, block_offsets, offset = in_bytes(offset)
        return format.rows(
            len(values), codes=_nearest(groups, scale, offset, top).T, scales=scales,
            offsets=offsets, block_scales=block_scales, block_offsets=block_offsets,
        )  # fmt: skip

    return _encoded(weight, format, encode)


def _fit(groups: Floats, top: int) -> tuple[Floats, Floats]:
    """Each column's scale and offset: round to them, fit them by least squares, and repeat.

    Large weights count for more, since their errors cost a model more.
    """
    offset = np.maximum(-groups.min(0), 0)
    scale = (groups.max(0) + offset) / top
    shares = np.abs(groups) + np.sqrt(np.square(groups).mean(0)) + _TINY
    shares /= shares.sum(0)
    mean = np.einsum("ij,ij->j", shares, groups)
    for _ in range(_REFITS):
        codes = _nearest(groups, scale, offset, top)
        mean_code = np.einsum("ij,ij->j", shares, codes)
        codes -= mean_code
        weighted = shares * codes
        variance = np.einsum("ij,ij->j", weighted, codes)
        slope = np.einsum("ij,ij->j", weighted, groups) / np.maximum(variance, _TINY)
        is_usable = (variance > 1e-3) & (slope * mean_code >= mean)
        scale = np.where(is_usable, slope, scale)
        offset = np.where(is_usable, slope * mean_code - mean, offset)
    return scale, offset


def _nearest(groups: Floats, scale: Floats, offset: Floats, top: int) -> Floats:
    codes: Floats = groups + offset
    codes /= np.maximum(scale, _TINY)
    return np.asarray(np.clip(np.rint(codes, out=codes), 0, top, out=codes))


def _encoded(weight: Weight, format: Quantized, encode: Callable[[Floats], NDArray[Any]]) -> Weight:
    """Rows that no kernel would read stay as they are."""
    if not format.has_kernels(weight.shape[1]):
        return weight

    def read(start: int, stop: int) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # a NaN reaches the scales, and fails only its requests
            return encode(to_floats(weight.format, weight.read(start, stop)))

    return Weight(format, weight.shape, read, derived(repr(format), weight))
