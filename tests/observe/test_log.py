"""The log's files, and the thread that writes them."""

import asyncio
import dataclasses
import json
import re
import shutil
import threading
from pathlib import Path

import pytest

from depthbatch.bench.datasets import read_dataset
from depthbatch.core.errors import RequestError
from depthbatch.observe.causes import CAUSES
from depthbatch.observe.logfiles import LogReader, LogWriter
from depthbatch.observe.record import Record
from depthbatch.server.monitoring import journal
from depthbatch.server.monitoring.writer import BackgroundWriter
from tests.observe.helpers import explain, record

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests/data/requests-v1.jsonl"  # as a server wrote it; never edit it


def write(folder, ids, limit=1 << 20):
    writer = LogWriter(folder, limit)
    for id in ids:
        writer.write(record(str(id)).to_line())
    return writer


def ids(folder):
    return [each.id for each in LogReader(folder).between()]


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_record_comes_back_as_it_was_written(tmp_path):
    original = record(error='"\n\u2028\x1b😀', holders={"low": 2})
    LogWriter(tmp_path, 1 << 20).write(original.to_line())
    assert list(LogReader(tmp_path).with_id("a")) == [original]
    assert original.to_line().isascii()


def test_a_stored_log_of_version_1_keeps_its_meaning(tmp_path):
    (tmp_path / "requests").mkdir()
    shutil.copy(VERSION_1, tmp_path / "requests/00000001.jsonl")
    stored = map(json.loads, VERSION_1.read_text().splitlines())
    for line, read in zip(stored, LogReader(tmp_path / "requests").between(), strict=True):
        assert line.items() <= json.loads(read.to_line()).items()
    replayed = read_dataset(tmp_path, 100).samples
    assert len(replayed) == 15  # all but the invalid one
    first = replayed[0]
    assert (first.workload, first.input_tokens, first.output_tokens) == ("interactive", 26, 150)
    manual = (ROOT / "docs/latency.md").read_text()
    examples = re.findall(r"^\$ depthbatch explain (.*?)\n(.*?)^```", manual, re.M | re.S)
    assert len(examples) == 3
    for arguments, shown in examples:
        printed = explain(*arguments.split(), "--state-dir", tmp_path).stdout
        assert without_clock(shown) in without_clock(printed)


def without_clock(text):
    """Nor the width of the terminal."""
    return " ".join(re.sub(r"\d{4}-\d\d-\d\d \S+ \S+|─+", "", text).split())


def test_the_manual_names_every_field_and_cause():
    manual = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("latency", "monitoring"))
    named = set(re.findall(r"`(\w+)`", manual))
    assert {*CAUSES, *(field.name for field in dataclasses.fields(Record))} <= named


def test_a_server_refuses_a_range_of_too_many_records(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_RANGE", 2)
    records = journal.Journal(tmp_path, limit_bytes=0, to_stdout=False)
    for second in range(3):
        records.add(record(time=second))
    assert asyncio.run(records.explain_range(0, 1, ""))["workloads"][0]["statuses"] == {"ok": 2}
    with pytest.raises(RequestError, match="over 2 requests: narrow it"):
        asyncio.run(records.explain_range(0, 2, ""))


def test_it_stays_within_its_bound_and_keeps_the_newest(tmp_path):
    for start in range(0, 900, 30):  # with a restart each time
        write(tmp_path, range(start, start + 30), limit=100_000)
        assert size(tmp_path) <= 100_000
    kept = ids(tmp_path)
    assert kept == [str(n) for n in range(900 - len(kept), 900)]
    assert size(tmp_path) > 80_000
    write(tmp_path, ["last"], limit=20_000)
    assert size(tmp_path) <= 20_000
    assert ids(tmp_path)[-1] == "last"


def test_a_torn_last_line_costs_no_other_record(tmp_path):
    write(tmp_path, "ab")
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-40])
    assert ids(tmp_path) == ["a"]
    write(tmp_path, "c")
    assert path.read_bytes() == record("a").to_line() + record("c").to_line()


@pytest.mark.parametrize(
    "line",
    [
        b"\0\xff\n",
        b"[1]\n",
        b"[" * 100_000 + b"\n",
        record().to_line().replace(b'"version":1', b'"version":2'),
        record().to_line().replace(b'"total_ms":10', b'"total_ms":NaN'),
        record().to_line().replace(b'"own_reply":10', b'"own_reply":"x"'),
    ],
    ids=["binary", "list", "deep", "newer", "nan", "text"],
)
def test_a_line_that_cannot_be_read_is_counted_and_passed_over(tmp_path, line):
    (tmp_path / "00000001.jsonl").write_bytes(line + record("b").to_line())
    reader = LogReader(tmp_path)
    assert ([each.id for each in reader.between()], reader.unreadable) == (["b"], 1)


def test_the_folder_may_be_removed_while_it_is_in_use(tmp_path):
    writer = write(tmp_path / "log", "a")
    shutil.rmtree(tmp_path / "log")
    writer.write(record("b").to_line())
    assert ids(tmp_path / "log") == ["b"]


def test_a_writer_that_hangs_blocks_nobody_and_its_backlog_is_bounded():
    unstuck, written = threading.Event(), []
    writer = BackgroundWriter("disk", lambda line: unstuck.wait() and written.append(line))
    for _ in range(20):
        writer.put(bytes(1 << 20))
    assert writer.dropped == 12
    unstuck.set()
    writer.close()
    assert len(written) == 8
