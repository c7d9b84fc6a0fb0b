"""A job's whole life, on a real store and a stand-in engine."""

import asyncio
import errno
import json
import random
import time
from collections import Counter

import pytest

from depthbatch.core.errors import RequestError
from depthbatch.server.batches import backlog, files, jobs, manager
from depthbatch.server.batches.disk import Disk
from depthbatch.server.batches.feeder import MAX_CRASHES
from tests.batches.support import Echo, desk, ids, jsonl, numbered, request, until

pytestmark = pytest.mark.anyio

PLACES = 6  # for 4 seats


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(backlog, "SLICE_SECONDS", 0)
    monkeypatch.setattr(jobs, "SLICE_SECONDS", 0)
    monkeypatch.setattr(manager, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(manager, "CLOCK_SECONDS", 0.02)


@pytest.fixture
def skip_time(monkeypatch):
    now = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: now() + seconds)


def has_done(count):
    return lambda job: job["request_counts"]["completed"] >= count


async def settle(check):
    async def condition():
        return check()

    await until(condition)


async def one_result_each(front, job, requests):
    output, errors = await front.results(job)
    assert sorted(ids(output + errors)) == sorted(ids(requests))
    counts = {"total": len(requests), "completed": len(output), "failed": len(errors)}
    assert job["request_counts"] == counts
    assert job["usage"]["total_tokens"] == 5 * len(output)
    bodies = {line["custom_id"]: line["body"] for line in requests}
    assert all(line["response"]["body"]["got"] == bodies[line["custom_id"]] for line in output)
    assert job[f"{job['status']}_at"] >= job["created_at"]
    return output, errors


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_an_early_end_keeps_results_and_accounts_for_the_rest(tmp_path, skip_time, ending):
    engine, requests = Echo(allowed=7), numbered(40)
    async with desk(tmp_path, engine) as front:
        id = await front.submit(jsonl(requests))
        await front.wait(id, has_done(7))
        if ending == "cancelled":
            assert (await front.manager.cancel("", id))["status"] == "cancelling"
        else:
            skip_time(86_401)
        job = await front.wait(id)
        output, errors = await one_result_each(front, job, requests)
        assert (job["status"], len(output), engine.running) == (ending, 7, [])
        assert {(e["response"], e["error"]["code"]) for e in errors} == {(None, f"batch_{ending}")}
        engine.allowed = 1000  # and its places are free again
        assert (await front.wait(await front.submit(jsonl(requests))))["status"] == "completed"


async def test_a_job_expires_while_the_server_is_down(tmp_path, skip_time):
    requests = numbered(20)
    async with desk(tmp_path, Echo(allowed=3)) as front:
        id = await front.submit(jsonl(requests))
        await front.wait(id, has_done(3))
    skip_time(86_401)
    async with desk(tmp_path, engine := Echo()) as front:
        output, _ = await one_result_each(front, job := await front.wait(id), requests)
        assert (job["status"], len(output), engine.started) == ("expired", 3, [])


async def test_a_stop_at_any_moment_loses_and_repeats_nothing(tmp_path, monkeypatch):
    """Each life ends after a seeded number of calls to the disk."""
    call, requests, stopped_in = Disk.call, numbered(12), set()
    life = {"left": -1}

    async def counted(self, work, *arguments):
        life["left"] -= 1
        if life["left"] == 0:
            life["over"].set()
            await asyncio.Future()
        return await call(self, work, *arguments)

    monkeypatch.setattr(Disk, "call", counted)
    for seed in range(16):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        async with desk(folder, Echo(allowed=0)) as front:
            id = await front.submit(jsonl(requests))
        for lives in range(4):
            async with desk(folder, Echo()) as front:
                job = await front.get(id)
                stopped_in.add(job["status"])
                if lives == seed % 8 and job["status"] in ("validating", "in_progress"):
                    await front.manager.cancel("", id)
                life.update(left=rng.randrange(1, 30), over=asyncio.Event())
                await life["over"].wait()
        async with desk(folder, Echo()) as front:
            job = await front.wait(id)
            await one_result_each(front, job, requests)
            assert job["status"] == ("cancelled" if job["cancelling_at"] else "completed")
        assert not list(folder.glob("files/*.part"))
    assert stopped_in >= {"validating", "in_progress", "finalizing", "cancelling"}


async def test_places_are_shared_by_key_and_then_by_job(tmp_path):
    async with desk(tmp_path, engine := Echo(allowed=0), seats=10) as front:
        for owner, name in ("ann", "a"), ("ann", "b"), ("ann", "c"), ("bob", "d"):
            lines = [request(f"{name}{i}", prompt="x") for i in range(60)]
            id = await front.submit(jsonl(lines), owner)
            await front.wait(id, lambda job: job["status"] == "in_progress", owner)
        assert Counter(id[0] for _, id in engine.running) == {"a": 12}
        engine.allowed = 12
        await settle(lambda: len(engine.started) == 24)
        assert Counter(id[0] for _, id in engine.running) == {"a": 2, "b": 2, "c": 2, "d": 6}


