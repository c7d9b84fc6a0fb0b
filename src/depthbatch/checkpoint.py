"""A model's files, in a folder or on the Hugging Face Hub. Only data is read, never code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthbatch.errors import ConfigError

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config_name: str = "config.json"
    hub_name: str | None = None
    revision: str | None = None

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        """Find a folder, a lone config file or a hub name. Weights are fetched only when used."""
        path = Path(model).expanduser()
        if path.is_file():
            checkpoint = cls(path.parent, path.name)
        elif path.is_dir():
            checkpoint = cls(path)
        elif str(model).startswith(("/", ".", "~")) or str(model).count("/") > 1:
            raise ConfigError(f"{model} does not exist")
        else:
            folder = _download(str(model), revision, _SMALL_FILES)
            checkpoint = cls(folder, hub_name=str(model), revision=revision)
        if not (checkpoint.folder / checkpoint.config_name).is_file():
            raise ConfigError(f"{model} has no config.json, so it is no Hugging Face checkpoint")
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's top-level object, which is empty if there is no such file."""
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())  # bytes, so that BOMs and UTF-16 are detected
        except (ValueError, OSError) as error:
            raise ConfigError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = sorted(set(self.read_json(WEIGHT_INDEX).get("weight_map", {}).values()))
        names = names or [WEIGHTS]
        folder = self.folder
        if self.hub_name and not all((folder / name).is_file() for name in names):
            folder = _download(self.hub_name, self.revision, names)
        for name in names:
            if not (folder / name).is_file():
                raise ConfigError(
                    f"{self.hub_name or folder} has no {name}. Only safetensors weights are read;"
                    " --random-weights needs none"
                )
        return [folder / name for name in names]


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {error}"
        ) from None
