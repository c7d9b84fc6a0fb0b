"""Stored and background responses, and what keys may do in each dialect."""

import contextlib
import json
import os
import sqlite3
import time

import httpx
import pytest

from depthbatch.core.errors import ConfigError
from depthbatch.server.responses import store as stores
from depthbatch.server.responses.store import Store
from tests.api.dialects import message_of, record_of, response_events, response_of
from tests.server.running import serving, wait_for
from tests.support import DATA, HI, OURO_MINI

CONFIG = """
threads = 1
drain_seconds = 2
[workloads.held]
window_ms = 60000
[keys.ours]
secret = "sesame"
[keys.theirs]
secret = "other"
workloads = ["interactive"]
"""
THEIRS = {"authorization": "Bearer other"}
SHORT = {"input": "Hi", "max_output_tokens": 8, "temperature": 0}
HELD = SHORT | {"background": True, "workload": "held"}


@contextlib.contextmanager
def started(folder):
    (config := folder / "config.toml").write_text(CONFIG)
    with serving(OURO_MINI, "--config", config, "--state-dir", folder) as server:
        server.http.headers["authorization"] = "Bearer sesame"
        server.openai.api_key = "sesame"
        yield server


def restore_version_1(folder):
    with contextlib.closing(sqlite3.connect(folder / "responses.db")) as db:
        db.executescript((DATA / "responses" / "version-1.sql").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    restore_version_1(folder := tmp_path_factory.mktemp("responses"))
    return folder


@pytest.fixture(scope="module")
def keyed(folder):
    with started(folder) as server:
        yield server


def fetched(server, id):
    return response_of(server.http.get(f"/v1/responses/{id}"))


def test_version_1_opens(keyed):
    id = "resp_" + "1" * 32
    stored = fetched(keyed, id)
    events = response_events(keyed.http.get(f"/v1/responses/{id}?stream=true"))
    assert events[-1]["response"] == stored
    next = response_of(keyed.post("responses", SHORT | {"previous_response_id": id}))
    items = keyed.openai.responses.input_items.list(next["id"], order="asc").data
    said = stored["output"][0]["content"][0]["text"]
    assert [item.content[0].text for item in items] == ["Hi", said, "Hi"]


def test_a_response_belongs_to_its_key(keyed):
    done, running = (response_of(keyed.post("responses", body)) for body in (SHORT, HELD))
    for path in (f"/v1/responses/{each['id']}" for each in (done, running)):
        for method, end in (
            ("GET", ""),
            ("DELETE", ""),
            ("POST", "/cancel"),
            ("GET", "/input_items"),
        ):
            assert keyed.http.request(method, path + end, headers=THEIRS).status_code == 404
    for fields in (
        {"previous_response_id": done["id"]},
        {"input": [{"id": done["output"][0]["id"]}]},
    ):
        error = keyed.post("responses", SHORT | fields, headers=THEIRS).json()["error"]
        assert error["code"].endswith("not_found")
    assert (fetched(keyed, done["id"]), fetched(keyed, running["id"])) == (done, running)
    keyed.openai.responses.delete(running["id"])
    assert keyed.http.get(f"/v1/responses/{running['id']}").status_code == 404
    keyed.wait_until_idle()


def test_keys_and_workloads_are_the_same_in_messages(keyed):
    def ask(key, **headers):
        headers |= {"authorization": "Bearer stand-in", "x-api-key": key}
        return keyed.post("messages", {"messages": HI, "max_tokens": 1}, headers=headers)

    background = {"x-workload": "background"}
    message = message_of(ask("sesame", **background))
    record = record_of(keyed, message["id"])
    assert (record["key"], record["workload"]) == ("ours", "background")
    assert record["timings"] == message["timings"]
    assert ask("wrong").json()["error"]["type"] == "authentication_error"
    assert ask("other", **background).json()["error"]["type"] == "permission_error"
    assert keyed.post("responses", SHORT | {"background": True}, headers=THEIRS).status_code == 403


def test_a_background_response_is_polled(keyed):
    queued = response_of(keyed.post("responses", SHORT | {"background": True}))
    assert (queued["status"], queued["output"]) == ("queued", [])
    wait_for(lambda: fetched(keyed, queued["id"])["status"] == "incomplete")
    done, direct = fetched(keyed, queued["id"]), keyed.post("responses", SHORT).json()
    assert done["output"][0]["content"] == direct["output"][0]["content"]
    assert done["timings"]["workload"] == "background"
    record = record_of(keyed, done["id"])
    assert (record["status"], record["completion_tokens"]) == ("ok", 8)
    assert keyed.openai.responses.cancel(done["id"]).status == "incomplete"
    assert keyed.http.post(f"/v1/responses/{direct['id']}/cancel").status_code == 400


def test_a_background_stream_outlives_its_client_and_is_resumed(keyed):
    body = {"input": "def", "max_output_tokens": 100, "background": True, "stream": True}
    with keyed.openai.responses.create(**body, extra_body={"ignore_eos": True}) as stream:
        id = next(stream).response.id
    path = f"/v1/responses/{id}?stream=true&starting_after=0"
    live, stored = (response_events(keyed.http.get(path), start=1) for _ in range(2))
    assert live == stored and live[-1]["response"]["usage"]["output_tokens"] == 100
    assert [event["type"] for event in live[:2]] == ["response.queued", "response.in_progress"]


def test_cancelling_frees_the_engine_and_ends_the_stream(keyed):
    with keyed.openai.responses.create(stream=True, extra_body=HELD) as stream:
        id = next(stream).response.id
        assert "queued in the workload 'held'" in keyed.http.get(f"/v1/requests/{id}").text
        too_soon = keyed.post("responses", SHORT | {"previous_response_id": id})
        assert "has not finished" in too_soon.text
        assert [keyed.openai.responses.cancel(id).status for _ in range(2)] == ["cancelled"] * 2
        assert list(stream)[-1].response.status == "cancelled"
    keyed.wait_until_idle()


def test_a_batch_job(keyed):
    first = keyed.post("responses", SHORT).json()
    bodies = {
        "plain": SHORT,
        "kept": SHORT | {"store": True, "previous_response_id": first["id"]},
        "lost": SHORT | {"previous_response_id": "resp_0"},
    }
    line = {"method": "POST", "url": "/v1/responses"}
    data = "\n".join(json.dumps(line | {"custom_id": id, "body": bodies[id]}) for id in bodies)
    client = keyed.openai
    file = client.files.create(file=("lines.jsonl", data.encode()), purpose="batch")
    job = client.batches.create(
        input_file_id=file.id, endpoint=line["url"], completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(job.id).status == "completed")
    job = client.batches.retrieve(job.id)
    lines = map(json.loads, client.files.content(job.output_file_id).text.splitlines())
    results = {line["custom_id"]: line["response"]["body"] for line in lines}
    plain, kept = (response_of(httpx.Response(200, json=results[id])) for id in ("plain", "kept"))
    assert plain["output"][0]["content"] == first["output"][0]["content"]
    assert keyed.http.get(f"/v1/responses/{plain['id']}").status_code == 404
    assert fetched(keyed, kept["id"]) == kept
    assert kept["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert job.usage.total_tokens == plain["usage"]["total_tokens"] + kept["usage"]["total_tokens"]
    assert "previous_response_not_found" in client.files.content(job.error_file_id).text


def test_responses_survive_a_kill_and_a_shutdown(keyed, folder):
    """The last test that has the first server."""
    done, running = (response_of(keyed.post("responses", body)) for body in (SHORT, HELD))
    keyed.process.kill()
    keyed.process.wait()
    with started(folder) as server:
        assert fetched(server, done["id"]) == done
        lost = fetched(server, running["id"])
        assert lost["status"] == "failed" and "server stopped" in lost["error"]["message"]
        assert response_of(server.post("responses", SHORT | {"previous_response_id": done["id"]}))
        bodies = SHORT | {"background": True}, HELD
        drained, cut = (server.post("responses", body).json()["id"] for body in bodies)
        server.process.terminate()
        assert server.process.wait(30) == 0
    with contextlib.closing(Store(folder / "responses.db")) as store:
        drained, cut = (json.loads(store.get("ours", id, "response")) for id in (drained, cut))
    assert drained["output"][0]["content"] == done["output"][0]["content"]
    assert cut["status"] == "failed" and "shut down" in cut["error"]["message"]


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "responses.db")) as store:
        yield store


