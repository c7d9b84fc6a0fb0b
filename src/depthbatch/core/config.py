"""The configuration file: flags, workloads, API keys and extra models, in TOML."""

import dataclasses
import difflib
import json
import os
import re
import tomllib
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from depthbatch.core.errors import ConfigError
from depthbatch.core.options import LOOP_OPTIONS, EngineOptions, ServerOptions
from depthbatch.core.vllm_flags import YAML_SUFFIXES, from_vllm
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE, Workload, Workloads

VERSION = 1
OPERATOR = "default"  # the name of the key that --api-key gives
_MAX_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_NOUNS = {bool: "true or false", int: "an integer", float: "a number", dict: "a table"}
_FLAGS = typing.get_type_hints(EngineOptions) | typing.get_type_hints(ServerOptions)
_TOP = _FLAGS | {
    "version": int,
    "default_workload": str,
    "workloads": dict,
    "keys": dict,
    "no_prefix_caching": bool,
    "cors_origin": Sequence[str],
    "extra_model": Sequence[str],
    "models": dict,
}
# These describe one checkpoint, so an extra model takes none of them from the first.
_OWN_FLAGS = "revision", "tokenizer", "convert", "dtype", "quantization", "max_model_len"
_MODEL = {"model": str} | {
    name: _FLAGS[name] for name in (*_OWN_FLAGS, "chat_template", "max_num_batched_tokens")
}
_SECRETS = {"secret": str, "secret_env": str, "secret_file": Path}


@dataclass(frozen=True)
class Limits:
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent_requests: int | None = None


_LIMITS = typing.get_type_hints(Limits)
_KEY = _SECRETS | _LIMITS | {"workloads": Sequence[str], "admin": bool}


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    workloads: tuple[str, ...] = ()  # what it may use, its default first; none means all
    table: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as the file has it
    limits: Limits = Limits()
    is_admin: bool = False


@dataclass(frozen=True)
class ConfigFile:
    flags: Mapping[str, Any] = field(default_factory=dict)
    default_workload: str = INTERACTIVE
    workloads: Workloads = field(default_factory=lambda: BUILT_IN)
    keys: Mapping[str, Key] = field(default_factory=dict)
    model: str | None = None
    extra_models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # tables, by name


@dataclass(frozen=True)
class ModelSettings:
    source: str  # a name on the hub, or a path
    names: Sequence[str]
    options: EngineOptions
    chat_template: Path | None


@dataclass(frozen=True)
class Settings:
    """A file's flags, and over them those given on the command line."""

    engine: EngineOptions
    server: ServerOptions
    file: ConfigFile
    path: Path | None
    given: Mapping[str, Any] = field(repr=False)

    @classmethod
    def gather(cls, path: Path | None, given: Mapping[str, Any]) -> "Settings":
        return cls._of(read_config(path), path, given)

    @classmethod
    def from_table(cls, table: dict[str, Any], given: Mapping[str, Any]) -> "Settings":
        """From what a file would hold."""
        return cls._of(_parse(table, Path()), None, given)

    def models(self, first: str) -> list[ModelSettings]:
        """All that a server is to run."""
        server = self.server
        models = [
            ModelSettings(first, server.model_names(first), self.engine, server.chat_template)
        ]
        tables = [(name, {"model": name}) for name in server.extra_models]
        usual = {name: getattr(EngineOptions, name) for name in (*_OWN_FLAGS, *LOOP_OPTIONS)}
        for name, table in (*tables, *self.file.extra_models.items()):
            if any(name in model.names for model in models):
                raise ConfigError(f"two models have the name {name!r}")
            own = usual | dict(table)
            source, template = own.pop("model"), own.pop("chat_template", None)
            try:
                options = dataclasses.replace(self.engine, **own)
            except ConfigError as error:
                raise ConfigError(f"models.{name}: {error}") from None
            models.append(ModelSettings(source, [name], options, template))
        return models

    @classmethod
    def _of(cls, file: ConfigFile, path: Path | None, given: Mapping[str, Any]) -> "Settings":
        flags = {**file.flags, **given}

        def those_of(kind: type) -> dict[str, Any]:
            return {f.name: flags[f.name] for f in dataclasses.fields(kind) if f.name in flags}

        server, engine = ServerOptions(**those_of(ServerOptions)), those_of(EngineOptions)
        if server.needs_ray and engine.get("device", "auto") == "auto":
            engine["device"] = "cpu"  # this machine's GPU says nothing of what replicas will find
        return cls(EngineOptions(**engine), server, file, path, given)


