"""Puts a model's weights on a back end. Torch is imported only where it is needed."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from depthbatch.backends.interface import Backend
from depthbatch.core import host
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.weights.cache import WeightCache
from depthbatch.weights.formats import numpy_type
from depthbatch.weights.safetensors import SafetensorsReader
from depthbatch.weights.weight import Reader, Weight, as_matrix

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
    declared = config.get("dtype", config.get("torch_dtype"))
    census = _Census(model)
    # Before any download, in the narrowest type that it may get.
    _check_room(census, options, options.quantization or _choose_dtype(options, model, None))
    stored = None if options.random_weights else SafetensorsReader(checkpoint.weight_files())
    dtype = _choose_dtype(options, model, stored.main_format if stored else declared)
    kind, int8 = options.quantization or dtype, options.quantization == "int8"
    _check_room(census, options, kind)
    reader: Reader
    if stored:
        reader = stored
    else:
        from depthbatch.weights.random import RandomReader

        reader = RandomReader()

    def load(backend: Backend) -> None:
        model.load_from(reader, backend)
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
    return LoadedModel(
        model, backend, f"{model.architectures[0]} in {kind} on {where}", mapped_bytes
    )


class _Census:
    """A reader and a back end in one, which only count the parameters of a model."""

    def __init__(self, model: Model) -> None:
        self.parameters = 0
        copy.copy(model).load_from(self, cast(Backend, self))

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Weight:
        self.parameters += math.prod(shape)
        return Weight.of(np.broadcast_to(np.float32(0), as_matrix(shape)))

    def skip(self, prefix: str) -> None:
        pass

    def __getattr__(self, backend_method: str) -> Callable[..., None]:
        return lambda *arguments, **keywords: None


def _check_room(census: _Census, options: EngineOptions, kind: str) -> None:
    """Refuses what won't fit, or the kernel would end some process, and perhaps not ours."""
    if options.device == "cuda":
        from depthbatch.engine import gpu

        free, where = gpu.unused_memory(), "the GPU's memory"
    else:
        free, where = host.free_memory(), "memory"
    if (needed := census.parameters * numpy_type(kind).itemsize) > free:
        raise ConfigError(
            f"the model is too large: its weights take {needed / 2**20:,.0f} MiB in {kind},"
            f" and {free / 2**20:,.0f} MiB of {where} is free"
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
