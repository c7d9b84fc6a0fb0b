"""What traffic to send: streams, from flags or from a scenario file."""

import json
import math
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from depthbatch.bench.cells import MAX_TOKENS
from depthbatch.bench.files import read_text
from depthbatch.bench.settings import BenchError, check_key, typed_fields

SCENARIO_VERSION = 1
MAX_REQUESTS = 1_000_000
SLO_NAMES = ("ttft", "tpot", "gap", "e2e")
OWN_PACE_KEYS = {"rate", "burst", "concurrency"}  # a stream with one of these takes none from flags
PACE_KEYS = {*OWN_PACE_KEYS, "arrival"}
NORMAL_P99 = 2.326348


@dataclass(frozen=True)
class Lengths:
    """Token counts: `128`, even on `64-256`, or long-tailed as `p50=128,p99=2000,max=4000`."""

    low: int
    high: int
    median: int | None = None
    sigma: float = 0

    @classmethod
    def parse(cls, name: str, text: str) -> "Lengths":
        text, lengths = text.replace(" ", ""), None
        if even := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text):
            lengths = cls(int(even[1]), int(even[2] or even[1]))
        elif tail := re.fullmatch(r"p50=(\d{1,9}),p99=(\d{1,9})(?:,max=(\d{1,9}))?", text):
            median, p99 = int(tail[1]), int(tail[2])
            if 0 < median <= p99:
                most = int(tail[3] or min(4 * p99, MAX_TOKENS))
                lengths = cls(1, most, median, math.log(p99 / median) / NORMAL_P99)
        if lengths is None or not 1 <= lengths.low <= lengths.high <= MAX_TOKENS:
            forms = "128, 64-256 or p50=128,p99=2000"
            raise BenchError(f"{name} is {text!r}: write {forms}, from 1 to {MAX_TOKENS:,}")
        return lengths

    def draw(self, random: np.random.Generator) -> int:
        if self.low == self.high:
            return self.low
        if self.median is None:
            return int(random.integers(self.low, self.high, endpoint=True))
        length = round(random.lognormal(math.log(self.median), self.sigma))
        return min(max(length, self.low), self.high)


@dataclass(frozen=True)
class Stream:
    """One kind of traffic. Each field is a key of a scenario's stream, and most are flags too."""

    name: str = "main"
    workload: str | None = None
    dataset: Path | None = None
    input_tokens: str | None = None
    output_tokens: str | None = None
    length_scale: float = 1
    send_as: Literal["ids", "text", "chat", "embedding"] | None = None
    texts: int | None = None  # in a request for embeddings
    arrival: str | None = None
    rate: float | None = None
    speedup: float = 1
    burst: int | None = None
    concurrency: int | None = None
    requests: int | None = None
    duration: float | None = None
    start: float = 0
    until_others_end: bool = False
    slo: str | None = None
    api_key_env: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    turns: int = 1  # the requests of one conversation
    turn_tokens: int = 64  # that each adds to the prompt before it
    pause: float = 0  # seconds between them

    def __post_init__(self) -> None:
        for name in ("length_scale", "rate", "speedup", "duration"):
            if (value := getattr(self, name)) is not None and not 1e-6 <= value <= 1e9:
                raise BenchError(f"{name} must be from 1e-6 to 1e9, not {value}")
        for name in ("burst", "concurrency", "requests", "texts", "turns", "turn_tokens"):
            if (value := getattr(self, name)) is not None and not 1 <= value <= MAX_REQUESTS:
                raise BenchError(f"{name} must be from 1 to {MAX_REQUESTS:,}, not {value}")
        for name in ("start", "pause"):
            if (value := getattr(self, name)) < 0:
                raise BenchError(f"{name} must be 0 or more, not {value}")
        self._check_turns()
        if self.concurrency and (self.rate or self.burst or self.arrival):
            raise BenchError("concurrency is a closed loop: it takes no rate, burst or arrival")
        if self.burst and self.arrival:
            raise BenchError("bursts come evenly, so they take no arrival")
        if self.until_others_end and (self.requests or self.duration):
            raise BenchError("until_others_end takes the place of requests and duration")
        if self.texts and not self.embeds:
            raise BenchError("texts needs send_as embedding")
        if self.output_tokens and self.embeds:
            raise BenchError("an embedding has no output_tokens")
        if self.api_key_env and self.api_key_env not in os.environ:
            raise BenchError(f"api_key_env names {self.api_key_env}, which is not set")
        check_body(self.body)
        self.variation()
        self.limits_ms()

    @property
    def embeds(self) -> bool:
        return self.send_as == "embedding"

    def _check_turns(self) -> None:
        if self.turns == 1:
            if (self.turn_tokens, self.pause) != (Stream.turn_tokens, Stream.pause):
                raise BenchError("turn_tokens and pause need turns")
        elif not self.concurrency or self.dataset or self.embeds:
            raise BenchError("turns need concurrency and made-up prompts, and a model that replies")
        elif (self.requests or 0) % self.turns:
            raise BenchError(f"requests counts every turn: make it a multiple of {self.turns}")
        elif self.turns * self.turn_tokens > MAX_TOKENS:
            raise BenchError(f"turns times turn_tokens is over {MAX_TOKENS:,}")

    def variation(self) -> float:
        """The standard deviation of the gaps between arrivals, over their mean."""
        if self.arrival in (None, "poisson", "trace"):
            return 1
        gamma = re.fullmatch(r"gamma:(\d{1,2}(\.\d+)?)", self.arrival or "")
        if not gamma or float(gamma[1]) > 20:
            forms = "poisson, trace, or gamma:CV with CV from 0 (even) to 20 (very bursty)"
            raise BenchError(f"arrival is {self.arrival!r}: write {forms}")
        return float(gamma[1])

    def limits_ms(self) -> dict[str, float]:
        limits = {}
        for part in re.split(r"\s*,\s*", self.slo.strip()) if self.slo else ():
            limit = re.fullmatch(r"(\w+) *= *(\d{1,9}(?:\.\d+)?) *(ms|s)", part.lower())
            if not limit:
                raise BenchError(f"slo has {part!r}: write limits with units, as ttft=2s,tpot=50ms")
            check_key(limit[1], SLO_NAMES)
            limits[limit[1]] = float(limit[2]) * (1000 if limit[3] == "s" else 1)
        return limits


