"""Where a model's tensors come from: safetensors files, or a random generator."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from depthbatch import host
from depthbatch.errors import ConfigError

_FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
# Tables that some checkpoints store, and that we compute.
_DERIVED = ("rotary_emb.inv_freq", "freqs_cis")


class Weights(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor that a checkpoint may leave out is there."""

    def take(self, name: str, *shape: int) -> Tensor: ...


class StoredWeights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        sizes: dict[str, int] = {}
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    self._files[name] = path
                    stored = file.get_slice(name)
                    if (kind := stored.get_dtype()) not in _FLOAT_TYPES:
                        raise ConfigError(
                            f"{name} is stored as {kind}: quantized weights are not implemented"
                        )
                    sizes[kind] = sizes.get(kind, 0) + math.prod(stored.get_shape())
        self.dtype = _FLOAT_TYPES[max(sizes, key=sizes.__getitem__, default="BF16")]
        self.count = sum(sizes.values())
        self._unused = {name for name in self._files if not name.endswith(_DERIVED)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        # Opened for each tensor, so that no more than one is ever mapped into memory.
        with _open(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        self._unused.discard(name)
        return tensor

    def check_all_used(self) -> None:
        if self._unused:
            raise ConfigError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not explain"
                f" or whose feature is not implemented, such as {min(self._unused)}"
            )


class RandomWeights:
    """Repeats one block of noise, since drawing billions of numbers would take minutes."""

    _PERIOD = 1_000_003  # prime, so that no two rows of a matrix are equal

    def __init__(self) -> None:
        self._noise = torch.randn(self._PERIOD, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 and name.endswith("weight"):  # a norm's
            return torch.ones(shape)
        count, start = math.prod(shape), zlib.crc32(name.encode()) % self._PERIOD
        if 8 * count > host.free_memory():  # room for it, and for the copies that packing makes
            raise ConfigError(f"the model is too large: the free memory ran out at {name}")
        block = (self._noise.roll(start)[:count] / math.sqrt(shape[-1])).bfloat16()
        return block.repeat(math.ceil(count / len(block)))[:count].view(shape)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from None
