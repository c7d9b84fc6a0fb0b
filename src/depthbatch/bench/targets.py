"""What to measure: a server or an engine, with its settings, as the command line gives it."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from depthbatch.bench.scenario import check_body
from depthbatch.bench.schedule import Schedule
from depthbatch.bench.settings import BenchError, check_key, engine_fields
from depthbatch.bench.traffic import Request

Kind = Literal["url", "engine"]
SERVER_KEYS = ("model", "api_key")


@dataclass(frozen=True)
class TargetSpec:
    name: str
    kind: Kind
    address: str  # a URL, or a model's name or folder
    settings: dict[str, Any]  # SERVER_KEYS, or fields of EngineOptions and `config`
    body: dict[str, Any]

    def public(self) -> dict[str, Any]:
        """What a report may show: no key and no password."""
        settings = {key: value for key, value in self.settings.items() if key != "api_key"}
        address = without_password(self.address) if self.kind == "url" else self.address
        return {**vars(self), "address": address, "settings": settings}


class Target(Protocol):
    spec: TargetSpec
    cache_key: str  # equal for targets that share a prefix cache

    def open(self) -> bool:
        """Get ready to run, or raise a BenchError. Returns whether it needs warming up."""

    def prepare(self, request: Request) -> Any: ...

    def run(self, schedule: Schedule, tick: Callable[[], None]) -> dict[str, Any]:
        """Send all of `schedule`, calling `tick` now and then. Returns the target's own figures."""


def without_password(url: str) -> str:
    """Without the query either, where some services take a key."""
    return re.sub(r"(?:^|(?<=//))[^/\s]*@|\?\S*", "", url)


def parse_targets(
    urls: list[str], engines: list[str], shared: dict[str, str], variants: list[str]
) -> list[TargetSpec]:
    """Each URL and engine, once for each variant. Later settings win: shared, own, variant's."""
    places: list[tuple[Kind, str]] = [("url", url) for url in urls]
    places += [("engine", engine) for engine in engines]
    if not places:
        raise BenchError("nothing to measure: give --url URL for a server, or --engine MODEL")
    specs: list[TargetSpec] = []
    for kind, text in places:
        address, *rest = re.split(r"\s+(?=[\w.-]+=)", text.strip(), maxsplit=1)
        own = parse_settings("".join(rest))
        for variant in map(parse_settings, variants or [""]):
            # With both kinds of target, a shared setting goes to the kind that knows it.
            common = {k: v for k, v in shared.items() if not (urls and engines) or _suits(k, kind)}
            labels = []
            if len(places) > 1 or not variants:
                short = re.sub(r"^\w+://", "", without_password(address)).rstrip("/")
                labels.append(_label(own, short if kind == "url" else short.split("/")[-1]))
            name = " ".join([*labels, _label(variant, "")]).strip() or "default"
            if any(spec.name == name for spec in specs):
                name = f"{name} #{len(specs) + 1}"
            specs.append(_spec(name, kind, address, common | own | variant))
    return specs


def parse_settings(text: str) -> dict[str, str]:
    try:
        return dict(map(parse_setting, shlex.split(text)))
    except ValueError as error:
        raise BenchError(f"settings cannot be read: {error}") from None


def parse_setting(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not equals:
        raise BenchError(f"expected KEY=VALUE, not {word!r}")
    return key if key.startswith("body.") else key.replace("-", "_"), value


def _suits(key: str, kind: Kind) -> bool:
    return key.startswith("body.") or (key in SERVER_KEYS) == (kind == "url")


def _label(settings: dict[str, str], place: str) -> str:
    shown = [f"{key}={value}" for key, value in settings.items() if key != "api_key"]
    return settings.get("name") or " ".join([place, *shown]).strip()


def _spec(name: str, kind: Kind, address: str, given: dict[str, str]) -> TargetSpec:
    body = {key[5:]: _json(value) for key, value in given.items() if key.startswith("body.")}
    check_body(body)
    settings = {k: v for k, v in given.items() if k != "name" and not k.startswith("body.")}
    if kind == "engine":
        if "model" in settings:
            raise BenchError("--model names a served model; in-process, give --engine MODEL alone")
        return TargetSpec(name, kind, address, engine_fields(settings), body)
    for key in settings:
        try:
            check_key(key, SERVER_KEYS)
        except BenchError as error:
            raise BenchError(f"{error} (a field of the request is written body.{key})") from None
    return TargetSpec(name, kind, address, settings, body)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
