"""Stored files that were damaged while the server was down."""

import contextlib
import sqlite3

import pytest

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.server.batches import jobs
from depthbatch.server.batches.bodies import NewBatch
from tests.batches.support import COMPLETIONS, Echo, desk, ids, jsonl, numbered, until

pytestmark = pytest.mark.anyio

PAGE = 4096
REQUESTS = numbered(60, padding="x" * 500)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("lines", [0, 2, 4])
async def test_an_upload_of_another_length_is_refused(tmp_path, caplog, lines):
    async with desk(tmp_path, engine := Echo()) as front:
        file = await front.upload(jsonl(numbered(3)))
        (path := tmp_path / "files/1").write_bytes(jsonl(numbered(lines)))
        new = NewBatch(input_file_id=file, endpoint=COMPLETIONS, completion_window="24h")
        job = await front.wait((await front.manager.create("", "mini", new))["id"])
        with pytest.raises(RequestError, match=f"{file} is damaged"):
            await front.call(front.files.download, "", file)
    [error] = job["errors"]["data"]
    assert (job["status"], error["code"], engine.started) == ("failed", "file_damaged", [])
    assert file in error["message"] and str(path) in caplog.text


async def half_done(folder):
    """A job that has ended, and one with half of its results."""
    async with desk(folder, Echo(allowed=32)) as front:
        ended = await front.wait(await front.submit(jsonl(numbered(2))))
        id = await front.submit(jsonl(REQUESTS))
        await front.wait(id, lambda job: job["request_counts"]["completed"] == 30)
    return ended, id


def pages_with(data, text):
    return [start for start in range(0, len(data), PAGE) if text in data[start : start + PAGE]]


def zero_results(data):
    start = pages_with(data, b"batch_req_")[2]
    data[start : start + PAGE] = bytes(PAGE)


def zero_a_cell(data):
    """The pages stay sound, so only the cells show it."""
    data[:] = data.replace(b'"status_code":200', b'"status_code":\0\0\0', 3)


def cut_short(data):
    del data[-2 * PAGE :]


@pytest.mark.parametrize("damage", [zero_results, zero_a_cell, cut_short])
async def test_a_job_that_lost_lines_says_so_and_the_rest_is_kept(tmp_path, caplog, damage):
    ended, id = await half_done(tmp_path)
    damage(data := bytearray((path := tmp_path / "batches.db").read_bytes()))
    path.write_bytes(data)
    async with desk(tmp_path, Echo()) as front:
        job = await front.wait(id)
        output, errors = await front.results(job)
        assert ids((await front.results(await front.get(ended["id"])))[0]) == ["n0", "n1"]
        assert (await front.wait(await front.submit(jsonl(REQUESTS))))["status"] == "completed"
    assert 45 < len(output) == len(set(ids(output))) < 60 and not errors
    assert job["request_counts"] == {"total": 60, "completed": len(output), "failed": 0}
    [error] = job["errors"]["data"]
    assert (job["status"], error["code"]) == ("failed", "database_damaged")
    assert f"{60 - len(output)} of the 60 lines were lost" in error["message"]
    [aside] = tmp_path.glob("damaged-*")
    assert aside.read_bytes() == data
    assert f"{path} was damaged, and is now {aside.name}" in caplog.text


async def test_whichever_page_is_lost_no_job_hangs_or_lies_and_no_file_goes(tmp_path):
    _, id = await half_done(first := tmp_path / "first")
    whole, outcomes = (first / "batches.db").read_bytes(), set()
    stored = {path.name: path.read_bytes() for path in (first / "files").iterdir()}
    for start in range(0, len(whole), PAGE):
        (files := tmp_path / str(start) / "files").mkdir(parents=True)
        for name, content in stored.items():
            (files / name).write_bytes(content)
        (files.parent / "batches.db").write_bytes(
            whole[:start] + bytes(PAGE) + whole[start + PAGE :]
        )
        try:
            async with desk(files.parent, Echo()) as front:
                job = await front.wait(id)
                output, _ = await front.results(job)
                assert (job["status"] == "completed") == (ids(output) == ids(REQUESTS))
                outcomes.add(job["status"])
        except ConfigError as error:
            assert str(files.parent / "batches.db") in str(error)
            outcomes.add("no start")
        except RequestError as error:
            outcomes.add(error.code)
        assert {name: (files / name).read_bytes() for name in stored} == stored
    assert outcomes == {"completed", "failed", "no start", "batch_not_found"}


async def test_damage_that_is_met_later_is_not_called_harmless(tmp_path, monkeypatch, caplog):
    def malformed(*_):
        (other := tmp_path / "other.db").write_bytes(b"x" * PAGE)
        with contextlib.closing(sqlite3.connect(other)) as db:
            db.execute("PRAGMA user_version")

    async def logged():
        return caplog.messages

    monkeypatch.setattr(jobs.Jobs, "_outcomes", malformed)
    async with desk(tmp_path, Echo()) as front:
        await front.submit(jsonl(numbered(1)))
        [message] = await until(logged)
    assert message.startswith("Batch jobs are paused because batches.db is damaged: a restart")
