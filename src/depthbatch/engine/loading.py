"""Puts a model's weights on a back end. Torch is imported only where it is needed."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from depthbatch.backends.interface import Backend
from depthbatch.core import host
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.layers.blocks import Scope
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.weights.cache import WeightCache
from depthbatch.weights.safetensors import SafetensorsReader
from depthbatch.weights.weight import Reader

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
    mapped_bytes: int  # of weights that are pages of a file, which the system counts as free


def load_model(
    model: Model, checkpoint: Checkpoint, config: Config, options: EngineOptions
) -> LoadedModel:
    stored = None if options.random_weights else SafetensorsReader(checkpoint.weight_files())
    declared = config.get("dtype", config.get("torch_dtype"))
    dtype = _choose_dtype(options, model, stored.main_format if stored else declared)
    kind, int8 = options.quantization or dtype, options.quantization == "int8"
    reader = _reader(stored, kind, math.inf if options.device == "cuda" else host.free_memory())

    def load(backend: Backend) -> None:
        model.load(Scope(reader, backend))
        if stored:
            stored.check_all_used()

    backend: Backend
    threads = options.threads or host.usable_cores()
    where, mapped_bytes = f"{threads} CPU threads", 0
    if options.device == "cuda":
        from depthbatch.engine import gpu

        backend = gpu.open_backend(dtype, int8)
        where = backend.device.name
        with gpu.room_for(f"the weights in {kind}"):
            load(backend)
    elif options.kernels == "reference":
        from depthbatch.backends.reference.backend import ReferenceBackend

        load(backend := ReferenceBackend(dtype))
    else:
        from depthbatch.backends.cpu.backend import CpuBackend

        load(backend := CpuBackend(dtype, threads, int8))
        mapped_bytes = backend.pack(WeightCache())
    return LoadedModel(model, backend, f"{model.architecture} in {kind} on {where}", mapped_bytes)


def _reader(stored: SafetensorsReader | None, kind: str, free: float) -> Reader:
    """Refuses what won't fit, or the kernel would end some process, and perhaps not ours."""
    item_size = np.dtype(kind).itemsize
    if stored is None:
        from depthbatch.weights.random import RandomReader

        return RandomReader(most_parameters=free / item_size)
    if (needed := stored.parameters * item_size) > free:
        raise ConfigError(
            f"the model is too large: its weights take {needed / 2**20:,.0f} MiB in {kind},"
            f" and {free / 2**20:,.0f} MiB of memory is free"
        )
    return stored


def _choose_dtype(options: EngineOptions, model: Model, stored: str | None) -> str:
    if options.dtype != "auto":
        return options.dtype
    if stored == "float16":
        logging.getLogger("depthbatch").warning(
            "The float16 weights are rounded to bfloat16. --dtype float32 keeps them exact."
        )
    is_wide = stored in ("float32", "float64")
    return "float32" if is_wide and not model.runs_in_bfloat16 else "bfloat16"
