"""Puts a model's weights on a back end. Torch is imported only where it is needed."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from depthbatch.backends.interface import Backend
from depthbatch.backends.quantizing import QuantizingBackend
from depthbatch.core import host
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import ROUNDED_AT_LOAD, STORED_METHODS, EngineOptions
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.encoders.encoder import Encoder
from depthbatch.models.quantization import read_method
from depthbatch.weights.cache import WeightCache
from depthbatch.weights.formats import Quantized, numpy_type
from depthbatch.weights.methods import Method
from depthbatch.weights.safetensors import read_safetensors
from depthbatch.weights.stored import FLOAT_TYPES, StoredWeights
from depthbatch.weights.weight import Reader, Weight, as_matrix

LOAD_OPTIONS = (
    "revision",
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "tokenizer",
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


class LoadedWeights(NamedTuple):
    backend: Backend
    summary: str
    mapped_bytes: int


def load_model(
    model: Model,
    checkpoint: Checkpoint,
    config: Config,
    options: EngineOptions,
    beside: Backend | None = None,
) -> LoadedModel:
    return LoadedModel(model, *load_weights(model, checkpoint, config, options, beside))


def load_weights(
    model: Model | Encoder,
    checkpoint: Checkpoint,
    config: Config,
    options: EngineOptions,
    beside: Backend | None = None,
    module_folders: Sequence[str] = (),
) -> LoadedWeights:
    """`beside` is the back end of another model of this engine, whose threads it is to share."""
    method, flag = read_method(config), options.quantization
    parameters = functools.cache(lambda: _Census(model).parameters)
    if not checkpoint.gguf:  # before any download, in the narrowest type that it may get
        kind = flag or method.name or _choose_dtype(options, model, None)
        _check_room(parameters() * (method.bits or _bits(kind)) / 8, options, kind)
    stored = None
    if not options.random_weights:
        stored = _read_weights(checkpoint, config, method, module_folders)
    declared = config.get("dtype", config.get("torch_dtype"))
    dtype = _choose_dtype(options, model, stored.main_format if stored else declared)
    formats = stored.quantized if stored else set()
    stored_as = "gguf" if checkpoint.gguf else (method.name or "quantized form") if formats else ""
    rounding = _rounding(flag, stored_as, formats)
    kind, int8 = stored_as if formats else rounding or dtype, rounding == "int8"
    float_bytes = _bits(rounding or dtype) / 8
    size = stored.size(float_bytes) if stored else parameters() * float_bytes
    _check_room(size, options, kind)
    reader: Reader
    if stored:
        reader = stored
    else:
        from depthbatch.weights.random import RandomReader

        reader = RandomReader()

    def load(backend: Backend) -> None:
        if rounding and not int8:
            backend = cast(Backend, QuantizingBackend(backend, rounding, model.vocabulary))
        model.load_from(reader, backend)
        if stored:
            stored.check_all_used()

    cache_type = None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    backend: Backend
    threads = options.threads or host.usable_cores()
    where, mapped_bytes = f"{threads} CPU threads", 0
    if options.device == "cuda":
        from depthbatch.engine import gpu

        backend = gpu.open_backend(dtype, int8, cache_type)
        where = backend.device.name
        with gpu.room_for(f"the weights in {kind}"):
            load(backend)
    elif options.kernels == "reference":
        from depthbatch.backends.reference.backend import ReferenceBackend

        load(backend := ReferenceBackend(dtype, cache_type))
    else:
        from depthbatch.backends.cpu.backend import CpuBackend

        load(backend := CpuBackend(dtype, threads, int8, cache_type, cast(Any, beside)))
        mapped_bytes = backend.pack(WeightCache())
    return LoadedWeights(backend, f"{model.architectures[0]} in {kind} on {where}", mapped_bytes)


def _read_weights(
    checkpoint: Checkpoint, config: Config, method: Method, module_folders: Sequence[str]
) -> StoredWeights:
    if not checkpoint.gguf:
        modules = [*map(checkpoint.module_weights, module_folders)]
        return read_safetensors(checkpoint.weight_files(), method, modules)
    from depthbatch.weights.gguf import header, tensors  # slow to import

    return tensors.read_gguf(header.read_header(checkpoint.gguf), config.values)


def _rounding(flag: str | None, method: str, formats: set[Quantized]) -> str | None:
    """What `--quantization` leaves us to do. vLLM's users name a checkpoint's own method there."""
    is_fp8 = flag == "fp8" and any(format.is_fp8 for format in formats)
    if not flag or is_fp8 or flag in STORED_METHODS.get(method, ()):
        return None
    if formats:
        raise ConfigError(
            f"quantization is {flag}, but the checkpoint is quantized already: {method}"
        )
    if flag not in ROUNDED_AT_LOAD:
        raise ConfigError(f"quantization is {flag}, but the checkpoint is not quantized")
    return flag


def _bits(kind: str) -> float:
    """For a weight. A checkpoint's own method counts as the fewest."""
    return 8 * numpy_type(kind).itemsize if kind in FLOAT_TYPES else ROUNDED_AT_LOAD.get(kind, 0)


class _Census:
    """A reader and a back end in one, which only count the parameters of a model."""

    def __init__(self, model: Model | Encoder) -> None:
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


def _check_room(needed: float, options: EngineOptions, kind: str) -> None:
    """Refuses what won't fit, or the kernel would end some process, and perhaps not ours."""
    if options.device == "cuda":
        from depthbatch.engine import gpu

        free, where = gpu.unused_memory(), "the GPU's memory"
    else:
        free, where = host.free_memory(), "memory"
    if needed > free:
        raise ConfigError(
            f"the model is too large: its weights take {needed / 2**20:,.0f} MiB in {kind},"
            f" and {free / 2**20:,.0f} MiB of {where} is free"
        )


def _choose_dtype(options: EngineOptions, model: Model | Encoder, stored: str | None) -> str:
    if options.dtype != "auto":
        return options.dtype
    if stored == "float16":
        logging.getLogger("depthbatch").warning(
            "The float16 weights are rounded to bfloat16. --dtype float32 keeps them exact."
        )
    is_wide = stored in ("float32", "float64")
    return "float32" if is_wide and not model.runs_in_bfloat16 else "bfloat16"
