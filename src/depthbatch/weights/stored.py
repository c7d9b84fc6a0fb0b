"""The weights of a checkpoint's files, whatever their format."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.errors import ConfigError
from depthbatch.weights.formats import Quantized, numpy_type, to_floats
from depthbatch.weights.weight import Weight, as_matrix

FLOAT_TYPES = "float16", "bfloat16", "float32", "float64"
# Tables that some checkpoints store, and that we compute.
_DERIVED = ("rotary_emb.inv_freq", "freqs_cis")


def file_version(path: Path) -> str:
    """A copy can keep a file's time of modification, but never its time of change."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True)
class Tensor:
    """An array in a file."""

    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]
    origin: str

    def array(self) -> NDArray[Any]:
        """Mapped for each use, so that a slice's pages leave our memory with the slice."""
        shape = as_matrix(self.shape) or (1,)
        return np.asarray(np.memmap(self.path, numpy_type(self.kind), "r", self.offset, shape))

    def number(self) -> float:
        return float(to_floats(self.kind, self.array()).flat[0])

    def weight(self) -> Weight:
        return Weight(self.kind, self.shape, lambda a, b: self.array()[a:b], self.origin)


class StoredWeights:
    """A `Reader` that knows which of its weights nobody took."""

    def __init__(self, weights: dict[str, Weight]) -> None:
        self._weights = weights
        self.quantized = {w.format for w in weights.values() if isinstance(w.format, Quantized)}
        self._unused = {name for name in weights if not name.endswith(_DERIVED)}
        counts: Counter[str] = Counter()
        for weight in weights.values():
            kind = weight.format if isinstance(weight.format, str) else "quantized"
            counts[kind] += math.prod(weight.shape)
        self.main_format = max(counts, key=counts.__getitem__, default="bfloat16")

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def take(self, name: str, *shape: int) -> Weight:
        if (weight := self._weights.get(name)) is None:
            raise ConfigError(f"the checkpoint has no tensor {name}")
        if weight.shape != shape:
            raise ConfigError(
                f"{name} has shape {list(weight.shape)}, but config.json implies {list(shape)}"
            )
        if isinstance(weight.format, str) and weight.format not in FLOAT_TYPES:
            raise ConfigError(
                f"{name} is stored as {weight.format}, without scales in a layout that we implement"
            )
        self._unused.discard(name)
        return replace(weight, shape=as_matrix(shape))

    def skip(self, prefix: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def check_all_used(self) -> None:
        # AutoGPTQ stores a bias of zeros for each layer that has none.
        biases = [name for name in self._unused if name.endswith(".bias")]
        self._unused -= {name for name in biases if not self._weights[name].floats().any()}
        if self._unused:
            raise ConfigError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not explain"
                f" or whose feature is not implemented, such as {min(self._unused)}"
            )

    def size(self, float_bytes: float) -> float:
        """In memory, if each number that is not quantized takes this much."""
        return sum(
            math.prod(weight.shape[:-1]) * weight.format.row_bytes(weight.shape[-1])
            if isinstance(weight.format, Quantized)
            else math.prod(weight.shape) * float_bytes
            for weight in self._weights.values()
        )
