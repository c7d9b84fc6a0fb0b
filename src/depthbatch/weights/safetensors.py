"""Reads weights from safetensors files."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from depthbatch.core.checkpoint import text_model_name
from depthbatch.core.errors import ConfigError
from depthbatch.weights.formats import numpy_type
from depthbatch.weights.weight import Weight, as_matrix

_FORMATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
# Tables that some checkpoints store, and that we compute.
_DERIVED = ("rotary_emb.inv_freq", "freqs_cis")


class SafetensorsReader:
    def __init__(self, files: Sequence[Path]) -> None:
        self._weights = {name: weight for path in files for name, weight in _weights_in(path)}
        self._unused = {name for name in self._weights if not name.endswith(_DERIVED)}
        counts: Counter[str] = Counter()
        for weight in self._weights.values():
            counts[str(weight.format)] += math.prod(weight.shape)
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
        self._unused.discard(name)
        return replace(weight, shape=as_matrix(shape))

    def skip(self, prefix: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def check_all_used(self) -> None:
        if self._unused:
            raise ConfigError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not explain"
                f" or whose feature is not implemented, such as {min(self._unused)}"
            )


def _weights_in(path: Path) -> Iterator[tuple[str, Weight]]:
    try:
        # The library checks the header against the file, but does not give the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start, status = file.tell(), path.stat()
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from None
    header.pop("__metadata__", None)
    # A copy can keep a file's time of modification, but never its time of change.
    version = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    for stored_name, entry in header.items():
        if (name := text_model_name(stored_name)) is None:
            continue
        if (kind := entry["dtype"]) not in _FORMATS:
            raise ConfigError(f"{name} is stored as {kind}: quantized weights are not implemented")
        offset, shape = data_start + entry["data_offsets"][0], tuple(entry["shape"])
        yield name, _mapped(path, offset, _FORMATS[kind], shape, f"{name} in {version}")


def _mapped(path: Path, offset: int, format: str, shape: tuple[int, ...], origin: str) -> Weight:
    def read(start: int, stop: int) -> NDArray[Any]:
        # Mapped for each read, so that a slice's pages leave our memory with the slice.
        return np.asarray(np.memmap(path, numpy_type(format), "r", offset, as_matrix(shape)))[
            start:stop
        ]

    return Weight(format, shape, read, origin)
