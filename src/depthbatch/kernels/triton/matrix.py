"""A weight matrix in device memory."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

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

    def in_int8(self) -> "Matrix":
        """The same integers as the CPU's."""
        weight = self.weight.to(torch.float32, copy=True)
        scales = weight.abs().amax(1) / _LARGEST_INTEGER
        integers = weight.div_(scales[:, None].clamp(min=1e-30)).round_().to(torch.int8)
        return replace(self, weight=integers, scales=scales)

    def rows(self, indices: Tensor) -> Tensor:
        """In float32."""
        rows = self.weight.index_select(0, indices).float()
        return rows if self.scales is None else rows * self.scales.index_select(0, indices)[:, None]
