"""The log's files, and the thread that writes them."""

import shutil
import threading

import pytest

from depthbatch.server.observe.outlet import Outlet
from depthbatch.timeline.logfiles import LogReader, LogWriter
from tests.observe.helpers import record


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
    outlet = Outlet("disk", lambda line: unstuck.wait() and written.append(line))
    for _ in range(20):
        outlet.put(bytes(1 << 20))
    assert outlet.dropped == 12
    unstuck.set()
    outlet.close()
    assert len(written) == 8
