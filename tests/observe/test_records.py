"""What a real server writes down, and who may read it."""

import json
import resource
import time

import psutil
import pytest

from depthbatch.observe.logfiles import LogReader
from tests.observe.helpers import (
    bearer,
    body,
    complete,
    explain,
    explanation,
    held,
    samples,
    value,
)
from tests.server.running import serving, wait_for
from tests.support import OURO_MINI


def logged(state_dir, id):
    return wait_for(lambda: list(LogReader(state_dir / "requests").with_id(id)), seconds=20)


def log_bytes(state_dir):
    return b"".join(path.read_bytes() for path in sorted((state_dir / "requests").iterdir()))


@pytest.mark.parametrize("stream", [False, True])
def test_a_record_agrees_with_the_reply(server, stream):
    asked = body(prompt=["def private_words", "class"], n=2, max_tokens=5, exit_threshold=0.5)
    asked |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    before = time.time()
    text = server.post("completions", asked).text
    reply = json.loads(text.split("data: ")[-2] if stream else text)
    [record] = logged(server.state_dir, reply["id"])
    assert before <= record.time <= time.time()
    assert (record.status, record.streamed, record.key) == ("ok", stream, "default")
    assert (record.prompts, record.choices, record.finish_reasons) == (2, 4, {"length": 4})
    assert (record.prompt_tokens, record.completion_tokens) == (reply["usage"]["prompt_tokens"], 20)
    assert (record.max_tokens, record.depth, record.exit_threshold) == (5, 4, 0.5)
    assert explanation(server, record.id)["record"]["timings"] == reply["timings"]
    assert b"private_words" not in log_bytes(server.state_dir)


def test_requests_that_end_badly_are_recorded_once_each(server):
    ids = {
        ("refused", 400): complete(server, prompt=[5, "private_words\ud83d"]),
        ("refused", 401): complete(server, key="wrong"),
        ("refused", 404): complete(server, model="a' \" private_words"),
    }
    with held(server, workload="impatient", max_tokens=1000) as (ids["aborted", None], _):
        wait_for(lambda: server.load()["running"])
        ids["timeout", 429] = complete(server, workload="impatient")
    with held(server, workload="single", n=65, max_tokens=1000):
        wait_for(lambda: server.load()["waiting"])
        ids["refused", 429] = complete(server, workload="single", n=8)
    for outcome, id in ids.items():
        [record] = logged(server.state_dir, id)
        assert (record.status, record.http_status) == outcome
    assert b"private_words" not in log_bytes(server.state_dir)
    assert "max_queue" in explanation(server, ids["refused", 429])["verdict"]["sentence"]
    assert explanation(server, ids["timeout", 429])["verdict"]["cause"] == "places"


def test_a_key_sees_its_own_requests_and_an_id_may_be_reused(server):
    since = time.time()
    for key, length in (("ann's", 1), ("ann's", 2), ("bob's", 3)):
        complete(server, "same", key, max_tokens=length)
    complete(server, "hers", "ann's")
    logged(server.state_dir, "hers")

    def get(path, key):
        return server.http.get(path, headers=bearer(key))

    def length(name, key):
        return get(f"/v1/requests/{name}", key).json()["record"]["max_tokens"]

    assert [length(name, "ann's") for name in ("same", "same~1")] == [2, 1]
    assert [length(name, "sesame") for name in ("same", "same~1", "same~2")] == [3, 2, 1]
    assert get("/v1/requests/same", "bob's").json()["earlier"] == []
    for name in ("hers", "same~1", "same?against=hers"):
        assert get(f"/v1/requests/{name}", "bob's").status_code == 404
    [his] = get(f"/v1/requests?since={since}", "bob's").json()["workloads"]
    assert his["statuses"] == {"ok": 1}
    assert {e["record"]["key"] for e in get("/dashboard/data", "bob's").json()["slowest"]} == {
        "bob"
    }
    for path in ("/v1/requests/hers", "/v1/requests", "/metrics", "/dashboard/data"):
        assert get(path, "wrong").status_code == 401


def test_a_request_that_has_not_ended_says_where_it_is(server):
    with held(server, withheld=1) as (id, _):
        wait_for(lambda: "request_not_ended" in server.http.get(f"/v1/requests/{id}").text)
        url = f"--url=127.0.0.1:{server.port}", "--api-key=sesame"
        assert f"{id} is being read and tokenized. It arrived at" in explain(id, *url).stderr
        explanation(server, complete(server, id))
        assert "This is another use of its id" in explain(id, *url).stdout


