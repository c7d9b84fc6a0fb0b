"""How quantized weights are packed, and what they are multiplied by.

A vector has a lane for each of its columns, so sums never cross lanes, and a column's scale is its
lane of a vector of scales. A *strip* is two such vectors. Its numbers lie in order of use:

    for each block:       its scales and offsets
        for each span:    the scales, offsets and zeros of its groups
            for each unit:    the codes of 32 inputs

A span is a group, or the two groups of 16 in a unit. Activations are rounded to integers, with a
scale for each unit of each row, so a row never depends on its batch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.backends.cpu.target import BYTE_DOT, STRIP
from depthbatch.weights.formats import UNIT, Quantized, numpy_type

LARGEST_BYTE = 127
_LARGEST_BYTE_LEVEL = 63  # without VNNI, products of bytes are added in pairs, within 16 bits


def input_bits(format: Quantized) -> int:
    """The width of the activations that a format's tile would take. 32 stands for floats."""
    if format.is_fp8:
        return 32
    fits = BYTE_DOT or largest_level(format) <= _LARGEST_BYTE_LEVEL
    return 8 if fits and format.activation_bits == 8 else 16


def largest_level(format: Quantized) -> int:
    return max(format.table or [(1 << format.bits) - 1])


def unit_words(bits: int) -> int:
    """Of a row of activations: the inputs, their scale, and the sums of all and of each half."""
    return UNIT if bits == 32 else bits + 4


@dataclass(frozen=True)
class StripLayout:
    format: Quantized
    input_bits: int

    @property
    def groups(self) -> int:
        """In a span."""
        return max(1, UNIT // self.format.group)

    @property
    def span_units(self) -> int:
        return max(1, self.format.group // UNIT)

    @property
    def block_units(self) -> int:
        return self.format.block // UNIT or self.span_units

    @cached_property
    def span_type(self) -> np.dtype[np.void]:
        fields = self.format.group_fields.items()
        header = [(name, numpy_type(kind), (self.groups, STRIP)) for name, kind in fields]
        codes = "codes", np.dtype("uint32"), (self.span_units, self.format.bits, STRIP)
        return np.dtype([*header, codes])

    @cached_property
    def block_type(self) -> np.dtype[np.void]:
        fields = self.format.block_fields.items()
        header = [(name, numpy_type(kind), (STRIP,)) for name, kind in fields]
        return np.dtype(
            [*header, ("spans", self.span_type, (self.block_units // self.span_units,))]
        )

    @property
    def unit_bytes(self) -> int:
        """With its share of the scales, rounded up."""
        return -(-self.block_type.itemsize // self.block_units)

    def strip_bytes(self, inputs: int) -> int:
        return inputs // UNIT // self.block_units * self.block_type.itemsize

    def write(self, memory: NDArray[np.uint8], rows: NDArray[np.void]) -> None:
        """`memory` is [strip][byte], and `rows` fill its strips."""
        blocks = memory.view(self.block_type)
        spans = blocks["spans"]

        def put(target: NDArray[Any], values: NDArray[Any]) -> None:
            by_column = values.reshape(len(target), STRIP, *target.shape[1:-1])
            target[...] = np.moveaxis(by_column, 1, -1)

        for name in self.format.block_fields:
            put(blocks[name], rows[name])
        for name in self.format.group_fields:
            put(spans[name], rows[name])
        if self.input_bits == 32:  # a byte for each input and column
            put(spans["codes"].view(np.uint8).reshape(*spans.shape, -1, STRIP), rows["codes"])
        else:
            put(spans["codes"], self._words(rows["codes"]))

    def _words(self, codes: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """A *step* is the inputs that one instruction takes: as many as fit in a word.

        A plane's word holds several steps' bits, so that a shift and a mask give one step.
        """
        steps = codes.astype(f"u{self.input_bits // 8}").view(np.uint32)
        lowest_bits = 0xFFFFFFFF // (2**self.input_bits - 1)
        words, below = [], 0
        for plane in self.format.planes:
            fields = steps >> below & (2**plane - 1) * lowest_bits
            fields = fields.reshape(-1, plane, self.input_bits // plane)
            word = fields[..., 0].copy()
            for index in range(1, fields.shape[-1]):
                word |= fields[..., index] << index * plane
            words.append(word)
            below += plane
        return np.concatenate(words, axis=1)
