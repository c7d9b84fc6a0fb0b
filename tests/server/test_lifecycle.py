"""Clients that leave, prompts that are long, and processes that end."""

import json
import resource
import socket
import subprocess

import openai
import psutil
import pytest

from depthbatch.core.state import holding
from depthbatch.server.batches.database import open_database
from tests.server.running import command, serving, wait_for
from tests.support import GOLDEN, HI, OURO_MINI, edited_copy

ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}
LONG_PROMPT = {"prompt": list(range(100, 8100)), "max_tokens": 100}
MINI_STREAM = {"model": "", "prompt": "def", "max_tokens": 1000, "stream": True}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_refused(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [ENDLESS, ENDLESS | {"n": 4}, LONG_PROMPT], ids=["1", "4", "long"])
def test_a_client_that_leaves_frees_its_place(server, body, stream):
    with server.send_and_hold("completions", body | {"stream": stream}):
        wait_for(lambda: server.load()["running"] == body.get("n", 1))
        assert server.load()["cache_used_bytes"] > 0
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue(server, stream):
    with server.send_and_hold("completions", ENDLESS | {"n": 8}):
        wait_for(lambda: server.load()["running"] == 8)
        with server.send_and_hold("completions", ENDLESS | {"stream": stream}):
            wait_for(lambda: server.load()["waiting"] == 1)
        wait_for(lambda: server.load()["waiting"] == 0, seconds=20)
        assert server.load()["running"] == 8
    server.wait_until_idle()


def test_a_chat_answers_while_a_long_prompt_is_read(server):
    with server.send_and_hold("completions", LONG_PROMPT | {"max_tokens": 1}):
        wait_for(lambda: server.load()["running"] == 1)
        chat = {"messages": HI, "temperature": 0, "max_tokens": 3}
        reply = server.post("chat/completions", chat).json()
        assert reply["choices"][0]["message"]["content"] == "Hello! How"
        assert server.load()["running"] == 1
    server.wait_until_idle()


@pytest.mark.parametrize(("fault", "cause"), [("kill", "process ended"), ("suspend", "no step")])
def test_an_engine_that_dies_or_hangs_fails_its_streams_and_is_replaced(fault, cause):
    patch = "from depthbatch.frontend import supervisor; supervisor._STUCK_SECONDS = 2"
    with serving(OURO_MINI, patch=patch) as server:
        stream = server.openai.completions.create(**MINI_STREAM, extra_body={"ignore_eos": True})
        next(stream)
        getattr(server.engine, fault)()
        with pytest.raises(openai.APIError, match=cause):
            for chunk in stream:
                assert chunk.choices[0].finish_reason is None
        assert server.http.get("/health").status_code == 503
        assert server.http.get("/health/live").status_code == 200
        refused = server.post("completions", MINI_STREAM)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert server.post("completions", {"prompt": "def"}).status_code == 200
        assert has_ended(server.engine)


def test_an_open_server_warns_and_sigterm_lets_a_stream_finish():
    as_if_exposed = "import ipaddress; ipaddress.IPv4Address.is_loopback = False"
    with serving(OURO_MINI, patch=as_if_exposed) as server:
        assert "Anyone who can reach" in server.log.read_text()
        server.engine.suspend()
        short = MINI_STREAM | {"max_tokens": 20}
        stream = server.openai.completions.create(**short, extra_body={"ignore_eos": True})
        server.process.terminate()
        server.engine.terminate()
        wait_for(lambda: is_refused(server.port), seconds=20)
        server.engine.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert has_ended(server.engine)


def test_a_stream_that_outlasts_the_drain_gets_an_error():
    with serving(OURO_MINI, "--drain-seconds", "0") as server:
        stream = server.openai.completions.create(**MINI_STREAM, extra_body={"ignore_eos": True})
        next(stream)
        server.engine.suspend()
        with socket.create_connection(("127.0.0.1", server.port)) as half_sent:
            head = b"POST /v1/batches HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
            half_sent.sendall(head)
            assert half_sent.recv(12) == b"HTTP/1.1 100"
            server.process.terminate()
            with pytest.raises(openai.APIError, match="shut down"):
                list(stream)
            assert server.process.wait(60) == 0


def test_a_port_that_is_taken_while_the_model_loads():
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        arguments = command(OURO_MINI, "--port", str(rival.getsockname()[1]))
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            try:
                process.stderr.readline()
                rival.listen()
                assert process.wait(120) == 1
                assert process.stderr.readlines()[-1].startswith("error: cannot listen")
            finally:
                process.kill()


def test_flags_and_no_engine_outlives_its_front():
    flags = "--api-key", "sesame", "--served-model-name", "mini", "--exit-threshold", "0"
    with serving(OURO_MINI, *flags, "--depth", "3", "--kv-cache-tokens", "128") as server:
        body = {"model": "mini", "prompt": "def", "max_tokens": 3, "return_token_ids": True}
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert server.post("completions", body, headers=headers).status_code == 401
        assert server.load()["status"] == "ok"
        key = {"authorization": "Bearer sesame", "x-request-id": "mine-1"}
        reply = server.post("completions", body | {"ignore_eos": True}, headers=key).json()
        assert (reply["id"], reply["choices"][0]["depths"]) == ("mine-1", [3, 1, 1])
        too_long = server.post("completions", body | {"prompt": [5] * 200}, headers=key)
        assert (too_long.status_code, "--kv-cache-tokens" in too_long.text) == (400, True)
        server.process.kill()
        wait_for(lambda: has_ended(server.engine), seconds=20)


def test_a_state_folder_with_no_room_is_named_and_works_once_it_has_some(tmp_path):
    def leave_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    arguments = command(GOLDEN / "ouro", "--port", "0", "--state-dir", tmp_path)
    arguments += "--kernels", "reference"  # which writes no compiled code
    result = subprocess.run(
        arguments, capture_output=True, text=True, timeout=120, preexec_fn=leave_no_room
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert f"cannot open the batch jobs in {tmp_path}" in result.stderr.splitlines()[-1]
    open_database(tmp_path / "batches").close()


def test_start_up_errors_are_one_clear_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    weights = edited_copy(GOLDEN / "ouro", tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    held, unwritable = tmp_path / "held", tmp_path / "config.json/state"
    with socket.create_server(("127.0.0.1", 0)) as taken, holding(held):
        cases = {
            "already in use": command(OURO_MINI, "--port", str(taken.getsockname()[1])),
            "'mamba' is not implemented": command(tmp_path, "--port", "0"),
            "safetensors is damaged or incomplete": command(weights.parent, "--port", "0"),
            "another server is using": command(OURO_MINI, "--port", "0", "--state-dir", held),
            "cannot write to the state": command(
                OURO_MINI, "--port", "0", "--state-dir", unwritable
            ),
            "'tpu' is not implemented": command(OURO_MINI, "--device", "tpu"),
        }
        for cause, arguments in cases.items():
            result = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
            assert (result.returncode, "Traceback" in result.stderr) == (1, False)
            assert cause in result.stderr.splitlines()[-1]
