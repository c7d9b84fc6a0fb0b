"""Each record becomes an OpenTelemetry span. It is imported only if there is a collector.

Spans are made once a request has ended, and the SDK's thread sends them from a bounded queue.
"""

import contextlib
import logging
import os
import threading
from importlib import metadata
from typing import Any
from urllib.parse import SplitResult, urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from depthbatch.core.errors import ConfigError
from depthbatch.core.timings import Timings
from depthbatch.observe.record import Record
from depthbatch.server.exchange import COMPLETION_ROUTE, EMBEDDINGS_ROUTE, ENCODING_ROUTES, Exchange

logger = logging.getLogger("depthbatch")

_PARTS = "window", "queue", "prefill", "decode", "paused"
_OPERATIONS = dict.fromkeys(ENCODING_ROUTES, "rerank")
_OPERATIONS |= {EMBEDDINGS_ROUTE: "embeddings", COMPLETION_ROUTE: "text_completion"}
_CLOSING_SECONDS = 2
_PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"


class Tracing:
    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # not every retry
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "depthbatch")}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("depthbatch", metadata.version("depthbatch"))

    def add(self, exchange: Exchange, record: Record) -> None:
        def at(ms: float) -> int:
            return round(record.time * 1e9) + round(ms * 1e6)

        operation = _OPERATIONS.get(record.route, "chat")
        caller = TraceContextTextMapPropagator().extract(exchange.trace_headers, Context())
        attributes = {"gen_ai.operation.name": operation, **_attributes(record)}
        name = f"{operation} {record.model}"
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=at(0))
        if record.error:
            span.set_status(StatusCode.ERROR, record.error)
        if timings := record.timings:
            parent, start = set_span_in_context(span, caller), _before_the_engine(timings)
            for part in _PARTS:
                if ms := getattr(timings, f"{part}_ms"):
                    child = self._tracer.start_span(part, parent, start_time=at(start))
                    child.end(at(start := min(start + ms, record.total_ms)))
        span.end(at(record.total_ms))

    def close(self) -> None:
        """Send what waits, unless that takes long."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSING_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC is vLLM's default, but only HTTP has a use for a path."""
    url = _address(endpoint)
    asked = filter(None, map(os.environ.get, _PROTOCOL_VARIABLES))
    protocol = next(asked, "http/protobuf" if url.path else "grpc")
    logger.info("Traces go to %s by %s.", url.netloc.rpartition("@")[2], protocol)
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url.geturl())
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(url._replace(path=url.path or "/v1/traces").geturl())
    raise ConfigError(f"the OTLP protocol {protocol} is not implemented: use grpc or http/protobuf")


def _address(endpoint: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        url = url._replace(scheme=url.scheme.replace("grpc", "http"), path=url.path.rstrip("/"))
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise ConfigError("--otlp-traces-endpoint takes grpc://HOST:PORT, or an http or https URL")


def _before_the_engine(timings: Timings) -> float:
    inside = timings.window_ms + timings.queue_ms + timings.prefill_ms
    return min(timings.other_ms, max(0, timings.ttft_ms - inside))


def _attributes(record: Record) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.provider.name": "depthbatch",
        "gen_ai.request.model": record.model,
        "gen_ai.request.stream": record.streamed,
        "gen_ai.response.id": record.id,
        "http.route": record.route,
        "http.response.status_code": record.http_status,
        "error.type": record.error_reason if record.error else None,
        "depthbatch.key": record.key or None,
        "depthbatch.workload": record.workload or None,
        "depthbatch.status": record.status,
        **{f"depthbatch.cause_ms.{name}": ms for name, ms in record.causes.items()},
    }
    if timings := record.timings:
        reasons = [name for name, count in record.finish_reasons.items() for _ in range(count)]
        first_token = timings.ttft_ms / 1000 if record.completion_tokens else None
        attributes |= {
            "gen_ai.request.max_tokens": record.max_tokens,
            "gen_ai.request.choice.count": record.choices if record.choices > 1 else None,
            "gen_ai.response.model": record.model,
            "gen_ai.response.finish_reasons": reasons,
            "gen_ai.response.time_to_first_chunk": first_token,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
            "depthbatch.depth": record.depth,
            "depthbatch.batch_size": timings.batch_size.mean,
        }
    return {name: value for name, value in attributes.items() if value is not None}
