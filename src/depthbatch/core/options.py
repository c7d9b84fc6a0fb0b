"""The flags of `depthbatch serve`. The engine's are also the keywords of `LLM`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

from depthbatch.core import gpu_check
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.params import check_number

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "float32", "bfloat16"]
CacheType = Literal["auto", "int8", "fp8"]
Kernels = Literal["native", "reference"]
Policy = Literal["none", "static", "dynamic", "continuous", "depth"]
Convert = Literal["auto", "none", "embed", "classify"]
Speculation = Literal["auto", "on", "off"]

WHOLE_BATCH_POLICIES = ("none", "static", "dynamic")  # a freed place waits for the batch to end
LOOP_OPTIONS = "depth", "max_depth", "min_depth", "exit_criterion", "exit_threshold"
ROUNDED_AT_LOAD = {"int8": 8, "int4": 4.625, "fp8": 8}  # and their bits for a weight

# For each way in which a checkpoint may be quantized, what vLLM's users pass as `--quantization`.
STORED_METHODS = {
    "gguf": ("gguf",),
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8", "fbgemm_fp8"),
    "mxfp4": ("mxfp4",),
    "modelopt": ("modelopt", "modelopt_fp4"),
}
_BY_DEVICE: Any = None
_BATCH_SIZES = {
    "cpu": {"max_num_seqs": 64, "max_num_batched_tokens": 256},
    "cuda": {"max_num_seqs": 256, "max_num_batched_tokens": 2048},
}
_MOST_REPLICAS = 1024
_CHOICES = {
    "convert": Convert,
    "device": Device,
    "dtype": DType,
    "kv_cache_dtype": CacheType,
    "kernels": Kernels,
    "policy": Policy,
    "speculation": Speculation,
}
_COUNTS = {
    "threads": 1024,
    "max_num_seqs": 65536,
    "max_num_batched_tokens": 1 << 20,
    "max_model_len": math.inf,
    "kv_cache_tokens": math.inf,
    "depth": 1024,
    "max_depth": 1024,
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    tokenizer: str | None = None
    convert: Convert = "auto"  # makes a decoder an embedder or a reranker, if its files don't
    device: Device = "auto"  # which is replaced by the one that it chooses
    dtype: DType = "auto"
    quantization: str | None = None
    kv_cache_dtype: CacheType = "auto"
    kernels: Kernels = "native"
    threads: int | None = None
    deterministic: bool = True  # the CPU always is
    gpu_memory_utilization: float = 0.9
    policy: Policy = "depth"
    max_num_seqs: int = _BY_DEVICE
    max_num_batched_tokens: int = _BY_DEVICE
    max_model_len: int | None = None
    clamp_max_tokens: bool = False
    kv_cache_tokens: int | None = None
    cache_memory_share: float = 0.5  # of what the weights leave; a CPU host has other work too
    prefix_caching: bool = True
    share_prefixes: bool = False  # between API keys
    depth: int | None = None
    max_depth: int | None = None
    exit_criterion: str | None = None
    exit_threshold: float | None = None
    min_depth: int | None = None
    speculation: Speculation = "auto"
    random_weights: bool = False
    replay_depths: Sequence[int] | None = None
    replay_acceptance: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name, literal in _CHOICES.items():
            if (value := getattr(self, name)) not in get_args(literal):
                known = ", ".join(get_args(literal))
                raise ConfigError(f"{name} {value!r} is not implemented; choose from {known}")
        if self.quantization not in (None, *ROUNDED_AT_LOAD, *chain(*STORED_METHODS.values())):
            raise ConfigError(
                f"quantization {self.quantization!r} is not implemented; choose from"
                f" {', '.join(ROUNDED_AT_LOAD)}. A quantized checkpoint needs no flag"
            )
        if self.quantization == "int8" and self.kernels != "native":
            raise ConfigError("quantization int8 is implemented only in the native kernels")
        if isinstance(self.tokenizer, Path):
            object.__setattr__(self, "tokenizer", str(self.tokenizer))
        if self.device == "cuda" and self.kernels == "reference":
            raise ConfigError("kernels 'reference' is not implemented on device 'cuda'")
        if self.device == "auto":
            on_gpu = self.kernels == "native" and gpu_check.has_usable_gpu()
            object.__setattr__(self, "device", "cuda" if on_gpu else "cpu")
        for name, size in _BATCH_SIZES[self.device].items():
            if getattr(self, name) is _BY_DEVICE:
                object.__setattr__(self, name, size)
        try:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
            for name, limit in _COUNTS.items():
                if (value := getattr(self, name)) is not None:
                    check_number(name, value, 1, limit, whole=True)
            check_number("cache_memory_share", self.cache_memory_share, 0, 1)
            for depth in self.replay_depths or ():
                check_number("replay_depths", depth, 1, _COUNTS["depth"], whole=True)
            for rate in self.replay_acceptance or ():
                check_number("replay_acceptance", rate, 0, 1)
        except RequestError as error:
            raise ConfigError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    served_model_name: str | Sequence[str] | None = None
    extra_models: Sequence[str] = ()
    root_path: str | None = None
    chat_template: Path | None = None
    state_dir: Path | None = None
    request_log_mb: int = 256
    log_stdout: bool = False
    log_text: bool = False
    cors_origins: Sequence[str] = ()
    replicas: int | None = None
    max_replicas: int | None = None
    ray_address: str | None = None
    drain_seconds: float = 25  # Kubernetes kills after 30
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_ca_certs: Path | None = None
    ssl_cert_reqs: int = 0  # a client's certificate: 0 is not asked for, 1 optional, 2 required
    ssl_ciphers: str | None = None
    otlp_traces_endpoint: str | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ConfigError("the API key is empty; leave it out to serve without one")
        if self.ray_address is not None and self.ray_address.strip() in ("", "local"):
            raise ConfigError("ray_address takes HOST:PORT or auto; leave it out for a local Ray")
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise ConfigError(f"{name} needs ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates")
        try:
            check_number("ssl_cert_reqs", self.ssl_cert_reqs, 0, 2, whole=True)
            check_number("port", self.port, 0, 65535, whole=True)
            if self.replicas is not None:
                check_number("replicas", self.replicas, 1, _MOST_REPLICAS, whole=True)
            if self.max_replicas is not None:
                least = self.replicas or 1
                check_number("max_replicas", self.max_replicas, least, _MOST_REPLICAS, whole=True)
            check_number("drain_seconds", self.drain_seconds, 0, 86_400)
            check_number("request_log_mb", self.request_log_mb, 0, math.inf, whole=True)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def model_names(self, model: str) -> list[str]:
        """Replies carry the first."""
        names = self.served_model_name or model
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))

    @property
    def needs_ray(self) -> bool:
        return bool(self.replicas or self.max_replicas or self.ray_address)

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas or 1