def read_config(path: Path | None) -> ConfigFile:
    if path is None:
        return ConfigFile()
    try:
        if path.suffix in YAML_SUFFIXES:
            return _parse_yaml(_read_text(path), path.parent)
        return _parse(tomllib.loads(_read_text(path)), path.parent)
    except (ValueError, RecursionError) as error:  # ours, TOML's, or an integer too long to read
        raise ConfigError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path.name} is over the limit of {_MAX_BYTES:,} bytes")
        text = data.decode(json.detect_encoding(data))  # as editors save it: BOM, UTF-16
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot be read: {error}") from None
    return re.sub("\r\n?", "\n", text)


def _parse_yaml(text: str, folder: Path) -> ConfigFile:
    """vLLM's form of the file, which may also name the model."""
    try:
        document = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"it is not valid YAML{place}") from None
    document = {str(key): value for key, value in _typed(document, dict, "it", folder).items()}
    model = _typed(document.pop("model"), str, "model", folder) if "model" in document else None
    return dataclasses.replace(_parse(document, folder), model=model)


def _parse(document: dict[str, Any], folder: Path) -> ConfigFile:
    if _typed(document.get("version", VERSION), int, "version", folder) != VERSION:
        raise ConfigError(f"it has version {document['version']!r}; this release reads {VERSION}")
    ours = {key: value for key, value in from_vllm(document).items() if value is not None}
    top = _checked(ours, _TOP, "", folder)
    if "no_prefix_caching" in top:
        top["prefix_caching"] = not top["no_prefix_caching"]
    if "cors_origin" in top:
        top["cors_origins"] = top["cors_origin"]
    if "extra_model" in top:
        top["extra_models"] = top["extra_model"]
    models = {name: _model(name, table, folder) for name, table in _named(top, "models").items()}
    workloads = dict(BUILT_IN)
    for name, table in _named(top, "workloads").items():
        workloads[name] = _workload(name, table, folder)
    if sum(workload.min_share for workload in workloads.values()) > 1 + 1e-9:
        raise ConfigError("the workloads' min_share add up to more than 1")
    default = top.get("default_workload", INTERACTIVE)
    _check_known(default, workloads, "default_workload names the unknown workload")
    keys = {name: _key(name, table, folder) for name, table in _named(top, "keys").items()}
    for name, key in keys.items():
        for workload in key.workloads:
            _check_known(workload, workloads, f"keys.{name} names the unknown workload")
    flags = {name: value for name, value in top.items() if name in _FLAGS}
    return ConfigFile(flags, default, workloads, keys, extra_models=models)


def _model(name: str, table: Any, folder: Path) -> dict[str, Any]:
    given = _checked(table, _MODEL, f"models.{name}.", folder)
    if "model" not in given:
        raise ConfigError(f"models.{name} needs model: a Hugging Face name or a folder")
    return given


def _workload(name: str, table: Any, folder: Path) -> Workload:
    given = _checked(table, typing.get_type_hints(Workload), f"workloads.{name}.", folder)
    if "window_ms" in given:
        given.setdefault("adaptive_window", False)
    try:
        return dataclasses.replace(BUILT_IN.get(name, Workload()), **given)
    except ConfigError as error:
        raise ConfigError(f"workloads.{name}: {error}") from None


