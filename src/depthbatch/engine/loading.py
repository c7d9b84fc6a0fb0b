"""Puts a model's weights on a back end."""

import contextlib
import importlib.util
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from depthbatch import host
from depthbatch.checkpoint import Checkpoint
from depthbatch.errors import ConfigError
from depthbatch.kernels.interface import Backend
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.weights import RandomWeights, StoredWeights
from depthbatch.options import EngineOptions

LOAD_OPTIONS = (
    "revision",
    "device",
    "dtype",
    "quantization",
    "kernels",
    "threads",
    "random_weights",
)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    backend: Backend
    summary: str


def load_model(
    model: Model, checkpoint: Checkpoint, config: Config, options: EngineOptions
) -> LoadedModel:
    stored = None if options.random_weights else StoredWeights(checkpoint.weight_files())
    declared = config.get("dtype", config.get("torch_dtype"))
    dtype = _choose_dtype(options, model, stored.dtype if stored else declared)
    threads = options.threads or host.usable_cores()
    if options.device == "cuda":
        backend, where = _gpu_backend(options, getattr(torch, dtype))
    else:
        if stored:
            _check_room(stored.count, options.quantization or dtype)
        backend, where = _backend(options, getattr(torch, dtype), threads), f"{threads} CPU threads"
    kind = options.quantization or dtype
    with _torch_threads(threads), gpu_room_for(f"the weights in {kind}"):
        model.load(stored or RandomWeights(), backend)
    if stored:
        stored.check_all_used()
    return LoadedModel(model, backend, f"{model.architecture} in {kind} on {where}")


@contextlib.contextmanager
def gpu_room_for(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(f"the GPU has too little free memory for {what}") from None


def _check_room(parameters: int, dtype: str) -> None:
    """Or the kernel would end some process to make room, and perhaps not ours."""
    needed, free = parameters * getattr(torch, dtype).itemsize, host.free_memory()
    if needed > free:
        raise ConfigError(
            f"the model is too large: its weights take {needed / 2**20:,.0f} MiB in {dtype},"
            f" and {free / 2**20:,.0f} MiB of memory is free"
        )


def _choose_dtype(options: EngineOptions, model: Model, stored: str | None) -> str:
    if options.dtype != "auto":
        return options.dtype
    if stored == "float16":
        logging.getLogger("depthbatch").warning(
            "The float16 weights are rounded to bfloat16. --dtype float32 keeps them exact."
        )
    is_wide = stored in ("float32", "float64")
    return "float32" if is_wide and not model.runs_in_bfloat16 else "bfloat16"


@contextlib.contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """Torch counts the machine's cores, not a container's quota. The setting may be a caller's."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _gpu_backend(options: EngineOptions, dtype: torch.dtype) -> tuple[Backend, str]:
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("device 'cuda' needs Triton, which comes with PyTorch's CUDA builds")
    from depthbatch.kernels.triton.backend import TritonBackend
    from depthbatch.kernels.triton.device import open_device

    device = open_device()
    return TritonBackend(device, dtype, int8=options.quantization == "int8"), device.name


def _backend(options: EngineOptions, dtype: torch.dtype, threads: int) -> Backend:
    if options.kernels == "reference":
        from depthbatch.kernels.reference.backend import ReferenceBackend

        return ReferenceBackend(dtype)
    from depthbatch.kernels.cpu.backend import CpuBackend

    return CpuBackend(dtype, threads, int8=options.quantization == "int8")
