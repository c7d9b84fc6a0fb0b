"""A model's files, in a folder or on the Hugging Face Hub. Only data is read, never code."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from depthbatch.core import hub
from depthbatch.core.errors import ConfigError

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"(\w[\w.+-]*/)*\w[\w.+ -]*")  # in the folder, and no pattern
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_SMALL_FILES = ["config.json", "generation_config.json", *TEXT_FILES, WEIGHT_INDEX]
_SMALL_FILES += ["modules.json", "*sentence_*.json", "[0-9]*_*/config.json", "vocab.txt"]
# Towers for images and sound, and heads that guess several tokens. We never read them.
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|mtp)\."
)
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.|(?=lm_head\.))?")


def text_model_name(tensor: str) -> str | None:
    """What a tensor is called where the text model stands alone, or None if it is no part of it."""
    if _NOT_TEXT.match(tensor):
        return None
    inner, changes = _TEXT_PREFIX.subn("", tensor)
    return f"model.{inner}" if changes and not inner.startswith("lm_head.") else inner


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config_name: str = "config.json"
    hub_name: str | None = None
    gguf: Path | None = None  # if this file is all of it, and the folder is none of it
    # What stands in for the folder's small files. None hides one.
    files: Mapping[str, bytes | None] = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        """Of a Hugging Face model. Weights are fetched only when used."""
        checkpoint = cls.find(model, revision)
        if not os.path.isfile(checkpoint.folder / checkpoint.config_name):
            raise ConfigError(
                f"{model} has no config.json, so it is no Hugging Face checkpoint. If it holds GGUF"
                f" files, name a type, as in {model}:Q4_K_M"
            )
        return checkpoint

    @classmethod
    def find(cls, model: str | Path, revision: str | None) -> "Checkpoint":
        """A folder, a lone config file or a hub name."""
        path = Path(os.path.expanduser(model))
        if os.path.isfile(path):
            return cls(path.parent, path.name)
        if os.path.isdir(path):
            return cls(path)
        if str(model).startswith(("/", ".", "~")) or str(model).count("/") > 1:
            raise ConfigError(f"{model} does not exist, or cannot be read")
        return cls(hub.download(str(model), revision, _SMALL_FILES), hub_name=str(model))

    def describe(self, name: str) -> str:
        """A small file, for a message."""
        return (
            f"{name} of {self.gguf or '--tokenizer'}"
            if name in self.files
            else str(self.folder / name)
        )

    def read(self, name: str) -> bytes | None:
        if self.gguf or name in self.files:
            return self.files.get(name)
        try:
            return (self.folder / name).read_bytes() if (self.folder / name).is_file() else None
        except OSError as error:
            raise ConfigError(f"{self.describe(name)} cannot be read: {error}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's top-level object, which is empty if there is no such file."""
        if (data := self.read(name)) is None:
            return {}
        try:
            content = json.loads(data)  # bytes, so that BOMs and UTF-16 are detected
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{self.describe(name)} cannot be read as JSON: {error}") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{self.describe(name)} must hold a JSON object")
        return content

    def tokenizer_settings(self) -> dict[str, Any]:
        """Older checkpoints keep their special tokens in a file of their own."""
        return self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")

    def weight_files(self) -> list[Path]:
        """The index's shards, or the single file. Merging shards often leaves the index behind."""
        places = self.read_json(WEIGHT_INDEX).get("weight_map", {})
        if not isinstance(places, dict) or not all(
            isinstance(name, str) and _WEIGHT_FILE.fullmatch(name) for name in places.values()
        ):
            raise ConfigError(f"weight_map in {WEIGHT_INDEX} must name files in the model's folder")
        shards = sorted({file for name, file in places.items() if text_model_name(name)}) or [
            WEIGHTS
        ]
        for names in (shards, [WEIGHTS]):
            if self.hub_name and self._missing(names):
                # A snapshot is named for its commit. The branch may have moved on since.
                hub.download(self.hub_name, self.folder.name, names)
            if not self._missing(names):
                return [self.folder / name for name in names]
        raise ConfigError(
            f"{self.hub_name or self.folder} has no {self._missing(shards)[0]}. Only safetensors"
            " and GGUF weights are read; --random-weights needs none"
        )

    def module_weights(self, folder: str) -> Path:
        """Those of one of sentence-transformers' modules."""
        names = [f"{folder}/{WEIGHTS}"]
        if self.hub_name and self._missing(names):
            hub.download(self.hub_name, self.folder.name, names)
        if self._missing(names):
            place = self.hub_name or self.folder
            raise ConfigError(f"{place} has no {names[0]}. Only safetensors weights are read")
        return self.folder / names[0]

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not os.path.isfile(self.folder / name)]
