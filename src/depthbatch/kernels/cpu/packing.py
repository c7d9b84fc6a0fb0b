"""Weights rearranged into the order in which the tiles read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthbatch.host import lazy_zeros
from depthbatch.kernels.cpu.target import LANES, PANEL, STRIP

_ARENA_BYTES = 256 << 20


@dataclass(frozen=True)
class PackedMatrix:
    data: Tensor  # [strip][input][STRIP], padded with zero columns to whole panels
    inputs: int
    outputs: int
    gated: bool  # each strip holds a vector of gates, then the vector that they gate
    bias: Tensor | None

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
        return PackedMatrix(self._pack(strips[:, 0], strips[:, 1]), inputs, outputs, False, bias)

    def gated(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        outputs, inputs = gate.shape
        low, high = (_padded(half, STRIP).view(-1, LANES, inputs) for half in (gate, up))
        return PackedMatrix(self._pack(low, high), inputs, outputs, True, None)

    def _pack(self, low: Tensor, high: Tensor) -> Tensor:
        strips, _, inputs = low.shape
        data = self._allocate(strips * inputs * STRIP).view(strips, inputs, STRIP)
        for index, half in enumerate((low, high)):
            if self.dtype == torch.bfloat16:
                place = data[:, :, index::2]
            else:
                place = data[:, :, index * LANES : (index + 1) * LANES]
            place.copy_(half.transpose(1, 2))
        return data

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
