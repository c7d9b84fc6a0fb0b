"""Memory, copies, clocks and graphs: all that differs between a GPU and Triton's interpreter."""

import contextlib
import gc
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import psutil
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from depthbatch.core import gpu_check, host
from depthbatch.core.errors import ConfigError

Programs = Mapping[Hashable, Callable[[], None]]

# Otherwise cuBLAS may round partial sums to 16 bits, and float32 operands to TF32.
_FLOAT32_SUMS = {
    "allow_bf16_reduced_precision_reduction": False,
    "allow_fp16_reduced_precision_reduction": False,
    "allow_fp16_accumulation": False,
    "fp32_precision": "ieee",
}


class Mark(Protocol):
    """A point in the device's queue of work: a CUDA event."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: Any, /) -> float:
        """In milliseconds."""


class Device(Protocol):
    name: str
    place: torch.device
    processors: int  # streaming multiprocessors

    def write(self, target: Tensor, source: NDArray[Any]) -> None:
        """Queue a copy. `source` may be changed at once."""

    def read(self, source: Tensor) -> Tensor:
        """Queue a copy to the host. It has arrived once a later mark has been waited for."""

    def mark(self) -> Mark: ...

    def capture(self, programs: Programs) -> Programs:
        """Make them cheap to launch. They may be run, and should come largest first."""

    def memory(self) -> tuple[int, int]:
        """Bytes in use by any process, and in all."""

    def release(self) -> None:
        """Give back the memory of whatever is no longer referred to."""


def open_device() -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter()
    try:
        gpu_check.require_gpu()
        torch.cuda.init()
    except (ConfigError, RuntimeError) as error:
        raise ConfigError(f"device 'cuda' cannot be used: {error}") from None
    return Gpu()


def copy_bandwidth(device: Device, size: int = 1 << 28) -> float:
    """Bytes a second, read and written, in copies that no cache holds."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device.place)
    target, copies = source.clone(), 20
    began = device.mark()
    for _ in range(copies):
        target.copy_(source)
    ended = device.mark()
    ended.synchronize()
    return 2 * size * copies / began.elapsed_time(ended) * 1000


class Gpu:
    def __init__(self) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.place)
        self.name, self.processors = properties.name, properties.multi_processor_count

    def write(self, target: Tensor, source: NDArray[Any]) -> None:
        # Torch reuses a pinned buffer only after the copies from it have run.
        staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
        staged.numpy()[...] = source
        target.copy_(staged, non_blocking=True)

    def read(self, source: Tensor) -> Tensor:
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        return staged.copy_(source, non_blocking=True)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.place))  # finding the device takes longer
        return event

    def capture(self, programs: Programs) -> Programs:
        torch.cuda.synchronize()
        # A stream of their own: cuBLAS keeps a workspace for each, which these graphs use.
        with _capture_settings(), torch.cuda.stream(torch.cuda.Stream()):
            for program in programs.values():
                program()  # Triton compiles and cuBLAS allocates now, since a capture cannot
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            # No tensor outlives its program, so all of them can use the same memory.
            pool = torch.cuda.graph_pool_handle()
            return {key: _graph(program, pool).replay for key, program in programs.items()}

    def memory(self) -> tuple[int, int]:
        self.release()
        free, total = torch.cuda.mem_get_info()
        return total - free, total

    def release(self) -> None:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _capture_settings() -> Iterator[None]:
    """A graph keeps the kernels that it was captured with, so the caller's settings can return."""
    with contextlib.ExitStack() as undo:
        # The collector could free an earlier engine's graphs, which is illegal during a capture.
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        matmul = torch.backends.cuda.matmul
        for name, value in _FLOAT32_SUMS.items():
            undo.callback(setattr, matmul, name, getattr(matmul, name))
            setattr(matmul, name, value)
        yield


def _graph(program: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        program()
    finally:
        graph.capture_end()
    return graph


class _Timestamp(NamedTuple):
    seconds: float

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_Timestamp") -> float:
        return 1000 * (later.seconds - self.seconds)


class Interpreter:
    """With TRITON_INTERPRET=1, the same kernels run on CPU tensors, at once and very slowly."""

    name = "Triton's interpreter"
    place = torch.device("cpu")
    processors = 2

    def write(self, target: Tensor, source: NDArray[Any]) -> None:
        target.numpy()[...] = source

    def read(self, source: Tensor) -> Tensor:
        return source.clone()

    def mark(self) -> Mark:
        return _Timestamp(time.perf_counter())

    def capture(self, programs: Programs) -> Programs:
        return programs

    def memory(self) -> tuple[int, int]:
        total = psutil.virtual_memory().total
        return total - host.free_memory(), total

    def release(self) -> None:
        pass
