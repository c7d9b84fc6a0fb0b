"""Choosing a workload, its queue's bound, and reloading, against a real server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.running import serving, wait_for
from tests.support import OURO_MINI

CONFIG = """
served_model_name = "mini"
max_num_seqs = 20
[workloads.shallow]
depth = 2
[workloads.gather]
window_ms = 600_000
max_batch_size = 16
[workloads.tight]
window_ms = 600_000
max_batch_size = 4
max_queue = 1
[workloads.hasty]
window_ms = 600_000
queue_timeout_ms = 30
[keys.anyone]
secret = "open"
[keys.nightly]
secret = "night"
workloads = ["background", "shallow"]
"""
BODY = {"prompt": "def is_prime(n):", "max_tokens": 2, "temperature": 0, "ignore_eos": True}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "depthbatch.toml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def server(config):
    with serving(OURO_MINI, "--config", str(config)) as running:
        running.http.headers.update(bearer("open"))
        yield running


@pytest.mark.parametrize(
    ("fields", "headers", "workload"),
    [
        ({}, {}, "interactive"),
        ({"workload": "shallow"}, {"x-workload": "background"}, "shallow"),
        ({}, {"x-workload": "shallow"}, "shallow"),
        ({"service_tier": "flex"}, {}, "background"),
        ({"service_tier": "priority"}, {}, "interactive"),
        ({"model": "mini:shallow"}, {}, "shallow"),
        ({}, bearer("night"), "background"),
    ],
)
def test_ways_to_choose(server, fields, headers, workload):
    reply = server.post("completions", BODY | fields, headers=headers)
    timings = reply.json()["timings"]
    assert (timings["workload"], timings["mean_depth"]) == (
        workload,
        4 - 2 * (workload == "shallow"),
    )
    assert f"total;dur={timings['total_ms']}" in reply.headers["server-timing"]


@pytest.mark.parametrize("fields", [{"workload": "bulk"}, {"workload": []}, {"model": "mini:bulk"}])
def test_an_unknown_workload_lists_the_known(server, fields):
    reply = server.post("completions", BODY | fields)
    assert (reply.status_code, "interactive, background, shallow" in reply.text) == (400, True)


def test_a_key_is_confined(server):
    reply = server.post("completions", BODY | {"workload": "interactive"}, headers=bearer("night"))
    assert (reply.status_code, "allowed: background, shallow" in reply.text) == (403, True)


def test_keys_share_no_prefixes(server):
    def cached(secret):
        body = BODY | {"prompt": list(range(100, 140)), "workload": "shallow"}
        usage = server.post("completions", body, headers=bearer(secret)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("open"), cached("night"), cached("open")] == [0, 0, 32]


def test_sixteen_requests_in_a_window_run_as_one_batch(server):
    def ask(index):
        return server.post("completions", BODY | {"prompt": [index] * 40, "workload": "gather"})

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask, range(16)))
    assert [reply.json()["timings"]["batch_size"]["first"] for reply in replies] == [16] * 16


def test_a_full_queue_refuses_its_own_class_alone(server):
    tight = BODY | {"workload": "tight"}
    with server.http.stream("POST", "/v1/completions", json=tight | {"n": 3, "stream": True}):
        wait_for(lambda: server.load()["waiting"] == 3)
        refused = server.post("completions", tight | {"n": 3, "stream": True})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert int(refused.headers["retry-after"]) >= 1
        assert server.post("completions", tight | {"n": 6}).status_code == 400  # it never could
        assert server.post("completions", BODY).status_code == 200
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_queue_timeout_is_a_real_429(server, stream):
    reply = server.post("completions", BODY | {"workload": "hasty", "stream": stream})
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "queue_timeout")


def test_sighup_reloads_and_a_bad_file_changes_nothing(server, config):
    def reload(text, expected):
        seen = server.log.read_text().count(expected)
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log.read_text().count(expected) > seen, seconds=20)

    def status(secret, workload):
        body = BODY | {"workload": workload}
        return server.post("completions", body, headers=bearer(secret)).status_code

    reload(CONFIG.replace("night", "day") + "[workloads.new]\npriority = 3", "Reloaded")
    changed = [200, 401, 200]
    assert [status("open", "new"), status("night", "shallow"), status("day", "shallow")] == changed
    reload(CONFIG + "[workloads.x]\nprioriti = 3", "nearest valid one is 'priority'")
    reload(CONFIG + "[workloads.x]\ndepth = 9", "workloads.x: depth must be")
    reload("", "it has no keys")
    assert [status("open", "new"), status("night", "shallow"), status("day", "shallow")] == changed
    reload(CONFIG, "Reloaded")
    assert (status("open", "new"), status("night", "shallow")) == (400, 200)
