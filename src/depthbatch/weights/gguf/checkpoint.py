"""Finds a GGUF file, and makes a `Checkpoint` of it."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from depthbatch.core import hub
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.weights.gguf.config import generation_config, model_config
from depthbatch.weights.gguf.header import read_header, split_names
from depthbatch.weights.gguf.vocabulary import Vocabulary

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def open_gguf(path: Path, with_model: bool, with_tokenizer: bool) -> Checkpoint:
    header = read_header(path)
    config, vocabulary = model_config(header) if with_model else None, Vocabulary(header)
    documents = {"tokenizer_config.json": vocabulary.settings()}
    if config:
        documents["config.json"] = config | {"eos_token_id": vocabulary.stop_tokens()}
        documents["generation_config.json"] = generation_config(header)
    if with_tokenizer and vocabulary.tokens:
        documents["tokenizer.json"] = vocabulary.tokenizer()
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in documents.items()}
    for key, name in (
        ("tokenizer.chat_template", "chat_template.jinja"),
        ("tokenizer.chat_template.tool_use", "additional_chat_templates/tool_use.jinja"),
    ):
        if key in header.metadata:
            texts[name] = str(header.metadata[key])
    files = {name: text.encode() for name, text in texts.items()}
    return Checkpoint(header.path.parent, gguf=header.path, files=files)


def find_gguf(place: str, wanted: str, revision: str | None) -> Path:
    """In a folder or on the hub, by its type or its name. Nothing else is fetched."""
    if os.path.isdir(folder := Path(os.path.expanduser(place))):
        names = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]
        return folder / _choose(place, wanted, names)
    name = _choose(place, wanted, hub.list_files(place, revision))
    return (
        hub.download(place, revision, [re.sub(r"([*?[])", r"[\1]", n) for n in split_names(name)])
        / name
    )


def _choose(place: str, wanted: str, names: Sequence[str]) -> str:
    # A projector is a vision tower, which sits beside the model in the same types.
    models = {
        _ENDING.sub("", name): name
        for name in sorted(names, reverse=True)
        if _ENDING.search(name) and "mmproj" not in name.lower()
    }
    stem = _ENDING.sub("", wanted)
    pattern = re.compile(rf"(^|[-._/]){re.escape(stem)}$", re.IGNORECASE)
    found = [stem] if stem in models else sorted(filter(pattern.search, models))
    if len(found) == 1:
        return models[found[0]]
    if found:
        raise ConfigError(f"{place} has several files of {wanted}. Name one: {', '.join(found)}")
    others = f"; it has {', '.join(sorted(models))}" if models else ""
    raise ConfigError(f"{place} has no GGUF file of {wanted}{others}")
