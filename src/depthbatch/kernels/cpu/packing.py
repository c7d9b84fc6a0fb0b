"""Weights rearranged into the order in which the tiles read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.host import lazy_zeros
from depthbatch.kernels.cpu.integers import LARGEST_WEIGHT
from depthbatch.kernels.cpu.target import BFLOAT16_DOT, LANES, PANEL, STRIP

_ARENA_BYTES = 256 << 20
_PIECE_WEIGHTS = 1 << 20  # quantized at once, so that their floats stay in cache


@dataclass(frozen=True)
class PackedMatrix:
    # [strip][input][STRIP], or [strip][pair][STRIP][2], padded with zero columns to whole panels
    data: Tensor
    inputs: int
    outputs: int
    gated: bool  # each strip holds a vector of gates, then the vector that they gate
    bias: Tensor | None
    scales: Tensor | None  # for int8, of each column

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Packer:
    """Lays matrices end to end on huge pages, so that a stage reads one stream of memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    def plain(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        outputs, inputs = weight.shape
        strips = _padded(weight, PANEL).view(-1, 2, LANES, inputs)
        if bias is not None:
            bias = _padded(bias.to(torch.float32, copy=True)[:, None], PANEL)
        data, scales = self._pack(strips[:, 0], strips[:, 1])
        return PackedMatrix(data, inputs, outputs, False, bias, scales)

    def gated(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        outputs, inputs = gate.shape
        low, high = (_padded(half, STRIP).view(-1, LANES, inputs) for half in (gate, up))
        data, scales = self._pack(low, high)
        return PackedMatrix(data, inputs, outputs, True, None, scales)

    def _pack(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.dtype == torch.int8:
            return self._pack_integers(low, high)
        if self.dtype == torch.bfloat16 and BFLOAT16_DOT:
            return self._pack_pairs(low, high), None
        strips, _, inputs = low.shape
        data = self._allocate(strips * inputs * STRIP).view(strips, inputs, STRIP)
        for index, half in enumerate((low, high)):
            if self.dtype == torch.bfloat16:
                place = data[:, :, index::2]
            else:
                place = data[:, :, index * LANES : (index + 1) * LANES]
            place.copy_(half.transpose(1, 2))
        return data, None

    def _pack_pairs(self, low: Tensor, high: Tensor) -> Tensor:
        strips, _, inputs = low.shape
        data = self._allocate_pairs(strips, inputs)
        places = data.view(torch.int32)[..., 0].split(LANES, 2)
        for place, half in zip(places, (low, high), strict=True):
            even = functional.pad(half, (0, 1)) if inputs % 2 else half
            place.copy_(even.to(self.dtype).view(torch.int32).transpose(1, 2))
        return data

    def _pack_integers(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        strips, _, inputs = low.shape
        data = self._allocate_pairs(strips, inputs)
        scales = torch.empty(strips, STRIP)
        step = max(1, _PIECE_WEIGHTS // (inputs * STRIP))
        for piece in (slice(first, first + step) for first in range(0, strips, step)):
            columns = functional.pad(torch.cat([low[piece], high[piece]], 1), (0, inputs % 2))
            columns = columns.float()
            scales[piece] = columns.abs().amax(2) / LARGEST_WEIGHT
            columns.div_(scales[piece, :, None].clamp(min=1e-30)).round_()
            # Seen as 16-bit words, pairs turn several times faster.
            words = columns.to(torch.int8).view(torch.int16).transpose(1, 2)
            data[piece].view(torch.int16)[..., 0] = words
        return data, scales

    def _allocate_pairs(self, strips: int, inputs: int) -> Tensor:
        return self._allocate(strips * round_up(inputs, 2) * STRIP).view(strips, -1, STRIP, 2)

    def _allocate(self, count: int) -> Tensor:
        size = count * self.dtype.itemsize
        if size > len(self._free):
            arena = lazy_zeros((max(size, _ARENA_BYTES),), np.uint8, huge_pages=True)
            self._free = torch.from_numpy(arena)
        taken, self._free = self._free[:size], self._free[round_up(size, 64) :]
        return taken.view(self.dtype)


def _padded(weight: Tensor, unit: int) -> Tensor:
    missing = -len(weight) % unit
    return functional.pad(weight, (0, 0, 0, missing)) if missing else weight.contiguous()
