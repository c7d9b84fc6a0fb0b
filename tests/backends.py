"""The back ends, made to take torch's tensors and types, which tests compute with."""

import torch

from depthbatch.backends.cpu import backend as cpu
from depthbatch.backends.reference import backend as reference
from depthbatch.weights.weight import Weight


def _weight(tensor):
    return Weight.of(tensor.numpy()) if isinstance(tensor, torch.Tensor) else tensor


class TakingTensors:
    def __init__(self, *arguments, **keywords):
        named = (str(x).split(".")[1] if isinstance(x, torch.dtype) else x for x in arguments)
        super().__init__(*named, **keywords)

    def matrix(self, *tensors):
        return super().matrix(*map(_weight, tensors))

    def gated_matrix(self, *tensors):
        return super().gated_matrix(*map(_weight, tensors))

    def vector(self, tensor):
        return super().vector(_weight(tensor))


class ReferenceBackend(TakingTensors, reference.ReferenceBackend):
    pass


class CpuBackend(TakingTensors, cpu.CpuBackend):
    def compile(self, *arguments):
        self.pack()
        return super().compile(*arguments)