def check_body(body: dict[str, Any]) -> None:
    if taken := body.keys() & {"prompt", "messages", "input", "stream", "n", "max_tokens"}:
        raise BenchError(f"body cannot set {min(taken)}: the benchmark does")
    try:
        json.dumps(body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BenchError(f"body cannot be sent as JSON: {error}") from None


def make_streams(scenario: Path | None, flags: dict[str, Any]) -> list[Stream]:
    """The scenario's streams, in which `flags` fill what is not set; or one stream of flags."""
    flags = typed_fields(Stream, flags)
    if scenario is None:
        return [Stream(**flags)]
    try:
        document = tomllib.loads(read_text(scenario))
        for key in document:
            check_key(key, ("version", "streams"))
        if document.get("version", SCENARIO_VERSION) != SCENARIO_VERSION:
            raise BenchError(f"is version {document['version']}; this release reads version 1")
        tables = document.get("streams")
        if not tables or not isinstance(tables, dict):
            raise BenchError("has no [streams.NAME] table")
        streams = [_stream(name, table, scenario.parent, flags) for name, table in tables.items()]
        unused = PACE_KEYS & flags.keys()
        if unused and all(table.keys() & OWN_PACE_KEYS for table in tables.values()):
            raise BenchError(f"--{min(unused)} has no effect, as every stream sets its own pace")
        if all(stream.until_others_end for stream in streams):
            raise BenchError("every stream has until_others_end, so the run would never end")
    except (BenchError, tomllib.TOMLDecodeError) as error:
        raise BenchError(f"{scenario}: {error}") from None
    return streams


def _stream(name: str, table: Any, folder: Path, flags: dict[str, Any]) -> Stream:
    try:
        if not isinstance(table, dict):
            raise BenchError("must be a table")
        own = typed_fields(Stream, {key.replace("-", "_"): value for key, value in table.items()})
        if own.keys() & OWN_PACE_KEYS:
            flags = {key: value for key, value in flags.items() if key not in PACE_KEYS}
        if own.get("until_others_end"):
            flags = {key: flags[key] for key in flags.keys() - {"requests", "duration"}}
        if "dataset" in own:
            own["dataset"] = folder / own["dataset"].expanduser()
        for scale in ("speedup", "length_scale"):
            own[scale] = own.get(scale, 1) * flags.get(scale, 1)
        return Stream(**{**flags, **own, "name": name})
    except BenchError as error:
        raise BenchError(f"[streams.{name}] {error}") from None
