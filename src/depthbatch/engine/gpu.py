"""The parts of an engine that run on a GPU. They import torch, so a CPU never imports this."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch

from depthbatch.core.errors import ConfigError

if importlib.util.find_spec("triton") is None:
    raise ConfigError("device 'cuda' needs Triton, which comes with PyTorch's CUDA builds")

from depthbatch.backends.cuda.backend import TritonBackend
from depthbatch.backends.cuda.device import open_device
from depthbatch.backends.cuda.eager import EagerStage
from depthbatch.backends.interface import Backend, Value
from depthbatch.core.options import EngineOptions
from depthbatch.engine.runner.device.stages import DeviceStages
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.engine.steps import Layout
from depthbatch.models.base import Model

_RESERVE_BYTES = 256 << 20  # the driver's own needs vary a little


def open_backend(dtype: str, int8: bool, cache_type: str | None) -> TritonBackend:
    return TritonBackend(open_device(), dtype, int8, cache_type)


def unused_memory() -> int:
    used, total = open_device().memory()
    return total - used


@contextlib.contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(f"the GPU has too little free memory for {what}") from None


def stages(
    model: Model, backend: Backend, layout: Layout, options: EngineOptions, grammars: Grammars
) -> DeviceStages:
    with room_for("these max_num_seqs, max_num_batched_tokens and max_model_len"):
        return DeviceStages(model, cast(TritonBackend, backend), layout, options, grammars)


def eager_stage(
    backend: Backend, stage: Callable[..., Sequence[Value]], widths: Sequence[int], max_rows: int
) -> EagerStage:
    return EagerStage(cast(TritonBackend, backend), stage, widths, max_rows)


def free_memory(
    model: Model, backend: Backend, layout: Layout, options: EngineOptions, grammars: Grammars
) -> int:
    """Builds all but the cache, graphs too, and measures the bytes that this leaves."""
    device = cast(TritonBackend, backend).device
    without_cache = stages(model, backend, layout, options, grammars)
    used, total = device.memory()
    del without_cache
    device.release()
    share = 1 if options.kv_cache_tokens else options.gpu_memory_utilization
    return max(0, min(int(total * share), total - _RESERVE_BYTES) - used)