async def test_a_line_of_many_choices_takes_many_places(tmp_path):
    async with desk(tmp_path, engine := Echo(allowed=0), seats=10) as front:
        await front.submit(jsonl(numbered(20, n=4)))
        await settle(lambda: len(engine.running) >= 3)
        await asyncio.sleep(0.05)
        assert len(engine.running) == 3


async def test_lines_lost_with_the_engine_run_again_and_only_their_killer_fails(tmp_path):
    engine, requests, doomed = Echo(), numbered(30), set()

    def status(order):
        if order.custom_id == "n5":
            doomed.update(id for _, id in engine.running)
        lost = order.custom_id in doomed
        doomed.discard(order.custom_id)
        return 503 if lost else 200

    engine.status = status
    async with desk(tmp_path, engine) as front:
        job = await front.wait(await front.submit(jsonl(requests)))
        _, [error] = await one_result_each(front, job, requests)
    assert (error["custom_id"], error["response"]["status_code"]) == ("n5", 503)
    assert engine.started.count("n5") == MAX_CRASHES


async def test_a_full_database_pauses_jobs_with_one_message(tmp_path, caplog):
    engine, requests = Echo(allowed=0), numbered(40, padding="x" * 20)
    engine_run = engine.run

    async def run(owner, order):  # a result larger than the room that its line gives back
        answer = await engine_run(owner, order)
        return answer._replace(body=answer.body.replace(b"{", b'{"p":"%b",' % (b"p" * 9000), 1))

    engine.run = run
    async with desk(tmp_path, engine) as front:
        id = await front.submit(jsonl(requests))
        await front.wait(id, lambda job: job["status"] == "in_progress")
        await front.call(front.jobs._db.executescript, "PRAGMA max_page_count = 1")
        engine.allowed = 1000
        await settle(lambda: caplog.records)
        await asyncio.sleep(0.1)
        assert (await front.get(id))["status"] == "in_progress"
        assert len(engine.started) == PLACES
        await front.call(front.jobs._db.executescript, "PRAGMA max_page_count = 1000000")
        output, _ = await one_result_each(front, await front.wait(id), requests)
    assert len(output) == len(engine.started) == 40
    assert caplog.messages == [
        "Batch jobs are paused, with nothing lost, because the disk is full."
    ]


async def test_result_files_wait_for_room(tmp_path, monkeypatch, caplog):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine, requests = Echo(allowed=0), numbered(10)
    async with desk(tmp_path, engine) as front:
        id = await front.submit(jsonl(requests))
        with monkeypatch.context() as patch:
            patch.setattr(files.Draft, "write", full)
            engine.allowed = 1000
            await settle(lambda: caplog.records)
            assert (await front.get(id))["status"] == "finalizing"
        await one_result_each(front, await front.wait(id), requests)
    assert sorted(path.name for path in (tmp_path / "files").iterdir()) == ["1", "2"]


async def test_room_is_given_back(tmp_path, skip_time):
    requests = numbered(50, padding="x" * 20_000)
    async with desk(tmp_path, Echo()) as front:
        kept = await front.upload(b"kept")
        expiry = {"anchor": "created_at", "seconds": 3600}
        id = await front.submit(jsonl(requests), output_expires_after=expiry)
        job = await front.get(id)
        await front.call(front.files.delete, "", job["input_file_id"])
        assert (await front.get(id))["status"] == "validating"
        with pytest.raises(RequestError, match="there is no file"):
            await front.call(front.files.get, "", job["input_file_id"])
        await one_result_each(front, await front.wait(id), requests)
        skip_time(3601)
        page = await front.call(front.files.page, "", None, 10, None, False)
        assert [file["id"] for file in page] == [kept]
        await settle(lambda: [path.name for path in (tmp_path / "files").iterdir()] == ["1"])
        await settle(lambda: sum(p.stat().st_size for p in tmp_path.glob("*.db*")) < 150_000)


async def test_an_input_that_left_the_disk_fails_its_job(tmp_path):
    async with desk(tmp_path, Echo()) as front:
        file = await front.upload(jsonl(numbered(1)))
        (tmp_path / "files" / "1").unlink()
        fields = {"endpoint": "/v1/completions", "completion_window": "24h"}
        job = await front.manager.create("", "mini", jobs.NewBatch(input_file_id=file, **fields))
        job = await front.wait(job["id"])
    assert job["status"] == "failed"
    assert "no longer on disk" in json.dumps(job["errors"])
