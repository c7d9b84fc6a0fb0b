"""A weight matrix in device memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthbatch.backends.interface import Activation
from depthbatch.weights.weight import Weight

_LARGEST_INTEGER = 127


@dataclass(frozen=True)
class Matrix:
    """In a stack of experts, each tensor has the expert as its first axis."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: Activation | None = None  # if outputs alternate between a gate and what it gates
    scales: Tensor | None = None  # for int8, of each output
    gain: Tensor | None = None
    precise: bool = False

    @property
    def nbytes(self) -> int:
        return (self.weight[0] if self.weight.ndim == 3 else self.weight).nbytes

    @property
    def width(self) -> int:
        """Of its result."""
        return self.weight.shape[-2] // (2 if self.activation else 1)

    @classmethod
    def stack(cls, matrices: Sequence["Matrix"]) -> "Matrix":
        tensors: dict[str, Any] = {
            name: torch.stack([getattr(matrix, name) for matrix in matrices])
            for name, value in vars(matrices[0]).items()
            if isinstance(value, Tensor)
        }
        return replace(matrices[0], **tensors)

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
            part = part if isinstance(part.format, str) else part.widened()
            for start, rows in part.slices():
                octets = torch.from_numpy(rows.copy().view(np.uint8))  # torch knows no NumPy bf16
                block = octets.view(getattr(torch, str(part.format))).to(place).to(dtype)
                where = slice(start, start + len(rows)), index
                if scales is not None:  # as on the CPU
                    block = block.float()
                    scales[where] = scale = block.abs().amax(1) / _LARGEST_INTEGER
                    block = block.div_(scale[:, None].clamp(min=1e-30)).round_()
                weight[where] = block
        return cls(weight.flatten(0, 1), scales=None if scales is None else scales.flatten())

    def rows(self, indices: Tensor) -> Tensor:
        """In float32."""
        rows = self.weight.index_select(0, indices).float()
        return rows if self.scales is None else rows * self.scales.index_select(0, indices)[:, None]
