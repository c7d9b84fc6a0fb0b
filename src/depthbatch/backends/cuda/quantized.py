"""Quantized weights in device memory, and their decoding in registers.

A row of codes is its planes, one after another. Decoded weights meet activations in the model's
own type, so nothing about a row depends on its batch.
"""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from depthbatch.core.host import usable_cores
from depthbatch.weights.formats import Quantized, to_bfloat16, to_floats
from depthbatch.weights.weight import Weight

_ZEROS, _OFFSETS = tl.constexpr(1), tl.constexpr(2)  # what follows each scale, if anything


class Coding(NamedTuple):
    """A format, as a constant of a kernel."""

    bits: int
    group: int
    block: int
    zero: int
    second: int
    is_fp8: bool
    run: int  # a power of two of inputs that always share a group

    @classmethod
    def of(cls, format: Quantized) -> "Coding":
        second = _ZEROS.value * format.has_zeros + _OFFSETS.value * format.has_offsets
        run = math.gcd(format.group, 1 << 10)
        return cls(format.bits, format.group, format.block, format.zero, second, format.is_fp8, run)


def load_codes(
    parts: Sequence[Weight], format: Quantized, place: torch.device
) -> dict[str, Tensor]:
    """The tensors of a `Matrix`, with the parts' rows in turns."""
    tensors: dict[str, Tensor] = {}

    def pack(part: Weight, bounds: tuple[int, int]) -> tuple[slice, dict[str, Tensor]]:
        rows = part.read(*bounds)
        fields = {"weight": torch.from_numpy(_planes(format, rows["codes"]))}
        for name, kinds in ("groups", format.group_fields), ("blocks", format.block_fields):
            if kinds:
                fields[name] = _side_by_side(rows, kinds)
        return slice(*bounds), fields

    with ThreadPoolExecutor(usable_cores()) as pool:  # rounding at load takes the host a while
        for index, part in enumerate(parts):
            for rows, fields in pool.map(functools.partial(pack, part), part.slice_bounds()):
                for name, values in fields.items():
                    if name not in tensors:
                        shape = part.shape[0], len(parts), values.shape[1]
                        tensors[name] = torch.empty(shape, dtype=values.dtype, device=place)
                    tensors[name][rows, index] = values.to(place)
    tensors = {name: tensor.flatten(0, 1) for name, tensor in tensors.items()}
    if format.table:
        tensors["table"] = torch.tensor(format.table, dtype=torch.float32, device=place)
    if format.order:
        tensors["order"] = torch.tensor(format.input_order, device=place)
    return tensors


