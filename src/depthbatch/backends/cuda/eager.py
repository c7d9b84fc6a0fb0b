"""A stage with no cache, which takes and gives host arrays, and launches its kernels one by one."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from depthbatch.backends.cuda import packed
from depthbatch.backends.cuda.backend import Ops, TritonBackend
from depthbatch.backends.interface import Rows, Stage, Value
from depthbatch.core.arrays import Floats
from depthbatch.core.host import lazy_zeros


class EagerStage(Stage):
    def __init__(
        self,
        backend: TritonBackend,
        definition: Callable[..., Sequence[Value]],
        input_widths: Sequence[int],
        max_rows: int,
    ) -> None:
        self._backend, self._definition = backend, definition
        self.columns = lazy_zeros((len(Rows._fields), max_rows), np.int64)
        self.inputs = [lazy_zeros((max_rows, width), np.float32) for width in input_widths]

    def run(self, count: int) -> list[Floats]:
        device = self._backend.device
        results = [device.read(result) for result in self.launch(count)]
        device.mark().synchronize()
        return [result.numpy() for result in results]

    def launch(self, count: int) -> list[torch.Tensor]:
        records, tiling = packed.describe(Rows(*self.columns[:, :count]))
        rows, *inputs = map(self._send, (records, *(x[:count] for x in self.inputs)))
        ops = Ops(self._backend, None, rows, tiling, fixed_order=True, wide_products=bool(inputs))
        return [ops.value(result).float() for result in self._definition(ops, *inputs)]

    def _send(self, array: np.ndarray) -> torch.Tensor:
        device = self._backend.device
        tensor = torch.empty_like(torch.from_numpy(array), device=device.place)
        device.write(tensor, array)
        return tensor
