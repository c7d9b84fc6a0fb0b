"""Spans, as a collector that the test starts receives them."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from depthbatch.core.errors import ConfigError
from depthbatch.server.access import Caller
from depthbatch.server.exchange import Exchange
from depthbatch.server.monitoring.tracing import Tracing
from tests.observe.helpers import record
from tests.server.every_dialect import ROUTES, asking, ending
from tests.server.running import serving, wait_for
from tests.support import OURO_MINI

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(stubs.TraceServiceServicer):
    def __init__(self):
        self.spans, self.called, self.awake = [], threading.Event(), threading.Event()
        self.awake.set()

    def Export(self, request, context):
        self.called.set()
        self.awake.wait()
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return service.ExportTraceServiceResponse()

    def span_of(self, id):
        def find():
            return [span for span in self.spans if facts(span).get("gen_ai.response.id") == id]

        return wait_for(find, 30)[0]


def facts(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.fixture(scope="module")
def collector():
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(2))
    stubs.add_TraceServiceServicer_to_server(collector, listener)
    collector.port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield collector
    collector.awake.set()
    listener.stop(0)


@pytest.fixture(scope="module")
def server(collector):
    flags = "--otlp-traces-endpoint", f"grpc://127.0.0.1:{collector.port}", "--threads", "1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        with serving(OURO_MINI, *flags, "--served-model-name", "mini") as running:
            yield running


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_is_a_span_under_its_callers_with_its_waits_as_children(server, collector, route):
    body = asking(route, "a secret", 3, workload="background", ignore_eos=True)
    reply = server.post(route, body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    span, timings = collector.span_of(reply.headers["x-request-id"]), ending(reply)["timings"]
    assert (span.name, span.kind) == ("chat mini", span.SPAN_KIND_SERVER)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    expected = {"gen_ai.usage.output_tokens": 3, "depthbatch.workload": "background"}
    assert (expected | {"http.route": f"/v1/{route}"}).items() <= facts(span).items()
    children = [each for each in collector.spans if each.parent_span_id == span.span_id]
    assert {"window", "prefill", "decode"} <= {child.name for child in children}
    for child in children:
        start, end = child.start_time_unix_nano, child.end_time_unix_nano
        assert span.start_time_unix_nano <= start <= end <= span.end_time_unix_nano
        assert (end - start) / 1e6 == pytest.approx(timings[f"{child.name}_ms"], abs=0.01)
        assert "secret" not in f"{child}{span}"


def test_a_refusal_is_an_error_and_a_caller_may_turn_sampling_off(server, collector):
    for id, parent in [("unsampled", f"00-{TRACE}-{PARENT}-00"), ("refused", "nonsense")]:
        server.post("completions", {}, headers={"traceparent": parent, "x-request-id": id})
    span = collector.span_of("refused")
    assert (span.name, span.parent_span_id) == ("text_completion mini", b"")
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert facts(span)["error.type"] == "invalid_request"
    assert "unsampled" not in str(collector.spans)


def test_a_collector_that_hangs_holds_up_no_request_and_no_exit(server, collector):
    collector.awake.clear()
    collector.called.clear()
    before = len(collector.spans)
    while not collector.called.is_set():
        server.post("completions", {})
    for _ in range(20):
        assert server.post("completions", {"prompt": "a", "max_tokens": 1}).status_code == 200
    server.process.terminate()
    assert server.process.wait(30) == 0 and len(collector.spans) == before


def trace_one(endpoint):
    with contextlib.closing(Tracing(endpoint)) as tracing:
        tracing.add(Exchange("a", "", Caller()), record("a"))


def test_an_endpoint_with_a_path_is_sent_to_by_http():
    collector, paths = Collector(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            paths.append(self.path)
            collector.Export(service.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        trace_one(f"http://127.0.0.1:{listener.server_port}/v1/traces")
        assert facts(collector.span_of("a"))["gen_ai.usage.input_tokens"] == 100
    assert paths == ["/v1/traces"]


def test_a_collector_that_is_down_is_logged_and_raises_nothing(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        trace_one(f"127.0.0.1:{closed.getsockname()[1]}")
        wait_for(lambda: "Failed to export" in caplog.text, 30)


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1:1", "http://", "127.0.0.1:port", "http://["])
def test_a_wrong_endpoint_is_refused(endpoint):
    with pytest.raises(ConfigError, match="--otlp-traces-endpoint takes"):
        Tracing(endpoint)