def test_a_keys_oldest_make_room_for_its_newest(store, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "MAX_BYTES", 350_000)
    store.put("theirs", "old", b"{}", b"[]")
    for number in range(5):
        store.put("ours", f"{number}", b"{}", os.urandom(100_000))
    store.close()
    with contextlib.closing(Store(tmp_path / "responses.db")) as again:
        again.put("ours", "5", b"{}", os.urandom(100_000))
        assert [n for n in range(6) if again.get("ours", f"{n}", "response")] == [3, 4, 5]
        assert again.get("theirs", "old", "response") == b"{}"
    assert (tmp_path / "responses.db").stat().st_size < 400_000


def test_responses_expire(store, monkeypatch):
    store.put("", "old", b"{}", b"[]")
    later = time.time() + stores.KEPT_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    store.put("", "new", b"{}", b"[]")
    assert store.get("", "old", "response") is None
    store.drop_expired()
    assert store.open().execute("SELECT id FROM responses").fetchall() == [("new",)]


def test_a_newer_format_is_refused(store, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "responses.db")) as db:
        db.execute(f"PRAGMA user_version = {stores.VERSION + 1}")
    with pytest.raises(ConfigError, match="written by a newer depthbatch"):
        store.open()


def test_a_damaged_file_is_set_aside(store, tmp_path):
    (tmp_path / "responses.db").write_bytes(junk := b"junk" * 1000)
    store.put("", "new", b"{}", b"[]")
    assert store.get("", "new", "input") == b"[]"
    assert (tmp_path / "responses-damaged.db").read_bytes() == junk
