"""A model's files, in a folder or on the Hugging Face Hub. Only data is read, never code."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthbatch.core.errors import ConfigError

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"(\w[\w.+-]*/)*\w[\w.+ -]*")  # in the folder, and no pattern
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    WEIGHT_INDEX,
]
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

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        """Find a folder, a lone config file or a hub name. Weights are fetched only when used."""
        path = Path(os.path.expanduser(model))
        if os.path.isfile(path):
            checkpoint = cls(path.parent, path.name)
        elif os.path.isdir(path):
            checkpoint = cls(path)
        elif str(model).startswith(("/", ".", "~")) or str(model).count("/") > 1:
            raise ConfigError(f"{model} does not exist, or cannot be read")
        else:
            folder = _download(str(model), revision, _SMALL_FILES)
            checkpoint = cls(folder, hub_name=str(model))
        if not os.path.isfile(checkpoint.folder / checkpoint.config_name):
            raise ConfigError(f"{model} has no config.json, so it is no Hugging Face checkpoint")
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's top-level object, which is empty if there is no such file."""
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())  # bytes, so that BOMs and UTF-16 are detected
        except (ValueError, OSError, RecursionError) as error:
            raise ConfigError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object")
        return content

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
                _download(self.hub_name, self.folder.name, names)
            if not self._missing(names):
                return [self.folder / name for name in names]
        raise ConfigError(
            f"{self.hub_name or self.folder} has no {self._missing(shards)[0]}. Only safetensors"
            " weights are read; --random-weights needs none"
        )

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not os.path.isfile(self.folder / name)]


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    silence = _why_unreachable(name, revision)
    try:
        options: dict[str, Any] = {"revision": revision, "local_files_only": bool(silence)}
        return Path(snapshot_download(name, allow_patterns=files, **options))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms there, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "there is no such model, or it is private and HF_TOKEN does not open it"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except Exception as error:  # its HTTP client's errors, and Xet's, pass through as they are
        cause = silence or _one_line(error)
    raise ConfigError(
        f"{name} is not a folder, and could not be fetched from the Hugging Face Hub: {cause}"
    )


def _why_unreachable(name: str, revision: str | None) -> str | None:
    """`snapshot_download` waits for ever for a silent hub, even with the model in its cache."""
    from huggingface_hub import HfApi, constants, errors

    try:
        HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError:
        return None
    except Exception as error:
        return _one_line(error)
    return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
