"""The whole command against servers whose behaviour is known.

A busy machine can only add to a delay, so bounds from above are loose and on medians.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time

import pytest
from aiohttp import web

from depthbatch.bench.schedule import Schedule

DONE = b"data: [DONE]\n\n"
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


@pytest.fixture
def canned(serve):
    """A server that sends the same bytes to everyone, and keeps the requests in `seen`."""

    def start(*pieces, status=200, content_type="text/event-stream"):
        async def answer(request):
            start.seen.append((request.path, request.headers, await request.json()))
            response = web.StreamResponse(status=status, headers={"Content-Type": content_type})
            await response.prepare(request)
            for piece in pieces:
                await response.write(piece)
            return response

        app = web.Application()
        app.router.add_post("/{path:.*}", answer)
        return serve(app)

    start.seen = []
    return start


@pytest.mark.parametrize("form", ["text", "chat", "ids"])
def test_known_delays_are_reported(bench, mock, form):
    url = mock(ttft_ms=300, gap_ms=40, stall_ms=400, stall_after=3)
    flags = f"--rate 50 --requests 10 --output-tokens 9 --warmup 0 --send-as {form}"
    figures = bench(f"--url {url} {flags}").report["summary"][0]["all"]
    assert 297 < figures["ttft_ms"]["p50"] < 500
    assert 20 < figures["gap_ms"]["p50"] < 60
    assert 340 < figures["gap_ms"]["p90"] < 600
    assert 65 < figures["tpot_ms"]["p50"] < 115  # 40 + 400 / 8
    assert 1017 < figures["e2e_ms"]["p50"] < 1400
    assert (figures["input_tokens"], figures["output_tokens"]) == (1280, 90)


def test_every_fault_is_counted(bench, mock):
    url = mock(ttft_ms=1, gap_ms=1, refuse_every=5, fail_every=7, break_every=9, drop_every=11)
    result = bench(f"--url {url} --burst 22 --output-tokens 3 --warmup 0 --slo e2e=60s")
    figures = result.report["summary"][0]["all"]
    assert figures["requests"] == {"sent": 22, "ok": 11, "refused": 4, "failed": 7, "cancelled": 0}
    kinds = {error.split(":")[0]: count for error, count in figures["errors"].items()}
    assert kinds == {"HTTP 429": 4, "HTTP 500": 3, "stream": 2, "connection": 2}
    assert figures["goodput"]["share"] == 0.5
    assert len(result.report["runs"][0]["requests"]) == 22
    assert "refused or failed 11 of 22" in result.stdout


def test_a_queue_shows_in_latency_and_in_the_servers_figures(bench, mock):
    url = mock(ttft_ms=100, slots=1)
    figures = bench(f"--url {url} --burst 5 --output-tokens 1").report["summary"][0]["all"]
    assert figures["ttft_ms"]["max"] > 490
    assert 0 < figures["queue_ms"]["max"] < figures["ttft_ms"]["max"] - 95


def test_no_pool_holds_requests_back(bench, serve):
    everyone = asyncio.Barrier(150)

    async def answer(request):
        await everyone.wait()
        return web.Response(body=TOKEN + DONE)

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    report = bench(f"--url {serve(app)} --burst 150 --warmup 0 --timeout 20").report
    assert report["summary"][0]["all"]["requests"]["ok"] == 150


def test_a_late_generator_is_charged_and_reported(bench, mock, monkeypatch):
    take_due, pauses = Schedule.take_due, iter([0.3])
    monkeypatch.setattr(
        Schedule, "take_due", lambda *given: time.sleep(next(pauses, 0)) or take_due(*given)
    )
    result = bench(f"--url {mock(ttft_ms=1)} --burst 2 --output-tokens 1 --warmup 0")
    assert result.report["summary"][0]["all"]["ttft_ms"]["p50"] > 300
    assert "the generator fell behind: 2 of 2 requests" in result.stdout


def test_a_hung_request_times_out(bench, mock):
    result = bench(f"--url {mock(ttft_ms=60000)} --burst 1 --timeout 0.1 --warmup 0", exit_code=1)
    assert result.report["summary"][0]["all"]["errors"] == {"timeout: not finished after 0.1 s": 1}


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([TOKEN], "stream: it ended without a finish reason"),
        ([TOKEN, b"data: {oops\n\n", DONE], "protocol"),
        ([b"data: [1]\n\n", DONE], "protocol"),
        ([TOKEN, b'error: {"error": "full"}\n\n'], "stream: full"),
        ([b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', DONE], "stream: it finished"),
    ],
)
def test_a_broken_stream_is_not_a_success(bench, canned, pieces, error):
    report = bench(f"--url {canned(*pieces)} --burst 1 --warmup 0", exit_code=1).report
    assert report["runs"][0]["requests"][0]["error"].startswith(error)


def test_events_may_be_split_anywhere_and_lack_usage(bench, canned):
    stream = b": ping\n\n" + TOKEN.replace(b"\n", b"\r\n") * 3 + b'data:{"timings": {"x": NaN}}\n\n'
    pieces = [bytes([byte]) for byte in stream + DONE.strip()]
    result = bench(f"--url {canned(*pieces)} --burst 1")
    [request] = result.report["runs"][0]["requests"]
    assert (request["output_tokens"], request["timings"]) == (3, {"x": None})
    assert "reported no usage" in result.stdout


def test_what_goes_on_the_wire(bench, canned, tmp_path, monkeypatch):
    monkeypatch.setenv("BULK_KEY", "second-secret")
    (tmp_path / "mix.toml").write_text(
        "[streams.chat]\nburst = 1\nworkload = 'interactive'\nsend_as = 'chat'\nbody.depth = 2\n"
        "[streams.bulk]\nburst = 1\nsend_as = 'ids'\napi_key_env = 'BULK_KEY'\n"
    )
    flags = "--model m --api-key first-secret --set body.depth=4 --input-tokens 5 --warmup 0"
    result = bench(f"--url {canned(TOKEN, DONE)}/v1/ {flags} --scenario", tmp_path / "mix.toml")
    (path, headers, chat), (_, bulk_headers, bulk) = sorted(canned.seen, key=lambda seen: seen[0])
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer first-secret")
    assert len(chat.pop("messages")[0]["content"].split()) == 5
    assert chat == {
        "model": "m",
        "max_tokens": 64,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "workload": "interactive",
        "depth": 2,
    }
    assert bulk_headers["Authorization"] == "Bearer second-secret"
    assert (bulk["depth"], [type(token) for token in bulk["prompt"]]) == (4, [int] * 5)
    assert "secret" not in json.dumps(result.report) + result.output


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_password_in_the_url_is_sent_but_not_shown(bench, canned, scheme):
    url = canned(TOKEN, DONE).replace("http://", f"{scheme}me:secret@")
    result = bench(f"--url {url}/v1?key=secret --burst 1")
    assert canned.seen[0][1]["Authorization"].startswith("Basic ")
    assert "secret" not in json.dumps(result.report) + result.output


def test_a_wrong_address_or_key_stops_it_at_once(bench, canned):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench(f"--url 127.0.0.1:{closed.getsockname()[1]}", exit_code=2)
    assert "cannot reach" in result.stderr
    url = canned(b'{"error": {"message": "bad key"}}', status=401)
    assert "HTTP 401: bad key" in bench(f"--url {url}", exit_code=2).stderr


def test_measuring_a_server_imports_no_torch(mock):
    script = (
        "import sys; from depthbatch.cli.main import app\n"
        "assert 'numpy' not in sys.modules\n"
        f"app('bench --url {mock(ttft_ms=1, gap_ms=0)} --burst 1'.split(), standalone_mode=False)\n"
        "assert 'aiohttp' in sys.modules and not {'torch', 'numba'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
