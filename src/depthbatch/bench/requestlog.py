"""The server's request log, as the demand that it records."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from depthbatch.bench.cells import MAX_TOKENS, whole_number
from depthbatch.bench.files import LineError, read_text
from depthbatch.bench.settings import BenchError
from depthbatch.params import MAX_CHOICES

FORMAT, VERSION = "depthbatch-request", 1
_TOO_BUSY = (429, 503)
_MOST_SEQUENCES = 1024 * MAX_CHOICES
_USUAL_OUTPUT = 64


class Logged(NamedTuple):
    time: float
    workload: str
    input_tokens: int
    output_tokens: int
    answered: bool  # if not, `output_tokens` is at first only its limit


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and value.get("format") == FORMAT


def read_log(path: Path, notes: set[str]) -> list[Logged]:
    """Each sequence that was asked for, in order of arrival: from a file, or a state folder."""
    files = [path]
    if path.is_dir():
        folder = path / "requests" if (path / "requests").is_dir() else path
        if not (files := sorted(folder.glob("*.jsonl"))):
            raise BenchError("is a folder with no request log: it has no requests/*.jsonl")
    found: list[Logged] = []
    skipped: Counter[str] = Counter()
    for file in files:
        try:
            for line, text in enumerate(read_text(file).split("\n"), 1):
                if text.strip():
                    found += _sequences(line, text, skipped)
        except BenchError as error:
            if file == path:
                raise
            if file.exists():  # a running server drops its oldest files
                raise BenchError(f"has a bad {file.name}: {error}") from None
    notes.update(f"{count:,} {what} are left out" for what, count in skipped.items())

    lengths = defaultdict(list)
    for each in found:
        if each.answered:
            lengths[each.workload].append(each.output_tokens)
    usual = {name: statistics.median_low(values) for name, values in lengths.items()}
    if unanswered := sum(not each.answered for each in found):
        notes.add(f"{unanswered:,} requests that got no token ask for their workload's median")
    for place, each in enumerate(found):
        if not each.answered:
            length = usual.get(each.workload, _USUAL_OUTPUT)
            found[place] = each._replace(output_tokens=min(each.output_tokens or length, length))
    return sorted(found, key=lambda each: each.time)


def _sequences(line: int, text: str, skipped: Counter[str]) -> Iterator[Logged]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not is_record(record):
        skipped["lines that are torn, or no request records,"] += 1
        return
    if (version := record.get("version")) != VERSION:
        raise LineError(line, f"is version {version!r:.20}; this release reads version {VERSION}")
    time = record.get("time")
    if type(time) not in (int, float) or not abs(time) < 1e12:
        raise LineError(line, f"time is {time!r:.60}, not seconds since 1970")

    def count(name: str, most: float = math.inf) -> int:
        return whole_number(line, name, record.get(name) or 0, most)

    prompts = max(1, count("prompts", _MOST_SEQUENCES))
    choices = max(1, count("choices", _MOST_SEQUENCES))
    invalid = record.get("status") == "refused" and record.get("http_status", 429) not in _TOO_BUSY
    inputs = 0 if invalid else math.ceil(count("prompt_tokens", prompts * MAX_TOKENS) / prompts)
    outputs = math.ceil(count("completion_tokens", choices * MAX_TOKENS) / choices)
    if not inputs:
        skipped["requests that were invalid or had no prompt"] += 1
        return
    workload, length = str(record.get("workload") or ""), outputs or count("max_tokens")
    yield from [Logged(time, workload, inputs, length, outputs > 0)] * choices
