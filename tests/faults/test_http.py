"""What we rely on uvicorn for, and what the front holds while it serves."""

import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.frontend.tokenizer import Tokenizer
from tests.server.running import wait_for
from tests.support import OURO_MINI

SHORT = {"prompt": [5], "max_tokens": 1}
LONG = {"prompt": [5], "max_tokens": 399, "ignore_eos": True}


def request(tiny, body, headers="", missing=0):
    data = json.dumps(body)
    head = (
        f"Host: x\r\nAuthorization: Bearer {tiny.secret}\r\nContent-Length: {len(data) + missing}"
    )
    return f"POST /v1/completions HTTP/1.1\r\n{head}\r\n{headers}\r\n{data}".encode()


def connect(tiny):
    return socket.create_connection(("127.0.0.1", tiny.port), timeout=60)


def status(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    reply.read()
    return reply.status


def open_objects(tiny):
    objects = tiny.http.get("/inside").json()["objects"]
    return objects.get("Exchange", 0) + objects.get("Choice", 0) - 1  # this look is one too


@pytest.fixture(scope="module", autouse=True)
def idle(tiny):
    """A connection that has been used once, and since when it has been idle."""
    with connect(tiny) as connection:
        connection.sendall(request(tiny, SHORT))
        assert status(connection) == 200
        yield connection, time.monotonic()


@pytest.mark.parametrize("cut", [None, 40, -5])
def test_an_offer_of_http_2_loses_no_body(tiny, cut):
    """As Java's HttpClient and `curl --http2` make it."""
    data = request(tiny, SHORT, "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n")
    with connect(tiny) as connection:
        for _ in range(2):
            connection.sendall(data[:cut])
            if cut:
                tiny.load()  # so that the rest comes in another read
                connection.sendall(data[cut:])
            assert status(connection) == 200


def test_a_client_that_leaves_with_a_second_request_in_line(tiny):
    tiny.engine.suspend()
    try:
        with connect(tiny) as connection:
            first = request(tiny, LONG | {"stream": True}, "X-Request-Id: piped\r\n")
            connection.sendall(first + request(tiny, SHORT))
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        tiny.load()
    finally:
        tiny.engine.resume()
    wait_for(lambda: open_objects(tiny) == 0, seconds=20)
    assert "Traceback" not in tiny.log.read_text()
    tiny.wait_until_idle()


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
        b"CONNECT x:1 HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
    ],
    ids=lambda data: ascii(data)[:20],
)
def test_what_is_not_http_gets_400_and_fills_no_log(tiny, data):
    logged = tiny.log.read_text()
    with connect(tiny) as connection:
        connection.sendall(data)
        assert status(connection) == 400
    assert tiny.log.read_text() == logged


def test_large_bodies_share_an_allowance_and_small_ones_pass(tiny):
    large = SHORT | {"padding": " " * 600_000}
    with connect(tiny) as holder:
        holder.sendall(request(tiny, large, missing=1))

        def is_held():
            return "too_many_bytes" in tiny.post("completions", large).text

        tiny.load()
        wait_for(is_held, seconds=20)
        assert tiny.post("completions", SHORT).status_code == 200
    wait_for(lambda: tiny.post("completions", large).status_code == 200, seconds=20)


def test_health_and_short_requests_answer_while_a_prompt_is_tokenized(tiny):
    with ThreadPoolExecutor() as pool:
        long = pool.submit(tiny.http.post, "/tokenize", json={"prompt": "held" * 9999})
        prompt = pool.submit(tiny.post, "completions", {"prompt": "held", "padding": " " * 9999})
        wait_for(lambda: tiny.http.get("/inside").json()["held"], seconds=20)
        assert tiny.http.head("/health").status_code == 200
        assert tiny.post("completions", SHORT).status_code == 200
        assert not (long.done() or prompt.done())
        tiny.http.get("/inside", params={"release": True})
        assert (long.result().status_code, prompt.result().status_code) == (200, 200)


@pytest.mark.parametrize(("failed_starts", "live"), [(4, 200), (5, 503)])
def test_liveness_gives_up_after_five_failed_starts(tiny, failed_starts, live):
    tiny.http.post(f"/inside/{failed_starts}")
    statuses = [tiny.http.head(path).status_code for path in ("/health", "/health/live")]
    tiny.http.post("/inside/0")
    assert statuses == [503, live]


def test_the_tokenizer_lets_other_threads_run():
    tokenizer, turns = Tokenizer(Checkpoint(OURO_MINI)), 0
    thread = threading.Thread(target=tokenizer.encode, args=["a word " * 100_000, False, ""])
    thread.start()
    while thread.is_alive():
        turns += 1
        time.sleep(0.0001)
    assert turns > 20  # a call that kept the interpreter's lock would leave a turn or two


def test_requests_leave_nothing_behind_however_they_end(tiny):
    for number in range(30):
        tiny.post("completions", SHORT | {"n": 2, "stream": bool(number % 2)})
        tiny.post("completions", SHORT | {"workload": f"w{number}"})
        tiny.post("completions", SHORT, headers={"authorization": f"Bearer {number}"})
        with connect(tiny) as connection:
            connection.sendall(request(tiny, LONG, missing=number % 2))
    wait_for(lambda: open_objects(tiny) == 0, seconds=20)
    tiny.wait_until_idle()


def test_an_idle_connection_outlasts_uvicorns_five_seconds(tiny, idle):
    connection, since = idle
    time.sleep(max(0, since + 5.5 - time.monotonic()))
    connection.sendall(request(tiny, SHORT))
    assert status(connection) == 200
