"""Comments in a stream that waits, against a real server."""

import json

import pytest

from tests.server.running import serving
from tests.support import GOLDEN

BODY = {"prompt": [5], "max_tokens": 3, "temperature": 0, "ignore_eos": True, "stream": True}
CONFIG = """
[workloads.pairs]
window_ms = 600_000
max_batch_size = 2
[workloads.patient_pairs]
window_ms = 600_000
max_batch_size = 2
queue_timeout_ms = 600_000
[workloads.expiring]
window_ms = 600_000
queue_timeout_ms = 2000
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "config.toml").write_text(CONFIG)
    patch = "from depthbatch.server import reply; reply.KEEP_ALIVE_SECONDS = 0.02"
    with serving(GOLDEN / "ouro", "--config", config, patch=patch) as running:
        yield running


def data(lines):
    return [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]


def text(lines):
    return "".join(json.loads(event)["choices"][0]["text"] for event in data(lines)[:-1])


@pytest.mark.parametrize("workload", ["pairs", "patient_pairs"])
def test_a_waiting_stream_gets_comments_and_the_same_text(server, workload):
    body = BODY | {"workload": workload}
    with server.http.stream("POST", "/v1/completions", json=body) as waiting:
        lines = filter(None, waiting.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        company = server.post("completions", body | {"stream": False}).json()
        rest = list(lines)
    assert (text(rest), rest[-1]) == (company["choices"][0]["text"], "data: [DONE]")


def test_a_queue_timeout_after_the_first_comment_is_an_error_event(server):
    reply = server.post("completions", BODY | {"workload": "expiring"})
    [event] = data(reply.text.splitlines())
    assert (reply.status_code, json.loads(event)["error"]["code"]) == (200, "queue_timeout")
