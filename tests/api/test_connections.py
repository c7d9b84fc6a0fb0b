"""Slow and idle clients hold nothing for long. The fixture makes the limits small."""

import contextlib
import socket
import time

import httpx
import psutil

from tests.server.running import wait_for

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


def connect(mini, data=b""):
    connection = socket.create_connection(("127.0.0.1", mini.port), timeout=30)
    connection.sendall(data)
    return connection


def all_of(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_a_reader_that_stops_delays_nobody_and_is_dropped(mini):
    # More than the sockets' buffers hold, in the first chunks.
    body = {"prompt": list(range(300, 900)), "echo": True, "logprobs": 20, "n": 24}
    with mini.send_and_hold("completions", body | {"max_tokens": 2, "stream": True}) as stalled:
        port = stalled.getsockname()[1]

        def is_open():
            sockets = psutil.Process(mini.process.pid).net_connections()
            return any(socket.raddr and socket.raddr.port == port for socket in sockets)

        wait_for(is_open, seconds=20)
        assert mini.post("completions", {"prompt": "a", "max_tokens": 1}).status_code == 200
        wait_for(lambda: not is_open(), seconds=60)
        mini.wait_until_idle()
        assert b"[DONE]" not in stalled.makefile("rb").read()


def test_a_request_that_never_ends_is_cut_off_and_a_slow_steady_one_is_not(mini):
    silent, half_head = connect(mini), connect(mini, HEAD)
    half_body = connect(mini, HEAD + b"Content-Length: 9\r\n\r\n{")

    def steady():
        yield b'{"prompt": "a", "max_tokens": 1'
        for _ in range(10):
            yield b" " * 50_000
            time.sleep(0.25)
        yield b"}"

    assert mini.http.post("/v1/completions", content=steady()).status_code == 200
    assert all_of(silent) == b""
    for reply in map(all_of, (half_head, half_body)):
        assert reply.startswith(b"HTTP/1.1 408") and b"too slowly" in reply


def test_endless_headers(mini):
    with connect(mini, HEAD + b"X: ") as connection:
        with contextlib.suppress(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"a" * 10_000)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_connections_over_the_limit_are_told_to_retry(mini):
    def health(kind=""):
        return httpx.get(f"http://127.0.0.1:{mini.port}/health{kind}", trust_env=False)

    with contextlib.ExitStack() as held:
        for _ in range(50):
            held.enter_context(connect(mini, HEAD + b"Content-Length: 999999\r\n\r\n"))
        refused = health()
        assert health("/live").status_code == 200
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "50 connections" in refused.json()["error"]["message"]
    wait_for(lambda: health().status_code == 200, seconds=20)