def _planes(format: Quantized, codes: NDArray[Any]) -> NDArray[np.uint8]:
    planes = []
    for bits in format.planes:
        fields = (codes & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits)
        planes.append(sum(fields[..., i] << i * bits for i in range(8 // bits)))
        codes = codes >> bits % 8
    return np.hstack(planes)


def _side_by_side(rows: NDArray[np.void], kinds: dict[str, str]) -> Tensor:
    """In the scales' type. Where not every card has that, in bfloat16, which holds it exactly."""
    kind = next(iter(kinds.values()))
    values: Any = np.stack([to_floats(kinds[name], rows[name]) for name in kinds], -1)
    values = values.reshape(len(rows), -1)
    if kind in ("bfloat16", "e4m3", "e8m0"):
        return torch.from_numpy(to_bfloat16(values).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values.astype(kind))


@triton.jit
def decode_block(
    codes: tl.tensor, groups: tl.tensor, blocks: tl.tensor, table: tl.tensor,
    row: tl.tensor, real: tl.tensor, left: tl.tensor, inputs: tl.tensor,
    WIDE: tl.constexpr, CODING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows' values from input `left`, in float32, with zeros past the edges."""
    BITS: tl.constexpr = CODING[0]
    GROUP: tl.constexpr = CODING[1]
    BLOCK: tl.constexpr = CODING[2]
    SECOND: tl.constexpr = CODING[4]
    RUN: tl.constexpr = min(CODING[6], WIDE)
    HIGH: tl.constexpr = row.shape[0]
    row = row.to(tl.int64)
    start = codes + row * (inputs // 8 * BITS)
    code = tl.zeros((HIGH, WIDE), tl.int32)
    for i in tl.static_range(4):
        if BITS & (8 >> i):
            code |= _plane(start, real, left, inputs, WIDE, 8 >> i, BITS >> (4 - i) << (4 - i))
    if CODING[5]:
        levels = from_fp8(code)
    elif table is not None:
        levels = tl.load(table + code)
    else:
        levels = code.to(tl.float32)

    first = left + tl.arange(0, WIDE // RUN)[None, :] * RUN
    inside = real & (first < inputs)
    scale, second = _factors(groups, row, first, inputs, inside, GROUP, SECOND != 0)
    if blocks is not None:
        outer, outer_second = _factors(blocks, row, first, inputs, inside, BLOCK, SECOND != 0)
        scale, second = scale * outer, second * outer_second
    levels = levels.reshape(HIGH, WIDE // RUN, RUN)
    if SECOND == _ZEROS:
        levels -= second[:, :, None]
    elif CODING[3] != 0:
        levels -= CODING[3]
    values = levels * scale[:, :, None]
    if SECOND == _OFFSETS:
        values -= second[:, :, None]
    return values.reshape(HIGH, WIDE)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """By way of float16, since cards before Ada cannot convert e4m3."""
    bits = (codes.to(tl.int8).to(tl.int16) << 7) & -0x4080
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """As `to_fp8` in `weights/formats.py` does."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + ((bits >> 20) & 1) + 0x7FFFF) >> 20) - (120 << 3)
    codes = tl.where(size < 2.0**-6, nearest_integer(size * 512.0), normal)
    return codes | tl.where(x < 0, 128, 0)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _plane(
    start: tl.tensor, real: tl.tensor, left: tl.tensor, inputs: tl.tensor,
    WIDE: tl.constexpr, BITS: tl.constexpr, BELOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    COUNT: tl.constexpr = 8 // BITS
    byte = left // COUNT + tl.arange(0, WIDE // COUNT)[None, :]
    octets = tl.load(start + inputs // 8 * BELOW + byte, real & (byte < inputs // COUNT), 0)
    fields = octets.to(tl.int32)[:, :, None] >> (tl.arange(0, COUNT) * BITS)[None, None, :]
    return (fields & ((1 << BITS) - 1)).reshape(start.shape[0], WIDE) << BELOW


@triton.jit
def _factors(
    source: tl.tensor, row: tl.tensor, first: tl.tensor, inputs: tl.tensor, inside: tl.tensor,
    SIZE: tl.constexpr, PAIRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    at = source + (row * (inputs // SIZE) + first // SIZE) * (2 if PAIRED else 1)
    scale = tl.load(at, inside, 0).to(tl.float32)
    second = scale
    if PAIRED:
        second = tl.load(at + 1, inside, 0).to(tl.float32)
    return scale, second


def decode_rows(
    tensors: Sequence[Tensor | None], coding: Coding, inputs: int, indices: Tensor
) -> Tensor:
    out = indices.new_empty(len(indices), inputs, dtype=torch.float32)
    _decode_rows[(len(indices), triton.cdiv(inputs, 256))](
        *tensors, indices.contiguous(), out, inputs, 256, tuple(coding)
    )
    return out


@triton.jit
def _decode_rows(
    codes: tl.tensor, groups: tl.tensor, blocks: tl.tensor, table: tl.tensor, indices: tl.tensor,
    out: tl.tensor, inputs: tl.tensor, WIDE: tl.constexpr, CODING: tl.constexpr,
) -> None:  # fmt: skip
    place, left = tl.program_id(0) + tl.arange(0, 1)[:, None], tl.program_id(1) * WIDE
    row = tl.load(indices + place)
    values = decode_block(codes, groups, blocks, table, row, row >= 0, left, inputs, WIDE, CODING)
    column = left + tl.arange(0, WIDE)[None, :]
    tl.store(out + place.to(tl.int64) * inputs + column, values, column < inputs)