def test_the_command_says_the_same_from_the_folder_and_from_the_server(server):
    span = ["--since", str(time.time())]
    ids = [complete(server, max_tokens=length) for length in (2, 30)]
    logged(server.state_dir, ids[1])
    url = "--url", f"127.0.0.1:{server.port}/v1"
    for question in (ids[:1], ids, [*span, "--until", f"{time.time():.3f}"]):
        read = explain(*question, "--state-dir", server.state_dir)
        assert "went to" in read.stdout
        assert explain(*question, *url, "--api-key", "sesame").stdout == read.stdout
    assert "give --api-key" in explain(ids[0], *url).stderr


def test_a_disk_that_fills_and_is_cleared(server):
    # The limit on a file's size cuts a write short just as a full disk does.
    for _ in range(20):
        last = complete(server)
    logged(server.state_dir, last)
    front, before = psutil.Process(server.process.pid), log_bytes(server.state_dir)
    limits = front.rlimit(resource.RLIMIT_FSIZE)
    front.rlimit(resource.RLIMIT_FSIZE, (len(before) + 100, limits[1]))
    try:
        lost = [complete(server) for _ in range(3)]
        wait_for(lambda: value(samples(server), "depthbatch_log_dropped_records_total") == 3)
        assert [explanation(server, id)["record"]["status"] for id in lost] == ["ok"] * 3
        assert log_bytes(server.state_dir) == before
    finally:
        front.rlimit(resource.RLIMIT_FSIZE, limits)
    [record] = logged(server.state_dir, complete(server))
    assert log_bytes(server.state_dir) == before + record.to_line()


def test_a_second_server_on_a_log_with_text_stdout_and_whole_batches(server, tmp_path, capfd):
    old = complete(server)
    logged(server.state_dir, old)
    (tmp_path / "requests").mkdir()
    (tmp_path / "requests/00000007.jsonl").write_bytes(log_bytes(server.state_dir) + b'{"form')
    flags = "--state-dir", tmp_path, "--log-text", "--log-stdout", "--policy", "dynamic"
    with serving(OURO_MINI, *flags, "--threads", "1") as second:
        assert explanation(second, old) == explanation(server, old)
        with held(second, max_tokens=400):
            wait_for(lambda: second.load()["running"])
            time.sleep(0.02)  # past the window in which it could still join
            assert explanation(second, complete(second))["verdict"]["cause"] == "batch"
        asked = body(prompt="def 😀\n", max_tokens=8, padding="x" * 40_000)
        reply = second.post("completions", asked).json()
        second.process.terminate()
        assert second.process.wait(60) == 0
    [record] = LogReader(tmp_path / "requests").with_id(reply["id"])
    assert record.text.request == json.dumps(asked)[:32_768]
    assert (record.text.answers, record.text.cut) == ([reply["choices"][0]["text"]], True)
    lines = log_bytes(tmp_path).decode().splitlines()
    assert capfd.readouterr().out.splitlines() == lines[-3:]
    assert {json.loads(line)["version"] for line in lines} == {1}


def test_a_third_server_that_speculates_and_loses_its_engine(tmp_path):
    with serving(OURO_MINI, "--state-dir", tmp_path, "--speculation", "on") as third:
        reply = third.post("completions", body(prompt="def f(x):", max_tokens=40, temperature=0))
        drafts = reply.json()["timings"]["drafts"]
        assert explanation(third, reply.json()["id"])["record"]["timings"]["drafts"] == drafts
        counts = samples(third)
        for name, count in drafts.items():
            assert value(counts, f"depthbatch_drafts_{name}_total", workload="interactive") == count
        assert drafts["made"] > drafts["kept"] > 0
        with held(third, n=16, max_tokens=1000) as (id, _):
            wait_for(lambda: third.load()["running"])
            third.engine.kill()
            [record] = logged(tmp_path, id)
        assert (record.status, record.http_status) == ("failed", 503)
        assert "It failed after" in explain(id, "--state-dir", tmp_path).stdout
        assert id in [each["id"] for each in third.http.get("/dashboard/data").json()["slowest"]]
        summary = explain("--state-dir", tmp_path).stdout
        assert "Not ok: 1 unavailable" in summary and id in summary
