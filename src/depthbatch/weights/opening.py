"""Turns what a user names as the model into a `Checkpoint`."""

import json
import os
from dataclasses import replace
from pathlib import Path

from depthbatch.core.checkpoint import TEXT_FILES, Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions


def open_checkpoint(model: str | Path, options: EngineOptions) -> Checkpoint:
    checkpoint = _gguf(
        model, options.revision, with_model=True, with_tokenizer=not options.tokenizer
    )
    checkpoint = checkpoint or Checkpoint.open(model, options.revision)
    return _with_tokenizer(checkpoint, options.tokenizer) if options.tokenizer else checkpoint


def _gguf(model: str | Path, revision: str | None, **wanted_parts: bool) -> Checkpoint | None:
    path = Path(os.path.expanduser(model))
    place, _, wanted = str(model).rpartition(":")
    is_tagged = bool(place) and not os.path.exists(path)
    if not is_tagged and not _is_gguf(path):
        return None
    from depthbatch.weights.gguf.checkpoint import find_gguf, open_gguf  # slow to import

    return open_gguf(find_gguf(place, wanted, revision) if is_tagged else path, **wanted_parts)


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return path.suffix.lower() == ".gguf" and not os.path.isdir(path) and path.name == str(path)
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _with_tokenizer(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """What the other lacks stays the model's: its template, special tokens and defaults."""
    other = _gguf(name, None, with_model=False, with_tokenizer=True) or Checkpoint.find(name, None)
    named = other.config_name if other.config_name != "config.json" else "tokenizer.json"
    if (tokenizer := other.read(named)) is None:
        raise ConfigError(f"--tokenizer {name} has no tokenizer.json")
    ours, theirs = checkpoint.tokenizer_settings(), other.tokenizer_settings()
    ours.pop("added_tokens_decoder", None)  # its ids are the old vocabulary's
    files: dict[str, bytes | None] = {"tokenizer.json": tokenizer}
    files["tokenizer_config.json"] = json.dumps(ours | theirs).encode()
    templates = {file: other.read(file) for file in TEXT_FILES if "chat_template" in file}
    if theirs.get("chat_template") or any(templates.values()):
        files |= templates
    if defaults := other.read("generation_config.json"):
        files["generation_config.json"] = defaults
    return replace(checkpoint, files={**checkpoint.files, **files})
