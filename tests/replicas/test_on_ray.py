"""Two replicas on a real local Ray. The tests share them, and the last one stops them."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.observe.helpers import bearer
from tests.server.running import serving, wait_for
from tests.support import HI, MINI_PROMPTS, OURO_MINI

REPLICA = "x-depthbatch-replica"
LONG = {"prompt": "def", "max_tokens": 1000, "n": 16, "ignore_eos": True, "stream": True}
CONFIG = """
max_num_seqs = 4
[workloads.held]
window_ms = 60000
[keys.ours]
secret = "{secret}"
[keys.sparing]
secret = "sparing"
tokens_per_minute = 60
max_concurrent_requests = 1
[keys.boss]
secret = "boss"
admin = true
"""


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # short, since Ray keeps sockets in it
        yield Path(name)


@pytest.fixture(scope="module")
def server(folder):
    (config := folder / "config.toml").write_text(CONFIG.format(secret="sesame"))
    flags = "--replicas", "2", "--config", config, "--state-dir", folder / "state"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(folder))
        with serving(OURO_MINI, *flags) as server:
            server.http.headers["authorization"] = "Bearer sesame"
            server.openai.api_key = "sesame"
            yield server


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def engines(server):
    found = []
    for process in family(server):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("depthbatch.engine.worker" in process.cmdline())
    return found


def working(server):
    return {each["name"] for each in server.load()["replicas"] if not each["failure"]}


def explained(server, request_id):
    return wait_for(lambda: server.http.get(f"/v1/requests/{request_id}").json().get("record"), 30)


def ended_by_replica(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    [requests] = [family for family in families if family.name == "depthbatch_requests"]
    counts = Counter()
    for sample in requests.samples:
        counts[sample.labels["replica"]] += sample.value
    return counts


def test_ray_keeps_to_this_machine(server):
    processes = [psutil.Process(server.process.pid), *family(server)]
    hosts = {each.laddr.ip for process in processes for each in process.net_connections()}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    scripts = {Path(word).name for process in processes for word in process.cmdline()}
    assert "raylet" in scripts and "dashboard.py" not in scripts  # which asks metadata addresses


def test_streams_workloads_timings_and_explain(server, folder):
    body = {"messages": HI, "model": "", "temperature": 0, "max_tokens": 12}
    chunks = list(server.openai.chat.completions.create(**body, stream=True))
    headers = {"x-workload": "background", "x-request-id": "mine"}
    reply = server.post("chat/completions", body, headers=headers)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed and streamed == reply.json()["choices"][0]["message"]["content"]
    assert chunks[-1].timings["workload"] == "interactive"
    assert reply.headers["x-request-id"] == reply.json()["id"] == "mine"
    assert reply.json()["timings"]["workload"] == "background"
    assert explained(server, "mine")["timings"] == reply.json()["timings"]
    command = sys.executable, "-m", "depthbatch", "explain", "mine", "--state-dir", folder / "state"
    wait_for(
        lambda: "background" in subprocess.run(command, capture_output=True, text=True).stdout, 30
    )


def test_responses_are_stored_in_the_front(server):
    client, short = server.openai.responses, {"max_output_tokens": 4, "temperature": 0}
    with client.stream(model="", input="Hi", background=True, **short) as stream:
        first = list(stream)[-1].response
    later = {"input": "And?", "previous_response_id": first.id}
    second = client.create(**later, **short)
    assert client.retrieve(second.id).output_text == second.output_text
    assert client.input_tokens.count(**later).input_tokens == second.usage.input_tokens
    assert second.usage.input_tokens > first.usage.total_tokens
    assert explained(server, first.id)["workload"] == "background"
    held = client.create(input="Hi", background=True, extra_body={"workload": "held"})
    assert client.cancel(held.id).status == "cancelled"
    assert explained(server, held.id)["status"] == "aborted"


def test_messages_are_relayed(server):
    headers = {"authorization": "", "x-api-key": "sesame"}
    usage = server.post("messages", {"messages": HI, "max_tokens": 1}, headers=headers).json()[
        "usage"
    ]
    count = server.post("messages/count_tokens", {"messages": HI}, headers=headers).json()
    assert count == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}
    assert server.post("messages", {}, headers=headers).json()["type"] == "error"


def test_refusals_are_logged_once_whoever_makes_them(server):
    for status, path, key, body in [
        (401, "/v1/completions", "wrong", "{}"),
        (400, "/v1/completions", "sesame", "{"),
        (404, "/replicas/nobody/v1/completions", "sesame", "{}"),
    ]:
        headers = {"authorization": f"Bearer {key}", "x-request-id": f"refused-{status}"}
        assert server.http.post(path, content=body, headers=headers).status_code == status
    for status in (400, 404):
        answer = server.http.get(f"/v1/requests/refused-{status}").json()
        assert (answer["record"]["http_status"], answer["earlier"]) == (status, [])
    page = server.http.get(f"/replicas/{min(working(server))}/dashboard/data").json()
    assert "invalid_api_key" not in [each["reason"] for each in page["errors"]]  # not this key's
    wrong_keys = 'errors_total{reason="invalid_api_key",replica="front",workload=""} 1.0'
    assert wrong_keys in server.http.get("/metrics").text


def test_each_replica_has_a_dashboard(server):
    page = server.http.get("/dashboard", headers={"authorization": ""}, follow_redirects=True)
    assert page.url.path == f"/replicas/{min(working(server))}/dashboard" and "<html" in page.text
    for name in working(server):
        path = f"/replicas/{name}/dashboard/data"
        assert server.http.get(path).headers[REPLICA] == name
        assert server.http.get(path, headers={"authorization": ""}).status_code == 401


def test_a_conversation_stays_with_its_prefix(server):
    for opening in MINI_PROMPTS[:4]:
        messages, replicas, seen = [], set(), 0
        for _ in range(4):
            messages.append({"role": "user", "content": opening})
            body = {"messages": messages, "max_tokens": 4, "temperature": 0}
            reply = server.post("chat/completions", body)
            usage = reply.json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= seen // 16 * 16
            messages.append(reply.json()["choices"][0]["message"])
            replicas.add(reply.headers[REPLICA])
            seen = usage["prompt_tokens"]
        assert len(replicas) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_is_explained(server, stream):
    data = json.dumps({"prompt": "def", "workload": "held", "stream": stream})
    head = f"Authorization: Bearer sesame\r\nX-Request-Id: left-{stream}\r\nHost: x"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(data)}"
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        wait_for(lambda: server.load()["waiting"])
        assert "is queued" in server.http.get(f"/v1/requests/left-{stream}").text
    record = explained(server, f"left-{stream}")
    assert record["status"] == "aborted" and record["timings"]["window_ms"] > 0
    server.wait_until_idle()


def test_a_batch_job_spreads_over_the_replicas(server):
    line = {"method": "POST", "url": "/v1/completions"}
    bodies = [{"prompt": prompt, "max_tokens": 8} for prompt in MINI_PROMPTS[:23]] + [{"prompt": 3}]
    lines = [
        json.dumps(line | {"custom_id": str(i), "body": body}) for i, body in enumerate(bodies)
    ]
    before, client = ended_by_replica(server), server.openai
    file = client.files.create(file=("a.jsonl", "\n".join(lines).encode()), purpose="batch")
    job = client.batches.create(
        input_file_id=file.id, endpoint=line["url"], completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(job.id).status == "completed")
    job = client.batches.retrieve(job.id)
    results = list(map(json.loads, client.files.content(job.output_file_id).text.splitlines()))
    assert sorted(int(result["custom_id"]) for result in results) == list(range(23))
    assert job.request_counts.failed == 1
    assert explained(server, results[0]["response"]["request_id"])["workload"] == "background"
    spread = ended_by_replica(server) - before
    assert spread.total() == 24 and len(spread) == 2


def test_a_key_has_one_allowance_for_all_replicas_and_an_admin_cancels_on_any(server):
    first, second = (f"/replicas/{name}/v1/completions" for name in working(server))

    def post(path, **body):
        headers = bearer("sparing") | {"x-request-id": body.get("workload", "other")}
        return server.http.post(path, json={"prompt": [5], "max_tokens": 1} | body, headers=headers)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(post, first, workload="held")
        wait_for(lambda: server.load()["waiting"])
        assert "max_concurrent_requests" in post(second).json()["error"]["message"]
        assert server.http.post("/v1/requests/held/cancel", headers=bearer("boss")).is_success
        assert held.result().json()["error"]["code"] == "request_cancelled"
    server.wait_until_idle()
    assert post(first, prompt=[5] * 199).headers["x-ratelimit-remaining-tokens"] == "0"
    refused = post(second)
    assert refused.status_code == 429 and 100 < int(refused.headers["retry-after"]) <= 142
    metrics = server.http.get("/metrics", headers=bearer("boss")).text
    assert 'key_prompt_tokens_total{key="sparing",replica="front"} 199.0' in metrics


def test_keys_are_reloaded(server, folder):
    (folder / "config.toml").write_text(CONFIG.format(secret="barley"))
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.http.get("/v1/models").status_code == 401, 30)
    server.http.headers["authorization"] = "Bearer barley"
    assert server.http.get("/v1/models").status_code == 200


def test_a_killed_replica_fails_only_its_own_streams_and_comes_back(server):
    before = working(server)
    with contextlib.ExitStack() as stack:
        streams = {}
        for name in before:
            path, headers = f"/replicas/{name}/v1/completions", {"x-request-id": name}
            body = LONG | {"max_tokens": 100}
            reply = stack.enter_context(
                server.http.stream("POST", path, json=body, headers=headers)
            )
            streams[name] = reply.iter_lines()
        engines(server)[0].parent().kill()
        for _ in range(6):
            assert server.post("completions", {"prompt": "a", "max_tokens": 1}).status_code == 200
        endings = {name: [*filter(None, lines)][-1] for name, lines in streams.items()}
    [survivor] = working(server) & before
    [killed] = before - {survivor}
    assert endings[survivor] == "data: [DONE]"
    assert "was lost" in json.loads(endings[killed].removeprefix("data:"))["error"]["message"]
    assert explained(server, killed)["status"] == "failed"
    page = server.http.get(f"/replicas/{survivor}/dashboard/data").json()
    assert killed in [each["latest"]["id"] for each in page["errors"]]
    [new] = wait_for(lambda: working(server) - before)
    assert server.http.post(f"/replicas/{new}/v1/completions", json={"prompt": "a"}).is_success


def test_work_avoids_a_replica_whose_engine_is_down(server):
    engines(server)[0].kill()
    wait_for(lambda: server.load()["status"] == "degraded")
    for token in range(12):
        assert server.post("completions", {"prompt": [token], "max_tokens": 1}).status_code == 200


def test_sigterm_leaves_no_process(server):
    processes = family(server)
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not psutil.wait_procs(processes, timeout=30)[1]
