"""The back ends, made to take torch's tensors and types, which tests compute with."""

import torch

from depthbatch.backends.cpu import backend as cpu
from depthbatch.backends.interface import Rotary
from depthbatch.backends.reference import backend as reference
from depthbatch.core.groups import CacheGroup, KVShape
from depthbatch.weights.weight import Weight


def _weight(tensor):
    return Weight.of(tensor.numpy()) if isinstance(tensor, torch.Tensor) else tensor


def one_group(heads=1, head_size=2, window=None):
    """Of two layers."""
    return [CacheGroup(KVShape(heads, head_size, window), (0, 1))]


class TakingTensors:
    def __init__(self, *arguments, **keywords):
        named = (str(x).split(".")[1] if isinstance(x, torch.dtype) else x for x in arguments)
        super().__init__(*named, **keywords)

    def matrix(self, *tensors, **keywords):
        return super().matrix(*map(_weight, tensors), **keywords)

    def gated_matrix(self, *tensors):
        return super().gated_matrix(*map(_weight, tensors))

    def vector(self, tensor):
        return super().vector(_weight(tensor))

    def rotary(self, frequencies, scale=1.0):
        return Rotary(self.vector(frequencies), self.vector(frequencies / 3), scale)


class ReferenceBackend(TakingTensors, reference.ReferenceBackend):
    pass


class CpuBackend(TakingTensors, cpu.CpuBackend):
    def compile(self, *arguments):
        self.pack()
        return super().compile(*arguments)
