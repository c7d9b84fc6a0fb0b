"""A weight matrix in device memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from depthbatch.weights.weight import Weight

_LARGEST_INTEGER = 127


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    gated: bool = False  # outputs alternate between a gate and what it gates
    scales: Tensor | None = None  # for int8, of each output

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @classmethod
    def load(
        cls, parts: Sequence[Weight], place: torch.device, dtype: torch.dtype, int8: bool
    ) -> "Matrix":
        """One part, or a gate and what it gates. Only a slice at a time is held unquantized."""
        outputs, inputs = parts[0].shape
        shape = outputs, len(parts)
        weight = torch.empty(*shape, inputs, dtype=torch.int8 if int8 else dtype, device=place)
        scales = torch.empty(shape, device=place) if int8 else None
        for index, part in enumerate(parts):
            for start, rows in part.slices():
                octets = torch.from_numpy(rows.copy().view(np.uint8))  # torch knows no NumPy bf16
                block = octets.view(getattr(torch, part.format)).to(place).to(dtype)
                where = slice(start, start + len(rows)), index
                if scales is not None:  # as on the CPU
                    block = block.float()
                    scales[where] = scale = block.abs().amax(1) / _LARGEST_INTEGER
                    block = block.div_(scale[:, None].clamp(min=1e-30)).round_()
                weight[where] = block
        gated = len(parts) == 2
        return cls(weight.flatten(0, 1), None, gated, None if scales is None else scales.flatten())

    def rows(self, indices: Tensor) -> Tensor:
        """In float32."""
        rows = self.weight.index_select(0, indices).float()
        return rows if self.scales is None else rows * self.scales.index_select(0, indices)[:, None]
