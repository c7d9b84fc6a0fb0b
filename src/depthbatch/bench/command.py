"""From the parsed flags of `depthbatch bench` to its loads and its targets."""

import itertools
import re
from collections.abc import Sequence, Sized
from dataclasses import fields
from pathlib import Path
from typing import Any

from depthbatch.bench.experiment import Load
from depthbatch.bench.figures import distribution
from depthbatch.bench.samples import Dataset
from depthbatch.bench.scenario import Stream, make_streams
from depthbatch.bench.settings import BenchError
from depthbatch.bench.targets import Target, TargetSpec
from depthbatch.bench.traffic import Traffic, chat_as_text, is_chat

LISTS = ("rate", "speedup", "burst", "concurrency")
DRY_RUN_REQUESTS = 10_000


def make_loads(scenario: Path | None, flags: dict[str, Any], seed: int) -> list[Load]:
    """A load for each value of the one flag that lists several. Flags set `Stream` fields."""
    keys = {field.name for field in fields(Stream)}
    flags = {key: value for key, value in flags.items() if key in keys and value is not None}
    listed = [key for key in LISTS if "," in flags.get(key, "")]
    if len(listed) > 1:
        raise BenchError(f"only one flag may list several values, not --{' and --'.join(listed)}")
    choices = {"": flags}
    for key in listed:
        choices = {f"{key} {v}": flags | {key: v} for v in re.split(r"\s*,\s*", flags[key].strip())}
    datasets: dict[str, Dataset | None] = {}
    loads = []
    for name, choice in choices.items():
        streams = make_streams(scenario, choice)
        traffic = [Traffic(stream, seed, datasets.get(stream.name)) for stream in streams]
        datasets = {each.stream.name: each.dataset for each in traffic}
        loads.append(Load(name, traffic))
    if "speedup" in flags and not loads[0].rate:
        raise BenchError("--speedup has no effect: no stream has a rate")
    return loads


def make_targets(specs: list[TargetSpec], timeout: float) -> list[Target]:
    """Each kind is imported only if it is used: one needs a web library, the other torch."""
    targets: list[Target] = []
    if urls := [spec for spec in specs if spec.kind == "url"]:
        from depthbatch.bench.http import HttpTarget

        targets += [HttpTarget(spec, timeout) for spec in urls]
    if engines := [spec for spec in specs if spec.kind == "engine"]:
        from depthbatch.bench.inprocess import engine_targets

        targets += engine_targets(engines, timeout)
    return targets


def preview(loads: list[Load]) -> list[str]:
    """What would be sent, in a few lines."""
    lines = []
    for load in loads:
        for each in load.traffic:
            lines.append(f"Stream {each.stream.name} {load.name}".strip() + f": {each.describe()}")
            lengths: dict[str, list[int]] = {}
            for request in itertools.islice(each.requests(0, {}), DRY_RUN_REQUESTS):
                prompt = chat_as_text(request.prompt) if is_chat(request.prompt) else request.prompt
                texts: Sequence[Sized] = request.texts
                for text in texts or [prompt]:
                    unit = "characters" if isinstance(text, str) else "tokens"
                    lengths.setdefault(f"input {unit}", []).append(len(text))
                if request.output_tokens:
                    lengths.setdefault("output tokens", []).append(request.output_tokens)
            for name, values in lengths.items():
                spread = distribution(values) or {}
                ranks = ", ".join(f"{r} {spread[r]:,.0f}" for r in ("mean", "p50", "p99", "max"))
                first = f" (of the first {len(values):,})" * (len(values) == DRY_RUN_REQUESTS)
                lines.append(f"  {name}: {ranks}{first}")
            lines += [f"  {note}" for note in each.notes()]
    return lines
