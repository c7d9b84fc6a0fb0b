"""The server's request log, as the demand that it records."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from depthbatch.bench.cells import MAX_TOKENS
from depthbatch.bench.samples import BLOCK_TOKENS, Dataset, Sample
from depthbatch.bench.settings import BenchError
from depthbatch.observe.logfiles import LogReader, log_folder
from depthbatch.observe.record import Record

_TOO_BUSY = (429, 503)
_USUAL_OUTPUT = 64


class _Asked(NamedTuple):
    """Lengths are those of one sequence."""

    time: float
    workload: str
    prompts: int
    choices: int
    inputs: int
    cached: int
    outputs: int  # 0 if it got no token
    limit: int


def read_log(path: Path, text: str | None, most: int) -> Dataset:
    """From a state folder, or from the `text` of a file of its lines."""
    reader = LogReader(log_folder(path) if log_folder(path).is_dir() else path)
    try:
        records = reader.between() if text is None else reader.parse(text.encode().split(b"\n"))
        found, encodings = [], 0
        for record in records:
            encodings += record.is_encoding
            found += [] if record.is_encoding else [_asked(record)]
    except OSError as error:
        raise BenchError(f"cannot be read: {error.strerror}") from None
    asked = sorted(filter(None, found), key=lambda each: each.time)
    counts = {
        "lines that are damaged, or no records of this version, are left out": reader.unreadable,
        "requests that were invalid or had no prompt are left out": len(found) - len(asked),
        "requests for embeddings or scores are left out": encodings,
        "requests that got no token ask for their workload's median": sum(
            not each.outputs for each in asked
        ),
    }
    notes = {f"{count:,} {what}" for what, count in counts.items() if count}
    if not asked:
        causes = "; ".join(sorted(notes)) or "it has no request log"
        raise BenchError(f"holds no requests to replay: {causes}")
    return Dataset("request log", list(itertools.islice(_samples(asked), most)), notes)


def _asked(record: Record) -> _Asked | None:
    invalid = record.status == "refused" and record.http_status not in _TOO_BUSY
    prompts = max(1, record.prompts)
    choices = max(prompts, record.choices)
    inputs = math.ceil(record.prompt_tokens / prompts)
    outputs = math.ceil(record.completion_tokens / choices)
    if invalid or not inputs or max(inputs, outputs) > MAX_TOKENS:
        return None
    lengths = inputs, record.cached_tokens // prompts, outputs, record.max_tokens
    return _Asked(record.time, record.workload, prompts, choices, *lengths)


def _samples(asked: list[_Asked]) -> Iterator[Sample]:
    """One for each sequence. The choices of one prompt share its blocks."""
    usual, next_block = _median_outputs(asked), 0
    for each in asked:
        guess = usual.get(each.workload, _USUAL_OUTPUT)
        outputs = each.outputs or min(each.limit or guess, guess)
        lengths, offset = (each.inputs, outputs), each.time - asked[0].time
        repeats = each.choices // each.prompts
        size = math.ceil(each.inputs / BLOCK_TOKENS) if repeats > 1 else 0
        for _ in range(each.prompts):
            blocks = range(next_block, next_block + size)
            next_block += size
            sample = Sample(None, *lengths, offset, blocks, each.cached, workload=each.workload)
            yield from itertools.repeat(sample, repeats)


def _median_outputs(asked: Iterable[_Asked]) -> dict[str, int]:
    lengths = defaultdict(list)
    for each in asked:
        if each.outputs:
            lengths[each.workload].append(each.outputs)
    return {name: statistics.median_low(values) for name, values in lengths.items()}
