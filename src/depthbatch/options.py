"""The engine's settings: the flags of `depthbatch serve` and the keywords of `LLM`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from depthbatch.errors import ConfigError, RequestError
from depthbatch.params import check_number

Device = Literal["auto", "cpu"]
DType = Literal["auto", "float32", "bfloat16"]
Kernels = Literal["native", "reference"]
Policy = Literal["continuous", "depth"]

_CHOICES = {"device": Device, "dtype": DType, "kernels": Kernels, "policy": Policy}
_COUNTS = {
    "threads": 1024,
    "max_num_seqs": 65536,
    "max_num_batched_tokens": 1 << 20,
    "max_model_len": math.inf,
    "kv_cache_tokens": math.inf,
    "depth": 1024,
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    device: Device = "auto"
    dtype: DType = "auto"
    kernels: Kernels = "native"
    threads: int | None = None
    policy: Policy = "depth"
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 256
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    prefix_caching: bool = True
    depth: int | None = None
    exit_criterion: str | None = None
    exit_threshold: float | None = None
    min_depth: int | None = None
    random_weights: bool = False
    replay_depths: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, literal in _CHOICES.items():
            if (value := getattr(self, name)) not in get_args(literal):
                known = ", ".join(get_args(literal))
                raise ConfigError(f"{name} {value!r} is not implemented; choose from {known}")
        try:
            for name, limit in _COUNTS.items():
                if (value := getattr(self, name)) is not None:
                    check_number(name, value, 1, limit, whole=True)
            for depth in self.replay_depths or ():
                check_number("replay_depths", depth, 1, _COUNTS["depth"], whole=True)
        except RequestError as error:
            raise ConfigError(str(error)) from None