def _key(name: str, table: Any, folder: Path) -> Key:
    given = _checked(table, _KEY, f"keys.{name}.", folder)
    if name == OPERATOR:
        raise ConfigError(f"keys.{name}: this name is kept for api_key")
    if given.get("workloads") == ():
        raise ConfigError(f"keys.{name}.workloads is empty; leave it out to allow all")
    limits = {limit: value for limit, value in given.items() if limit in _LIMITS}
    for limit, value in limits.items():
        if value < 1:
            raise ConfigError(f"keys.{name}.{limit} must be at least 1; leave it out for no limit")
    if len(sources := [item for item in given.items() if item[0] in _SECRETS]) != 1:
        raise ConfigError(f"keys.{name} needs one of secret_env, secret_file and secret")
    [(source, value)] = sources
    if source == "secret_env":
        secret, source = os.environ.get(value, ""), f"the variable {value}"
    else:
        secret = _read_text(value) if source == "secret_file" else value
    if not secret.strip():
        raise ConfigError(f"keys.{name}: {source} is empty or not set")
    workloads, is_admin = given.get("workloads", ()), given.get("admin", False)
    return Key(secret.strip(), workloads, given, Limits(**limits), is_admin)


def _named(top: dict[str, Any], section: str) -> dict[str, Any]:
    tables: dict[str, Any] = top.get(section, {})
    for name, table in tables.items():
        if not isinstance(table, dict) or not isinstance(name, str):
            raise ConfigError(f"{section}.{name} must be a table, as in [{section}.NAME]")
        if not _NAME.fullmatch(name):
            raise ConfigError(f"{section}: the name {name!r} must be 1 to 64 of A-Z a-z 0-9 . _ -")
    return tables


def _checked(
    table: dict[str, Any], kinds: Mapping[str, Any], place: str, folder: Path
) -> dict[str, Any]:
    """Keys may be spelled with dashes, as flags are."""
    given: dict[str, Any] = {}
    for spelled, value in table.items():
        name = str(spelled).replace("-", "_")
        _check_known(name, kinds, "unknown key", f"{place}{spelled}")
        if name in given:
            raise ConfigError(f"{place}{name} is given twice")
        given[name] = _typed(value, kinds[name], f"{place}{spelled}", folder)
    return given


def _typed(value: Any, kind: Any, name: str, folder: Path) -> Any:
    """Errors leave the value out, since it may be a secret."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        first, second, *_ = typing.get_args(kind)  # a value, or a list of them, or None
        kind = second if isinstance(value, list) and typing.get_origin(second) else first
    if typing.get_origin(kind) is Sequence:
        if not isinstance(value, list):
            raise ConfigError(f"{name} must be a list")
        [item_kind] = typing.get_args(kind)
        return tuple(_typed(item, item_kind, f"each of {name}", folder) for item in value)
    if typing.get_origin(kind) is Mapping:
        _, item_kind = typing.get_args(kind)
        items = _typed(value, dict, name, folder).items()
        return {str(key): _typed(item, item_kind, f"{name}.{key}", folder) for key, item in items}
    plain = str if kind is Path or typing.get_origin(kind) is Literal else kind
    if type(value) is not plain and (plain, type(value)) != (float, int):
        raise ConfigError(f"{name} must be {_NOUNS.get(plain, 'a string')}")
    if (plain is str and "\0" in value) or (type(value) is int and value.bit_length() > 64):
        raise ConfigError(
            f"{name} holds {'a NUL character' if plain is str else 'too many digits'}"
        )
    if value == "":
        raise ConfigError(f"{name} is empty; fill it in or leave it out")
    try:
        return folder / Path(value).expanduser() if kind is Path else value
    except RuntimeError:
        raise ConfigError(f"{name} begins with ~, and that home folder is unknown") from None


def _check_known(name: str, known: Collection[str], problem: str, shown: str = "") -> None:
    if name not in known:
        [nearest] = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
        raise ConfigError(f"{problem} {shown or name!r}; the nearest valid one is {nearest!r}")
