"""How a weight's numbers are stored: as floats, or quantized.

Every quantized file maps onto `Quantized` without loss, so the back ends know no file format.
NumPy has no bfloat16, so it is held as its 16 bits. The library that adds it would lengthen every
start by a third.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats, Ints

UNIT = 32  # inputs; a quantized row is a whole number of them


def numpy_type(kind: str) -> np.dtype[Any]:
    return np.dtype("uint16" if kind == "bfloat16" else kind)


def _e4m3() -> Floats:
    exponent, fraction = np.divmod(np.arange(127), 8)
    sizes = np.append(
        (fraction + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10), np.nan
    )
    return np.append(sizes, -sizes).astype(np.float32)


FP8_VALUES = _e4m3()  # by code
FP4_TABLE = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
FP4_ZERO = 12  # with it, the table gives twice each value, which is an integer


@dataclass(frozen=True)
class Quantized:
    """A value is `(level - zero) * scale - offset`. A level is its code, or a table's entry for it.

    Each `group` of a row's inputs has a scale, and perhaps an offset. If there are blocks, both are
    multiplied by those of their block of groups. A row is one record of `row_type`.
    """

    bits: int
    group: int  # 16, or a multiple of `UNIT`
    scale_type: str
    zero: int = 0
    has_offsets: bool = False
    block: int = 0
    block_type: str = "float16"
    table: tuple[int, ...] = ()
    is_fp8: bool = False  # a level is then the code as a float
    activation_bits: int = 16  # the fewest that its usual runtime multiplies it by
    # If the inputs are stored in another order: for each stored one, which it is. As int32.
    order: bytes = field(default=b"", repr=False)

    @property
    def input_order(self) -> Ints:
        return np.frombuffer(self.order, np.int32)

    def row_type(self, inputs: int) -> np.dtype[np.void]:
        names = ["scales", "offsets"][: 1 + self.has_offsets]
        fields = [(name, numpy_type(self.scale_type), inputs // self.group) for name in names]
        for name in names if self.block else ():
            fields.append((f"block_{name}", numpy_type(self.block_type), inputs // self.block))
        fields.append(("codes", numpy_type("uint8"), inputs))
        return np.dtype([(name, kind, (count,)) for name, kind, count in fields])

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
    return stored.astype(np.float32)


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    """The nearest, with ties to even."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
    return np.where(np.isnan(values), np.uint16(0x7FC0), rounded)


def unpack_bits(packed: NDArray[Any], bits: int, run: int = 1) -> NDArray[np.uint8]:
    """Fields of 1, 2, 4 or 8 bits, along the last axis.

    Each `run` of bytes gives its lowest fields first, and then its next lowest.
    """
    octets = np.ascontiguousarray(packed).view(np.uint8)
    runs = octets.reshape(*octets.shape[:-1], -1, run)
    fields = np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-2)
    return fields.reshape(*octets.shape[:-1], -1)
