"""A weight matrix in device memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthbatch.backends.cuda.quantized import Coding, decode_rows, load_codes
from depthbatch.backends.interface import Activation, check_alike
from depthbatch.weights.formats import Quantized
from depthbatch.weights.weight import Weight

_LARGEST_INTEGER = 127


@dataclass(frozen=True)
class Matrix:
    """In a stack of experts, each tensor has the expert as its first axis."""

    weight: Tensor  # [outputs, inputs], or the bytes of their codes
    bias: Tensor | None = None
    activation: Activation | None = None  # if outputs alternate between a gate and what it gates
    scales: Tensor | None = None  # for int8, of each output
    gain: Tensor | None = None
    precise: bool = False
    # If it is quantized. See `quantized.py`.
    coding: Coding | None = None
    groups: Tensor | None = None
    blocks: Tensor | None = None
    table: Tensor | None = None
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        tensors = [each for each in (self.weight, self.groups, self.blocks) if each is not None]
        return sum((each[0] if each.ndim == 3 else each).nbytes for each in tensors)

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] * 8 // (self.coding.bits if self.coding else 8)

    @property
    def decoding(self) -> tuple[Tensor | None, ...]:
        """What a kernel needs beside the codes."""
        return self.groups, self.blocks, self.table

    @property
    def width(self) -> int:
        """Of its result."""
        return self.weight.shape[-2] // (2 if self.activation else 1)

    @classmethod
    def stack(cls, matrices: Sequence["Matrix"]) -> "Matrix":
        check_alike((each.coding, getattr(each.groups, "dtype", None)) for each in matrices)
        if any(each.order is not None for each in matrices):
            plain = torch.arange(matrices[0].inputs).to(matrices[0].weight.device, torch.int32)
            matrices = [replace(m, order=plain) if m.order is None else m for m in matrices]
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
        parts = [part.for_kernels() for part in parts]
        if isinstance(format := parts[0].format, Quantized) and format == parts[-1].format:
            tensors: dict[str, Any] = load_codes(parts, format, place)
            return cls(**tensors, coding=Coding.of(format))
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
        if self.coding:
            rows = decode_rows((self.weight, *self.decoding), self.coding, self.inputs, indices)
            return rows if self.order is None else rows.index_select(1, self.order.argsort())
        rows = self.weight.index_select(0, indices).float()
        return rows if self.scales is None else rows * self.scales.index_select(0, indices)[:, None]
