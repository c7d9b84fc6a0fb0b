"""What users have stored opens in every later release."""

import asyncio
import contextlib
import shutil
import sqlite3
import time

import pytest

from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.server.batches.database import VERSION, open_database
from depthbatch.server.batches.offline import open_job
from tests.batches.support import Echo, desk, ids, jsonl, numbered
from tests.support import DATA

STORED = DATA / "batches"


def restore(version, folder):
    shutil.copytree(STORED / f"version-{version}", folder, dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect(folder / "batches.db")) as db:
        db.executescript((folder / "batches.sql").read_text())
        return db.execute("SELECT max(created_at) FROM jobs").fetchone()[0]


def schema(db):
    with contextlib.closing(db):
        return sorted(map(tuple, db.execute("SELECT name, coalesce(sql, '') FROM sqlite_master")))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_jobs_stored_by_each_version_go_on(tmp_path, monkeypatch, version):
    then = restore(version, tmp_path)
    monkeypatch.setattr(time, "time", lambda: then + 60)
    engine = Echo()

    async def reopen():
        async with desk(tmp_path, engine) as front:
            stored = await front.call(front.jobs.page, "ann", None, 10)
            assert await front.call(front.jobs.page, "", None, 10) == []
            jobs = [await front.wait(job["id"], owner="ann") for job in reversed(stored)]
            return jobs, [await front.results(job, "ann") for job in jobs]

    jobs, results = asyncio.run(reopen())
    assert [job["metadata"]["left"] for job in jobs] == ["completed", "in_progress", "validating"]
    assert [job["request_counts"]["completed"] for job in jobs] == [2, 3, 1]
    assert [ids(output) for output, _ in results] == [["n0", "n1"], ["n0", "n1", "n2"], ["n0"]]
    assert len(engine.started) == 3  # two of the second job's, and the third's
    assert schema(open_database(tmp_path)) == schema(open_database(tmp_path / "new"))


def test_run_batch_resumes_from_the_output_of_version_1(tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(jsonl(numbered(3)))
    target = tmp_path / "out.jsonl"
    shutil.copy(STORED / "version-1" / "run-batch.jsonl", target)
    with open_job(source, target, "mini", Settings.gather(None, {"depth": 2})) as job:
        assert (job.done, job.total) == (2, 3)


def test_a_newer_version_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(open_database(tmp_path)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    before = (tmp_path / "batches.db").read_bytes()
    with pytest.raises(ConfigError, match=f"newer depthbatch: its format is version {VERSION + 1}"):
        open_database(tmp_path)
    assert (tmp_path / "batches.db").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "lost or empty"), (b"x" * 5000, "not a data")]
)
def test_files_outlive_a_ruined_database(tmp_path, content, cause):
    restore(1, tmp_path)
    (tmp_path / "batches.db").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        open_database(tmp_path)
    assert len(list((tmp_path / "files").iterdir())) == 4


def test_an_old_sqlite_is_asked_for_no_strict_tables(tmp_path, monkeypatch):
    assert "STRICT" in str(schema(open_database(tmp_path / "new")))
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    assert "STRICT" not in str(schema(open_database(tmp_path / "old")))
