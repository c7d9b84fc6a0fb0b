"""Turn what a user typed, in a flag or a TOML file, into the fields of a dataclass."""

import dataclasses
import difflib
import enum
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from depthbatch.core.config import Settings
from depthbatch.core.options import EngineOptions

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
KINDS = {bool: "true or false", int: "a whole number", float: "a number", dict: "a table"}


class BenchError(Exception):
    """A fault that the user can put right. The message names its cause."""


def check_key(key: str, known: Collection[str]) -> None:
    if key not in known:
        near = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(known)}"
        raise BenchError(f"unknown setting {key!r}: {hint}")


def check_goals(attainment: float, price_per_hour: float | None) -> None:
    if not 0 < attainment <= 1:
        raise BenchError(f"--attainment is a share, above 0 and at most 1, not {attainment}")
    if not 0 <= (price_per_hour or 0) < math.inf:
        raise BenchError("--price-per-hour must be positive and finite")


def typed_fields(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, each converted to the type of the field of `owner` that it names."""
    hints = typing.get_type_hints(owner)
    known = [field.name for field in dataclasses.fields(owner) if field.init]
    for key in values:
        check_key(key, known)
    return {key: convert(key, value, hints[key]) for key, value in values.items()}


def engine_fields(values: Mapping[str, str]) -> dict[str, Any]:
    """Engine flags with their types, and `config`, the name of a file for `serve`."""
    for key in values:
        check_key(key, [*(field.name for field in dataclasses.fields(EngineOptions)), "config"])
    flags = typed_fields(EngineOptions, {k: v for k, v in values.items() if k != "config"})
    return flags | {key: value for key, value in values.items() if key == "config"}


def engine_settings(fields: Mapping[str, Any]) -> Settings:
    """Flags win over the file, as they do for `serve`."""
    path = Path(fields["config"]).expanduser() if "config" in fields else None
    return Settings.gather(path, {key: value for key, value in fields.items() if key != "config"})


def listed(flag: str, text: str | None, kind: type) -> tuple[Any, ...] | None:
    """The values of a flag such as `1,2,3`."""
    return None if text is None else tuple(convert(flag, item, kind) for item in text.split(","))


def convert(key: str, value: Any, hint: Any) -> Any:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return convert(key, value, arguments[0])
    if kind in (tuple, list, Sequence):
        items = value if isinstance(value, list) else str(value).split(",")
        return tuple(convert(key, item, arguments[0]) for item in items)
    if kind is Literal or isinstance(kind, enum.EnumType):
        choices = {str(getattr(choice, "value", choice)): choice for choice in arguments or hint}
        if str(value) not in choices:
            raise BenchError(f"{key} must be one of {', '.join(choices)}, not {value!r}")
        return choices[str(value)]
    try:
        if kind is bool:
            return BOOLEANS[str(value).lower()]
        if kind is dict and isinstance(value, dict):
            return value
        if kind in (str, Path) and not isinstance(value, dict | list):
            return kind(str(value))
        if kind in (int, float) and math.isfinite(number := kind(str(value))):
            return number
    except (KeyError, ValueError, OverflowError):
        pass
    raise BenchError(f"{key} must be {KINDS.get(kind, 'text')}, not {value!r}")
