"""How a weight's numbers are stored: as floats, or quantized.

Every quantized file maps onto `Quantized` without loss, so the back ends know no file format.
NumPy has no bfloat16 or 8-bit floats, so they are held as their bits. The library that adds them
would lengthen every start by a third.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats, Ints

UNIT = 32  # inputs that kernels decode at once


_CODES = {"codes": "uint8"}
_STORED_AS = {"bfloat16": "uint16", "e4m3": "uint8", "e8m0": "uint8"}


def numpy_type(kind: str) -> np.dtype[Any]:
    return np.dtype(_STORED_AS.get(kind, kind))


def _e4m3() -> Floats:
    exponent, fraction = np.divmod(np.arange(127), 8)
    sizes = np.append(
        (fraction + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10), np.nan
    )
    return np.append(sizes, -sizes).astype(np.float32)


FP8_VALUES = _e4m3()  # by code
FP8_LARGEST = 448.0
FP4_TABLE = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
FP4_ZERO = 12  # with it, the table gives twice each value, which is an integer


@dataclass(frozen=True)
class Quantized:
    """A value is `(level - zero) * scale - offset`. A level is its code, or a table's entry for it.

    Each `group` of a row's inputs has a scale, and perhaps an offset or a zero of its own. If there
    are blocks, scales and offsets are multiplied by those of their block of groups. A row is one
    record of `row_type`, with a byte for each code.
    """

    bits: int
    group: int
    scale_type: str
    zero: int = 0
    has_zeros: bool = False
    has_offsets: bool = False
    block: int = 0
    block_type: str = "float16"
    table: tuple[int, ...] = ()
    is_fp8: bool = False  # a level is then the code as an e4m3 float
    activation_bits: int = 16  # the fewest that its usual runtime multiplies it by
    # If the inputs are stored in another order: for each stored one, which it is. As int32.
    order: bytes = field(default=b"", repr=False)

    @property
    def input_order(self) -> Ints:
        return np.frombuffer(self.order, np.int32)

    @property
    def planes(self) -> tuple[int, ...]:
        """Back ends cut a code into fields that divide a byte, the lowest bits first."""
        return tuple(bits for bits in (8, 4, 2, 1) if self.bits & bits)

    @property
    def group_fields(self) -> dict[str, str]:
        """The number type of all that a group has one of."""
        offsets = {"offsets": self.scale_type} if self.has_offsets else {}
        return (
            {"scales": self.scale_type} | offsets | ({"zeros": "uint8"} if self.has_zeros else {})
        )

    @property
    def block_fields(self) -> dict[str, str]:
        names = ["block_scales", "block_offsets"][: 1 + self.has_offsets]
        return dict.fromkeys(names, self.block_type) if self.block else {}

    def has_kernels(self, inputs: int) -> bool:
        """If not, a back end widens the weight. No large model has such rows."""
        return inputs % UNIT == self.block % UNIT == 0 and (
            self.group == 16 or self.group % UNIT == 0
        )

    def row_type(self, inputs: int) -> np.dtype[np.void]:
        steps = (self.group_fields, self.group), (self.block_fields, self.block), (_CODES, 1)
        return np.dtype(
            [
                (name, numpy_type(kind), (inputs // step,))
                for fields, step in steps
                for name, kind in fields.items()
            ]
        )

    def row_bytes(self, inputs: int) -> int:
        """Once its codes are packed."""
        return self.row_type(inputs).itemsize - inputs * (8 - self.bits) // 8

    def rows(self, count: int, **fields: NDArray[Any]) -> NDArray[np.void]:
        rows = np.empty(count, self.row_type(fields["codes"].size // count))
        for name in rows.dtype.names or ():
            rows[name] = fields[name].reshape(count, -1)
        return rows

    def by_group(self, rows: NDArray[np.void], name: str) -> Floats:
        """The scales or the offsets, with those of their blocks applied."""
        values = to_floats(self.scale_type, rows[name])
        if not self.block:
            return values
        outer = to_floats(self.block_type, rows[f"block_{name}"])
        return values * outer.repeat(self.block // self.group, axis=1)

    def decode(self, rows: NDArray[np.void]) -> Floats:
        levels = FP8_VALUES if self.is_fp8 else np.array(self.table or range(256), np.float32)
        values = (levels - self.zero)[rows["codes"]].reshape(len(rows), -1, self.group)
        if self.has_zeros:
            values -= rows["zeros"][..., None]
        values *= self.by_group(rows, "scales")[..., None]
        if self.has_offsets:
            values -= self.by_group(rows, "offsets")[..., None]
        flat: Floats = values.reshape(len(rows), -1)
        return flat[:, self.input_order.argsort()] if self.order else flat


Format = str | Quantized  # a string is the name of a number type


def to_floats(format: Format, stored: NDArray[Any]) -> Floats:
    if isinstance(format, Quantized):
        return format.decode(stored)
    if format == "bfloat16":
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32).view(np.float32))
    if format == "e8m0":  # a bare exponent
        return np.asarray(np.ldexp(np.float32(1), stored.astype(np.int32) - 127))
    return FP8_VALUES[stored] if format == "e4m3" else stored.astype(np.float32)


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    """The nearest, with ties to even."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
    return np.where(np.isnan(values), np.uint16(0x7FC0), rounded)


def to_fp8(values: Floats) -> NDArray[np.uint8]:
    """The nearest e4m3, with ties to even. Values must be within `FP8_LARGEST`."""
    sizes = np.abs(values)
    bits = sizes.view(np.uint32)
    normal = (bits + (bits >> 20 & 1) + 0x7FFFF >> 20) - (120 << 3)
    codes = np.where(sizes < 2**-6, np.rint(sizes * 512), normal).astype(np.uint8)
    return np.asarray(codes | np.signbit(values).astype(np.uint8) << 7)


def unpack_bits(packed: NDArray[Any], bits: int, run: int = 1) -> NDArray[np.uint8]:
    """Fields of up to 8 bits, along the last axis, the lowest first.

    Where they divide a byte, each `run` of bytes gives its lowest fields, and then its next lowest.
    """
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(octets, axis=-1, bitorder="little")
        whole = stream[..., : stream.shape[-1] // bits * bits].reshape(*octets.shape[:-1], -1, bits)
        return np.packbits(whole, axis=-1, bitorder="little")[..., 0]
    runs = octets.reshape(*octets.shape[:-1], -1, run)
    fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-2)
    return fields.reshape(*octets.shape[:-1], -1)
