"""What proxies and other servers' clients send and need, against a real server."""

import gzip
import json
import zlib

import pytest

from depthbatch.server.bodies import MAX_BODY_BYTES
from tests.batches.support import ENDED, ids, jsonl, parse
from tests.server.running import serving, wait_for
from tests.support import DATA, GOLDEN

BODY = {"prompt": [5], "max_tokens": 3, "temperature": 0, "ignore_eos": True, "stream": True}
WHOLE = json.dumps(BODY | {"stream": False}).encode()
PACKED = gzip.compress(WHOLE)
NAMES = ["tiny", "/models/tiny/"]
PATCH = """
from depthbatch.server import allowance, reply
reply.KEEP_ALIVE_SECONDS, allowance.MAX_HELD_BYTES = 0.02, 20 << 20"""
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
    flags = "--root-path", "/llm/", "--api-key", "none", "--served_model_name", *NAMES, "-tp", "1"
    with serving(GOLDEN / "ouro", "--config", config, *flags, patch=PATCH) as running:
        running.http.headers["authorization"] = "Bearer none"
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


def url(server, path):
    """Whole, since the client would tidy a path that it joins."""
    return f"http://127.0.0.1:{server.port}{path}"


def logged(server, reply):
    path = f"/v1/requests/{reply.headers['x-request-id']}"
    return wait_for(lambda: server.http.get(path).json().get("record"))


@pytest.mark.parametrize(
    "path",
    [
        "/v1//completions",
        "//v1/completions",
        "/completions",
        "/v1/completions/",
        "/v1/v1/completions",
        "/llm/v1/completions",
        "/llm//completions/",
    ],
)
def test_any_spelling_of_a_path_is_answered_guarded_and_logged(server, path):
    reply = server.http.post(url(server, path), content=WHOLE)
    assert (
        reply.json()["choices"] == server.http.post("/completions", content=WHOLE).json()["choices"]
    )
    assert logged(server, reply)["route"] == "/v1/completions"
    keyless = server.http.post(url(server, path), content=WHOLE, headers={"authorization": ""})
    assert keyless.status_code == 401


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/", "/models//", "/llm/v1/models"])
def test_the_list_of_models_has_every_name(server, path):
    assert [card["id"] for card in server.http.get(url(server, path)).json()["data"]] == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_model_answers_to_each_name(server, name):
    assert server.http.get(url(server, f"/llm/models/{name.rstrip('/')}/")).json()["id"] == name
    reply = server.post("completions", BODY | {"model": name, "stream": False})
    assert reply.json()["model"] == NAMES[0]


def test_other_routes_under_the_prefix(server):
    assert server.http.get("/llm/health/", headers={"authorization": ""}).status_code == 200
    assert server.http.get("/llm/version").json()["version"][0].isdigit()
    assert server.http.post("/v1/tokenize/", json={"prompt": "a"}).json()["count"]
    assert server.http.get("/llmv1/models").status_code == 404


@pytest.mark.parametrize(
    ("path", "target"), [("/llm/dashboard/", "/llm/dashboard"), ("/llm", "/llm/")]
)
def test_a_browser_is_led_to_where_relative_links_hold(server, path, target):
    location = server.http.get(path).headers["location"]
    assert location.startswith(".")
    assert server.http.base_url.join(path).join(location).path == target


@pytest.mark.parametrize(
    ("encoding", "pieces"),
    [
        ("gzip", [PACKED]),
        ("GZIP", [bytes([byte]) for byte in PACKED]),
        ("gzip", [gzip.compress(WHOLE[:9]) + gzip.compress(WHOLE[9:])]),
        ("gzip", [gzip.compress(WHOLE.rjust(1 << 20))]),
        ("deflate", [zlib.compress(WHOLE)]),
        ("identity", [WHOLE]),
    ],
    ids=["whole", "by the byte", "joined", "large", "deflate", "identity"],
)
def test_a_packed_body_gets_the_plain_ones_answer(server, encoding, pieces):
    headers = {"content-encoding": encoding}
    reply = server.http.post("/v1/completions", content=iter(pieces), headers=headers)
    assert (
        reply.json()["choices"] == server.http.post("/completions", content=WHOLE).json()["choices"]
    )


@pytest.mark.parametrize(
    ("encoding", "content", "status", "cause"),
    [
        ("gzip", WHOLE, 400, "not valid gzip"),
        ("gzip", PACKED[:-3], 400, "cut short"),
        ("gzip", PACKED[:-8] + bytes(8), 400, "not valid gzip"),
        ("gzip", PACKED + b"tail", 400, "not valid gzip"),
        ("gzip", gzip.compress(WHOLE.rjust(MAX_BODY_BYTES + 1), 1), 413, "over the limit"),
        ("gzip", gzip.compress(b"") * 5000, 413, "padding"),
        ("br", WHOLE, 415, "'br'"),
        ("gzip, gzip", gzip.compress(PACKED), 415, "use gzip"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_bad_packed_body_is_refused_and_logged(server, encoding, content, status, cause):
    reply = server.http.post(
        "/completions", content=content, headers={"content-encoding": encoding}
    )
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True)
    assert logged(server, reply)["status"] == "refused"


def test_the_allowance_counts_unpacked_bytes(server):
    body = json.dumps(BODY | {"workload": "pairs"}).encode().rjust(12 << 20)
    options = {"content": gzip.compress(body, 1), "headers": {"content-encoding": "gzip"}}
    with server.http.stream("POST", "/completions", **options) as held:
        assert held.status_code == 200
        assert (
            server.http.post("/completions", **options).json()["error"]["code"] == "too_many_bytes"
        )
    server.wait_until_idle()


@pytest.mark.parametrize("endpoint", ["/chat/completions", "/v1/chat/completions"])
def test_a_batch_may_leave_out_v1(server, endpoint):
    lines = [
        json.loads(line) for line in (DATA / "batch-without-v1.jsonl").read_text().splitlines()
    ]
    data = jsonl(
        line | {"body": line["body"] | {"model": "tiny", "max_tokens": 2}} for line in lines
    )
    form = server.http.build_request("POST", "/", data={"purpose": "batch"}, files={"file": data})
    headers = {"content-type": form.headers["content-type"], "content-encoding": "gzip"}
    file = server.http.post("/files", content=gzip.compress(form.read()), headers=headers).json()
    new = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}
    id = server.http.post("/batches", json=new).json()["id"]
    job = wait_for(lambda: (job := server.openai.batches.retrieve(id)).status in ENDED and job)
    assert ids(parse(server.openai.files.content(job.output_file_id).content)) == ["a", "b"]
