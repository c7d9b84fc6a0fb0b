"""Reads weights from safetensors files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from depthbatch.core.checkpoint import text_model_name
from depthbatch.core.errors import ConfigError
from depthbatch.weights.methods import Method, gather_weights
from depthbatch.weights.stored import StoredWeights, Tensor, file_version

_KINDS = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


def read_safetensors(
    files: Sequence[Path], method: Method | None = None, modules: Sequence[Path] = ()
) -> StoredWeights:
    """The tensors of `modules` get the name of their folder as a prefix."""
    tensors = {name: tensor for path in files for name, tensor in _tensors_in(path)}
    for path in modules:
        tensors |= {f"{path.parent.name}.{name}": each for name, each in _tensors_in(path)}
    return StoredWeights(gather_weights(tensors, method or Method()))


def _tensors_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        # The library checks the header against the file, but does not give the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start, version = file.tell(), file_version(path)
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from None
    header.pop("__metadata__", None)
    for stored_name, entry in header.items():
        if (name := text_model_name(stored_name)) is None:
            continue
        if (kind := entry["dtype"]) not in _KINDS:
            raise ConfigError(f"{name} is stored as {kind}, which is not implemented")
        offset, shape = data_start + entry["data_offsets"][0], tuple(entry["shape"])
        yield name, Tensor(path, offset, _KINDS[kind], shape, f"{name} in {version}")
