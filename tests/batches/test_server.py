"""The `openai` package against a real server."""

import contextlib
import json
import resource
import socket

import openai
import psutil
import pytest

from depthbatch.server.batches.upload import MAX_FILE_BYTES
from tests.batches.support import CHAT, COMPLETIONS, ENDED, ids, jsonl, numbered, parse, request
from tests.server.running import serving, wait_for
from tests.support import HI, OURO_MINI

KEYS = '[keys.ann]\nsecret = "ann"\n[keys.bob]\nsecret = "bob"\n'
GREEDY = {"max_tokens": 8, "temperature": 0}
SLOW = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
FORM = {"content-type": "multipart/form-data; boundary=B"}
FILE_PART = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
PURPOSE_PART = b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'


@contextlib.contextmanager
def server_in(folder):
    (config := folder / "keys.toml").write_text(KEYS)
    flags = "--served-model-name", "mini", "--max-num-seqs", "4", "--kv-cache-tokens", "1024"
    flags += "--threads", "1"  # the other core is for the front and for us
    with serving(OURO_MINI, *flags, "--config", config, "--state-dir", folder) as server:
        server.ann, server.bob = (server.openai.with_options(api_key=k) for k in ("ann", "bob"))
        server.http.headers["authorization"] = "Bearer ann"
        server.files = folder / "batches" / "files"
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_in(tmp_path_factory.mktemp("state")) as running:
        yield running


def upload(client, data, name="in.jsonl", **fields):
    return client.files.create(file=(name, data), purpose="batch", **fields)


def submit(client, data, endpoint=COMPLETIONS, **fields):
    file = upload(client, data).id
    return client.batches.create(
        input_file_id=file, endpoint=endpoint, completion_window="24h", **fields
    )


def wait(client, job, condition=lambda job: job.status in ENDED):
    return wait_for(lambda: condition(now := client.batches.retrieve(job.id)) and now)


def wait_for_more(client, job):
    before = client.batches.retrieve(job.id).request_counts.completed
    job = wait(client, job, lambda job: job.request_counts.completed > before)
    assert job.status == "in_progress"
    return job


def results(client, job):
    both = job.output_file_id, job.error_file_id
    return [parse(client.files.content(id).content) if id else [] for id in both]


def test_a_job_answers_as_the_route_does_and_a_bad_request_fails_alone(server):
    client = server.ann
    requests = [
        request("<b>é\n\ud800", CHAT, model="mini", messages=HI, **GREEDY),
        request("hot", CHAT, messages=HI, temperature=-1),
        request("streamed", CHAT, messages=HI, stream=True, workload="interactive", **GREEDY),
        request("other", CHAT, model="gpt", messages=HI),
        request("long", CHAT, messages=[{"role": "user", "content": "word " * 2000}]),
    ]
    created = submit(client, jsonl(requests), CHAT, metadata={"run": "é"})
    assert (created.status, created.expires_at) == ("validating", created.created_at + 86_400)
    job = wait(client, created)
    openai.types.Batch.model_validate(job.to_dict(), strict=True)
    assert (job.status, job.metadata, job.model) == ("completed", {"run": "é"}, "mini")
    assert job.created_at <= job.in_progress_at <= job.finalizing_at <= job.completed_at
    assert job.request_counts.to_dict() == {"total": 5, "completed": 2, "failed": 3}
    assert client.files.retrieve(job.output_file_id).purpose == "batch_output"

    output, errors = results(client, job)
    direct = client.chat.completions.create(model="mini", messages=HI, **GREEDY)
    assert ids(output) == [requests[0]["custom_id"], "streamed"]
    for line in output:
        body = line["response"]["body"]
        assert body["choices"][0]["message"]["content"] == direct.choices[0].message.content
        assert (body["timings"]["workload"], line["error"]) == ("background", None)
        assert line["response"]["request_id"] == body["id"]
    assert job.usage.total_tokens == 2 * direct.usage.total_tokens
    statuses = [line["response"]["status_code"] for line in errors]
    assert (ids(errors), statuses) == (["hot", "other", "long"], [400, 404, 400])
    assert errors[0]["response"]["body"]["error"]["param"] == "temperature"


