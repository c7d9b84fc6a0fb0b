"""Turns what a user names as the model into a `Checkpoint`."""

import os
from dataclasses import replace
from pathlib import Path

from depthbatch.core.checkpoint import TEXT_FILES, Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions


def open_checkpoint(model: str | Path, options: EngineOptions) -> Checkpoint:
    checkpoint = _gguf(model, options.revision, with_tokenizer=not options.tokenizer)
    checkpoint = checkpoint or Checkpoint.open(model, options.revision)
    return _with_tokenizer(checkpoint, options.tokenizer) if options.tokenizer else checkpoint


def _gguf(model: str | Path, revision: str | None, with_tokenizer: bool) -> Checkpoint | None:
    path = Path(os.path.expanduser(model))
    place, _, wanted = str(model).rpartition(":")
    is_tagged = bool(place) and not os.path.exists(path)
    if not is_tagged and not _is_gguf(path):
        return None
    from depthbatch.weights.gguf.checkpoint import find_gguf, open_gguf  # slow to import

    return open_gguf(find_gguf(place, wanted, revision) if is_tagged else path, with_tokenizer)


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return path.suffix.lower() == ".gguf" and not os.path.isdir(path) and path.name == str(path)
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _with_tokenizer(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """The model keeps its chat template and its generation_config.json if the other has none."""
    other = _gguf(name, None, with_tokenizer=True) or Checkpoint.find(name, None)
    files = {file: other.read(file) for file in (*TEXT_FILES, "generation_config.json")}
    if files["tokenizer.json"] is None:
        raise ConfigError(f"--tokenizer {name} has no tokenizer.json")
    kept = ["generation_config.json"]
    if not other.read_json("tokenizer_config.json").get("chat_template"):
        kept.append("chat_template.jinja")
    files = {file: data for file, data in files.items() if data or file not in kept}
    return replace(checkpoint, files={**checkpoint.files, **files})
