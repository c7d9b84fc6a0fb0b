"""Weights rearranged into the order in which the tiles read them."""

import inspect
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from depthbatch.backends.cpu.integers import INTEGER_TYPES, weight_scales
from depthbatch.backends.cpu.quantized import StripLayout, input_bits
from depthbatch.backends.cpu.target import BFLOAT16_DOT, BYTE_DOT, LANES, PANEL, STRIP
from depthbatch.backends.interface import Activation, Gain
from depthbatch.core.arrays import Floats, round_up
from depthbatch.core.host import lazy_zeros
from depthbatch.weights.cache import BLOCK_BYTES, Bytes, WeightCache
from depthbatch.weights.formats import Quantized, numpy_type, to_bfloat16, to_floats
from depthbatch.weights.weight import Weight

_MOST_THREADS = 4  # each holds a slice, and memory is soon the limit


class PackedMatrix:
    """A weight's rows are its columns here, in strips, with zero columns to fill the last panel.

    In a gated matrix, each strip holds a vector of gates and then the vector that they gate.
    It has no `data` until `pack` has placed it.
    """

    data: NDArray[Any]  # [strip][input][STRIP], or with inputs in pairs [strip][pair][STRIP][2]
    scales: NDArray[np.float32] | None = None  # for integers, of each column

    def __init__(
        self,
        parts: Sequence[Weight],
        dtype: str,
        bias: Weight | None = None,
        gain: Gain = None,
        activation: Activation | None = None,
    ) -> None:
        self.parts, self.dtype, self.activation = parts, dtype, activation
        self.outputs, self.inputs = parts[0].shape
        self.bias = None if bias is None else self._by_column(bias.floats())
        self.gain = None if gain is None else self._by_column(gain)
        strips = round_up(len(parts) * self.outputs, PANEL) // STRIP
        self.panels = strips // 2
        self._shape: tuple[int, ...] = strips, self.inputs, STRIP
        if dtype in INTEGER_TYPES or (dtype == "bfloat16" and BFLOAT16_DOT):
            self._shape = strips, math.ceil(self.inputs / 2), STRIP, 2
        self.nbytes = math.prod(self._shape) * numpy_type(dtype).itemsize
        self._scale_bytes = 4 * strips * STRIP if dtype in INTEGER_TYPES else 0
        self.size = round_up(self.nbytes + self._scale_bytes, 64)

    def _by_column(self, values: Floats | float) -> Floats:
        """A number for each row of each part, in the order of the packed columns."""
        parts = len(self.parts)
        rows = np.broadcast_to(np.asarray(values, np.float32), parts * self.outputs)
        padded = np.pad(rows.reshape(parts, -1), ((0, 0), (0, -self.outputs % (PANEL // parts))))
        return padded.reshape(parts, -1, LANES).transpose(1, 0, 2).flatten()

    def place(self, memory: Bytes) -> None:
        self.data = memory[: self.nbytes].view(numpy_type(self.dtype)).reshape(self._shape)
        if self._scale_bytes:
            scales = memory[self.nbytes :][: self._scale_bytes]
            self.scales = scales.view(np.float32).reshape(-1, STRIP)

    def fill(self) -> None:
        """Read the parts into the place given, which must be zeros."""
        share = STRIP // len(self.parts)
        for index, part in enumerate(self.parts):
            for start, rows in part.slices(share):
                if part.format != self.dtype:
                    rows = to_floats(part.format, rows)
                if self.dtype == "int16" and part.format != "bfloat16":  # which it stands in for
                    rows = to_floats("bfloat16", to_bfloat16(rows))
                if missing := -len(rows) % share:
                    rows = np.concatenate([rows, np.zeros((missing, self.inputs), rows.dtype)])
                strips = slice(start // share, (start + len(rows)) // share)
                with np.errstate(all="ignore"):  # a NaN fails only the requests that meet it
                    self._write(strips, index * share, rows.reshape(-1, share, self.inputs))

    def _write(self, strips: slice, first: int, block: NDArray[Any]) -> None:
        """`block` is [strip][column][input], from column `first` of each strip."""
        columns = slice(first, first + block.shape[1])
        if self.dtype == "bfloat16" and block.dtype == np.float32:
            block = to_bfloat16(block)
        if self.scales is not None:
            scales = self.scales[strips, columns] = weight_scales(block, self.dtype)
            block = np.rint(block / scales[..., None])
        # As unsigned words from here, which NumPy moves faster.
        size = self.data.itemsize
        words = np.ascontiguousarray(block, self.data.dtype).view(f"u{size}")
        data = self.data[strips].view(words.dtype)
        if data.ndim == 4:
            even = np.pad(words, ((0, 0), (0, 0), (0, 1))) if self.inputs % 2 else words
            data.view(f"u{2 * size}")[:, :, columns, 0] = even.view(f"u{2 * size}").mT
        elif self.dtype == "bfloat16":  # a strip's two vectors are the halves of 32-bit words
            for column in range(0, block.shape[1], LANES):
                data[:, :, (first + column) // LANES :: 2] = words[:, column : column + LANES].mT
        else:
            data[:, :, columns] = words.mT


class QuantizedMatrix(PackedMatrix):
    """Its `data` is [panel][byte]. In a gated one, a panel's first strip holds its gates."""

    def __init__(self, parts: Sequence[Weight], *others: Any) -> None:
        super().__init__(parts, "uint8", *others)
        formats = [cast(Quantized, part.format) for part in parts]
        self.order, self.input_bits = formats[0].input_order, max(map(input_bits, formats))
        first, second = (
            StripLayout(replace(format, order=b""), self.input_bits)
            for format in (formats[0], formats[-1])
        )
        self.layouts = first, second
        self._shape = self.panels, first.strip_bytes(self.inputs) + second.strip_bytes(self.inputs)
        self.nbytes = math.prod(self._shape)
        self.size = round_up(self.nbytes, 64)

    @staticmethod
    def takes(parts: Sequence[Weight]) -> bool:
        """Whether they are quantized so that one form of the activations serves all."""
        formats = [part.format for part in parts if isinstance(part.format, Quantized)]
        return len(formats) == len(parts) and len({(f.order, f.is_fp8) for f in formats}) == 1

    def fill(self) -> None:
        if len(self.parts) == 1:
            places = [self.data.reshape(2 * self.panels, -1)]
        else:
            places = np.hsplit(self.data, [self.layouts[0].strip_bytes(self.inputs)])
        for part, layout, strips in zip(self.parts, self.layouts, places, strict=False):
            for start, rows in part.slices(STRIP):
                if missing := -len(rows) % STRIP:
                    rows = np.concatenate([rows, np.zeros(missing, rows.dtype)])
                layout.write(strips[start // STRIP : (start + len(rows)) // STRIP], rows)


def pack(matrices: Sequence[PackedMatrix], threads: int, cache: WeightCache | None) -> int:
    """Lay the matrices end to end on huge pages, so that a stage reads one stream of memory.

    Returns how many bytes are mapped from the cache.
    """
    size, key = round_up(sum(matrix.size for matrix in matrices), BLOCK_BYTES), _key(matrices)
    mapped = cache.find(key, size) if cache and key else None
    if mapped is None:
        memory = lazy_zeros((size,), np.uint8, huge_pages=True)
        _place(matrices, memory)
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
            list(pool.map(lambda matrix: matrix.fill(), matrices))
        mapped = cache.keep(key, memory) if cache and key else None
    if mapped is None:
        return 0
    _place(matrices, mapped)
    return size


def _place(matrices: Sequence[PackedMatrix], memory: Bytes) -> None:
    for matrix in matrices:
        matrix.place(memory)
        memory = memory[matrix.size :]


def _key(matrices: Sequence[PackedMatrix]) -> str | None:
    """All that the packed bytes depend on. The code is its own version, so none is forgotten."""
    if not all(part.origin for matrix in matrices for part in matrix.parts):
        return None
    sources = [*map(Path, [__file__, inspect.getfile(StripLayout), inspect.getfile(weight_scales)])]
    sources += sorted(Path(inspect.getfile(Weight)).parent.rglob("*.py"))
    version = [source.read_bytes() for source in sources], LANES, BFLOAT16_DOT, BYTE_DOT
    return repr([version, *((m.dtype, [part.origin for part in m.parts]) for m in matrices)])