def test_bad_lines_fail_the_job_by_number(server):
    data = jsonl(numbered(2) + numbered(1)) + b"{oops\n[1]\n" + jsonl([request("chat", CHAT)])
    job = wait(server.ann, submit(server.ann, data))
    assert (job.status, job.output_file_id, job.request_counts.total) == ("failed", None, 0)
    assert [(error.line, error.code) for error in job.errors.data] == [
        (3, "duplicate_custom_id"),
        (4, "invalid_json_line"),
        (5, "invalid_json_line"),
        (6, "invalid_url"),
    ]
    with pytest.raises(openai.BadRequestError, match="status is failed"):
        server.ann.batches.cancel(job.id)


def test_shared_prefixes_hit_a_cache_that_holds_few_of_them(server):
    prompts = [f"x{i % 8} = [{i % 8}, 2, 3]\n" * 25 + f"def f{i}():" for i in range(96)]
    requests = [request(str(i), prompt=prompt, max_tokens=1) for i, prompt in enumerate(prompts)]
    usage = wait(server.ann, submit(server.ann, jsonl(requests))).usage
    assert usage.input_tokens / 12 > 2 * 1024  # one of each prefix is twice the cache
    assert usage.input_tokens_details.cached_tokens > 0.7 * usage.input_tokens


def test_cancel_frees_the_engine_and_accounts_for_every_line(server):
    client, requests = server.ann, numbered(2000, **SLOW)
    job = wait_for_more(client, submit(client, jsonl(requests)))
    assert server.load()["running"] + server.load()["waiting"] <= 12
    assert client.batches.cancel(job.id).status == "cancelling"
    job = wait(client, job)
    output, errors = results(client, job)
    assert job.status == client.batches.cancel(job.id).status == "cancelled"
    assert sorted(ids(output + errors)) == sorted(ids(requests))
    assert (job.request_counts.completed, job.request_counts.failed) == (len(output), len(errors))
    assert output
    assert {line["error"]["code"] for line in errors} == {"batch_cancelled"}
    server.wait_until_idle()


def test_files_come_back_as_sent_and_can_be_deleted_while_listed(server):
    client, data = server.bob, bytes(range(256)) * 5000 + b"\r\n--"
    file = upload(
        client, data, "../../é x.jsonl", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    openai.types.FileObject.model_validate(file.to_dict(), strict=True)
    assert (file.filename, file.bytes) == ("../../é x.jsonl", len(data))
    assert file.expires_at == file.created_at + 3600
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == data
    made = [file.id] + [upload(client, b"").id for _ in range(4)]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == made
    assert client.files.list(purpose="batch_output").data == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == made[::-1]
    assert client.files.list().data == []


def test_a_key_sees_only_its_own(server):
    jobs = [wait(server.ann, submit(server.ann, jsonl(numbered(1)))) for _ in range(3)]
    assert [job.id for job in server.ann.batches.list(limit=2)][2::-1] == [job.id for job in jobs]
    bob, job = server.bob, jobs[0]
    assert bob.files.list().data == bob.batches.list().data == []
    for file in job.input_file_id, job.output_file_id:
        for attempt in bob.files.retrieve, bob.files.content, bob.files.delete:
            with pytest.raises(openai.NotFoundError):
                attempt(file)
    for attempt in bob.batches.retrieve, bob.batches.cancel:
        with pytest.raises(openai.NotFoundError):
            attempt(job.id)
    with pytest.raises(openai.NotFoundError):
        bob.batches.create(input_file_id=job.input_file_id, endpoint=CHAT, completion_window="24h")
    with pytest.raises(openai.AuthenticationError):
        server.openai.files.list()
    assert len(results(server.ann, job)[0]) == 1


@pytest.mark.parametrize("id", ["1", "..%2Fbatches.db", "%2e%2e", "%00", "%ED%A0%80", "'%20OR%201"])
def test_an_id_is_never_a_path(server, id):
    assert server.http.get(f"/v1/files/{id}/content").status_code == 404
    assert server.http.delete(f"/v1/files/{id}").status_code == 404


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"endpoint": "/v1/moderations"}, "endpoint: only"),
        ({"completion_window": "1h"}, "must be 24h"),
        ({"input_file_id": None}, "input_file_id"),
        ({"input_file_id": "\ud800"}, "input_file_id"),
        ({"metadata": {str(i): "" for i in range(17)}}, "16 items"),
        ({"metadata": {"k" * 65: ""}}, "64 characters"),
        ({"metadata": {"k": "v" * 513}}, "512 characters"),
        ({"metadata": {"k": 1}}, "metadata.k"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 1}}, "3600"),
    ],
)
def test_a_bad_batch_is_refused(server, change, cause):
    body = {"input_file_id": "file-1", "endpoint": CHAT, "completion_window": "24h"} | change
    response = server.post("batches", body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("form", "status", "cause"),
    [
        (FILE_PART + b"x\r\n--B--\r\n", 400, "purpose"),
        (PURPOSE_PART.replace(b"batch", b"vision") + FILE_PART + b"\r\n--B--", 400, "'batch'"),
        (PURPOSE_PART + b"--B--\r\n", 400, "no field named file"),
        (PURPOSE_PART + FILE_PART + b"half", 400, "cut short"),
        (FILE_PART + b"x\r\n" + FILE_PART + b"y\r\n--B--\r\n", 400, "one file"),
        (b"--B\r\nno header\r\n", 400, "malformed"),
        (PURPOSE_PART + b"x" * 100_000, 413, "other fields"),
    ],
    ids=lambda value: "form" if isinstance(value, bytes) else None,
)
def test_a_bad_upload_is_refused_and_leaves_nothing(server, form, status, cause):
    before = set(server.files.iterdir())
    response = server.http.post("/v1/files", content=form, headers=FORM)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)
    assert set(server.files.iterdir()) == before


def begin_upload(server, length):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    headers = FORM | {"host": "x", "authorization": "Bearer ann", "content-length": length}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"POST /v1/files HTTP/1.1\r\n{head}\r\n".encode() + FILE_PART)
    return connection


def test_a_file_past_the_limit_is_refused_unread_or_at_the_limit(server):
    with begin_upload(server, 300 << 20) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    pieces = [PURPOSE_PART + FILE_PART, *[bytes(1 << 20)] * (MAX_FILE_BYTES >> 20), b"x\r\n--B--"]
    response = server.http.post("/v1/files", content=iter(pieces), headers=FORM)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "file_too_large")
    assert not list(server.files.glob("*.part"))


def test_an_abandoned_upload_leaves_nothing(server):
    with begin_upload(server, 1000):
        wait_for(lambda: list(server.files.glob("*.part")), 20)
    wait_for(lambda: not list(server.files.glob("*.part")), 20)


def test_an_upload_that_the_disk_refuses_says_so(server):
    front = psutil.Process(server.process.pid)
    before = front.rlimit(resource.RLIMIT_FSIZE)
    front.rlimit(resource.RLIMIT_FSIZE, (20 << 20, before[1]))
    try:
        with pytest.raises(openai.APIStatusError, match=r"507.*the disk failed: File too large"):
            upload(server.ann, bytes(21 << 20))
    finally:
        front.rlimit(resource.RLIMIT_FSIZE, before)
    assert not list(server.files.glob("*.part"))


def test_a_job_outlives_the_engine_and_then_the_server(tmp_path, server):
    requests = numbered(48, **SLOW)
    with server_in(tmp_path) as first:
        job = wait_for_more(first.ann, submit(first.ann, jsonl(requests)))
        first.engine.kill()
        wait_for(lambda: "ready again" in first.log.read_text())
        before = wait_for_more(first.ann, job).request_counts.completed
    with server_in(tmp_path) as second:  # the first had kill -9
        assert second.ann.batches.retrieve(job.id).request_counts.completed >= before
        job = wait(second.ann, job)
        output, errors = results(second.ann, job)
    assert (job.status, ids(output), errors) == ("completed", ids(requests), [])
    assert job.request_counts.to_dict() == {"total": 48, "completed": 48, "failed": 0}
    prompts = [line["body"]["prompt"] for line in requests[::10]]
    direct = json.loads(server.post("completions", {"prompt": prompts, **SLOW}).content)["choices"]
    texts = [line["response"]["body"]["choices"][0]["text"] for line in output[::10]]
    assert texts == [choice["text"] for choice in direct]
