"""The Prometheus metrics. No label takes its value from a request."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric

from depthbatch.core.messages import Load
from depthbatch.core.protocol import BLOCK_TOKENS
from depthbatch.core.workloads import Workloads
from depthbatch.observe.attainment import TARGETS
from depthbatch.observe.causes import CAUSES, ONLY_IN_COMPARISONS
from depthbatch.observe.record import Record, Status
from depthbatch.server.access import Caller
from depthbatch.server.accounts import Account, Accounts
from depthbatch.server.monitoring.counts import Buckets, WorkloadCounts
from depthbatch.server.monitoring.journal import RecentRecords
from depthbatch.server.monitoring.observer import Observer

# A name, what it reads in `WorkloadCounts`, and its help.
_HISTOGRAMS = [
    ("window_wait_seconds", "window", "Time that a request was held by the batching window."),
    ("queue_wait_seconds", "queue", "Time that a request waited for room."),
    ("processing_seconds", "processing", "Time that a request spent in steps."),
    ("time_to_first_token_seconds", "first_token", "From arrival to the first token."),
    ("request_duration_seconds", "total", "From arrival to the end."),
    ("token_gap_seconds", "gaps", "Time between two tokens of a reply."),
    ("batch_size", "batch_size", "The mean number of requests in a request's steps."),
    ("token_depth", "depths", "Loops behind a token."),
]
_COUNTERS = [
    ("prompt_tokens", "prompt_tokens", "Prompt tokens read, cached ones included."),
    ("cached_prompt_tokens", "cached_tokens", "Prompt tokens that the prefix cache held."),
    ("output_tokens", "output_tokens", "Tokens made."),
    ("preemptions", "preemptions", "Times that a sequence was preempted."),
    ("drafts_made", "drafts_made", "Tokens drafted by speculation."),
    ("drafts_kept", "drafts_kept", "Drafts that were confirmed."),
]
# These read `Account`.
_KEY_COUNTERS = [
    ("prompt_tokens", "prompt_tokens", "Prompt tokens read, cached ones included."),
    ("cached_prompt_tokens", "cached_tokens", "Prompt tokens that the prefix cache held."),
    ("output_tokens", "completion_tokens", "Tokens made."),
    ("rate_limited", "rate_limited", "Requests refused by the key's limits."),
]
_OF_MODELS: list[tuple[type[Gauge] | type[Counter], str, str]] = [
    (Gauge, "requests_running", "Sequences running."),
    (Gauge, "requests_waiting", "Sequences waiting."),
    (Counter, "busy_seconds", "Time in its steps."),
    (Counter, "prompts", "Prompts, texts or pairs read."),
    (Counter, "prompt_tokens", "Their tokens."),
]
_VLLM_HISTOGRAMS = [
    ("time_to_first_token_seconds", "first_token", "From arrival to the first token."),
    ("e2e_request_latency_seconds", "total", "From arrival to the end."),
    ("request_queue_time_seconds", "queue", "Time waiting for room."),
    ("request_prefill_time_seconds", "prefill", "Time in steps before the first token."),
    ("request_decode_time_seconds", "decode", "Time in steps after the first token."),
]
# Shown from the start, since a rate misses the first event of a new series.
_MEASURED_CAUSES = sorted(CAUSES.keys() - ONLY_IN_COMPARISONS)
_USUAL_CODES = "400", "401", "404", "429"
_USUAL_REASONS = (
    "invalid_request",
    "invalid_api_key",
    "model_not_found",
    "context_length_exceeded",
    "queue_full",
    "unavailable",
)


class FrontRecords(RecentRecords):
    """The requests that no replica recorded: refused by the front, or lost with their replica."""

    def __init__(self) -> None:
        super().__init__()
        self._counts = defaultdict(WorkloadCounts, {"": WorkloadCounts()})

    def add(self, record: Record) -> None:
        super().add(record)
        self._counts[record.workload].add(record)

    def collect(self) -> Iterator[Metric]:
        return _outcomes(self._counts)

    def metrics(self) -> bytes:
        return generate_latest(self)


class Metrics:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        observer, load = self._observer, self._observer.load
        counts = observer.counts.workloads
        # Workloads that a reload has removed go on counting their last requests.
        named = {name: counts[name] for name in sorted({*load.workloads, *counts} - {""})}
        yield from _by_workload(named)
        yield from _attainment(named, observer.service.access.workloads)
        yield from _outcomes(named | {"": counts[""]})
        yield from self._state(load)
        yield from _by_model(observer)
        yield from _vllm(observer)

    def _state(self, load: Load) -> Iterator[Metric]:
        for name in ("running", "waiting"):
            gauge = Gauge(f"depthbatch_requests_{name}", f"Sequences {name}.", labels=["workload"])
            for workload, queue in load.workloads.items():
                gauge.add_metric([workload], getattr(queue, name))
            yield gauge
        yield Gauge("depthbatch_cache_bytes", "The most that the cache may hold.", load.cache_bytes)
        yield Gauge("depthbatch_cache_used_bytes", "Held by requests.", load.cache_used_bytes)
        resident = load.cache_resident_bytes
        yield Gauge("depthbatch_cache_resident_bytes", "In memory, with prefixes.", resident)
        yield Counter("depthbatch_engine_busy_seconds", "Time in steps.", load.busy_seconds)
        idle = self._observer.throughput.idle_share()
        yield Gauge("depthbatch_engine_idle_ratio", "Share of the last 10 s with no step.", idle)
        dropped = Counter("depthbatch_log_dropped_records", "Not written.", labels=["to"])
        for writer in self._observer.journal.writers:
            dropped.add_metric([writer.name], writer.dropped)
        yield dropped


def key_metrics(accounts: Accounts, viewer: Caller) -> bytes:
    """Of the keys that the viewer may see. A server with no keys has none."""
    named = {key.name: account for key, account in accounts.seen_by(viewer).items() if key.name}
    return generate_latest(SimpleNamespace(collect=lambda: _by_key(named))) if named else b""


def _by_key(accounts: Mapping[str, Account]) -> Iterator[Metric]:
    ended = Counter("depthbatch_key_requests", "Requests that ended.", labels=["key", "status"])
    opened = Gauge("depthbatch_key_requests_open", "Requests not yet ended.", labels=["key"])
    for key, account in accounts.items():
        opened.add_metric([key], len(account.limiter.open))
        for status in get_args(Status):
            ended.add_metric([key, status], account.statuses[status])
    yield from (ended, opened)
    for name, source, help in _KEY_COUNTERS:
        counter = Counter(f"depthbatch_key_{name}", help, labels=["key"])
        for key, account in accounts.items():
            counter.add_metric([key], getattr(account, source))
        yield counter


def _by_model(observer: Observer) -> Iterator[Metric]:
    ended = Counter("depthbatch_model_requests", "Requests that ended.", labels=["model", "status"])
    total = Histogram("depthbatch_model_request_duration_seconds", "To the end.", labels=["model"])
    metrics = [
        kind(f"depthbatch_model_{name}", help, labels=["model"]) for kind, name, help in _OF_MODELS
    ]
    for model in observer.service.models.all:
        counts, load = observer.counts.models[model.name], observer.load.of_model(model.index)
        values = load.running, load.waiting, load.busy_seconds, counts.prompts, counts.prompt_tokens
        for metric, value in zip(metrics, values, strict=True):
            metric.add_metric([model.name], value)
        for status in get_args(Status):
            ended.add_metric([model.name, status], counts.statuses[status])
        _add(total, [model.name], counts.total)
    yield from (ended, total, *metrics)


def _vllm(observer: Observer) -> Iterator[Metric]:
    """Of one model and all workloads, since some routers keep one series a name."""
    load, counts, service = observer.load, observer.counts, observer.service
    model = service.models.usual()
    own, own_load = counts.models[model.name], load.of_model(model.index)
    labels, values = ["model_name", "engine"], [model.name, "0"]
    prompt_tokens = counts.prompt_tokens if model.task == "generate" else own.prompt_tokens
    used = load.cache_used_bytes / max(1, load.cache_bytes)
    read, cached = own.prompt_tokens, own.cached_tokens
    queries = counts.cache_queries if service.engine_options.prefix_caching else 0
    for kind, name, help, value in [
        (Gauge, "num_requests_running", "Sequences running.", own_load.running),
        (Gauge, "num_requests_waiting", "Sequences waiting.", own_load.waiting),
        (Gauge, "kv_cache_usage_perc", "Cache held by requests, from 0 to 1.", used),
        (Counter, "prompt_tokens", "Prompt tokens, cached ones too.", prompt_tokens),
        (Counter, "generation_tokens", "Tokens made.", counts.total("output_tokens")),
        (Counter, "num_preemptions", "Sequences preempted.", counts.total("preemptions")),
        (Counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", queries),
        (Counter, "prefix_cache_hits", "Prompt tokens found in the cache.", counts.cache_hits),
        # The names of older releases of vLLM.
        (Gauge, "gpu_cache_usage_perc", "Cache held by requests, from 0 to 1.", used),
        (Counter, "gpu_prefix_cache_queries", "Prompt tokens read.", read),
        (Counter, "gpu_prefix_cache_hits", "Prompt tokens that were cached.", cached),
        (Gauge, "gpu_prefix_cache_hit_rate", "Hits over queries.", cached / max(1, read)),
    ]:
        metric = kind(f"vllm:{name}", help, labels=labels)
        metric.add_metric(values, value)
        yield metric
    ended = Counter("vllm:request_success", "Sequences ended.", labels=[*labels, "finished_reason"])
    for reason in ("stop", "length", "abort", "error"):
        ended.add_metric([*values, reason], counts.finish_reasons[reason])
    info = Gauge("vllm:cache_config_info", "Its size.", labels=["block_size", "num_gpu_blocks"])
    info.add_metric([str(BLOCK_TOKENS), str(load.cache_tokens // BLOCK_TOKENS)], 1)
    gaps = Histogram("vllm:inter_token_latency_seconds", "Time between outputs.", labels=labels)
    _add(gaps, values, counts.inter_token)
    yield from (ended, info, gaps)
    for name, source, help in _VLLM_HISTOGRAMS:
        histogram = Histogram(f"vllm:{name}", help, labels=labels)
        _add(histogram, values, getattr(own, source))
        yield histogram


def _by_workload(counts: Mapping[str, WorkloadCounts]) -> Iterator[Metric]:
    for name, source, help in _HISTOGRAMS:
        histogram = Histogram(f"depthbatch_{name}", help, labels=["workload"])
        for workload, each in counts.items():
            _add(histogram, [workload], getattr(each, source))
        yield histogram
    for name, source, help in _COUNTERS:
        counter = Counter(f"depthbatch_{name}", help, labels=["workload"])
        for workload, each in counts.items():
            counter.add_metric([workload], getattr(each, source))
        yield counter
    causes = Counter("depthbatch_cause_seconds", "Requests' time.", labels=["workload", "cause"])
    for workload, each in counts.items():
        for cause in _MEASURED_CAUSES:
            causes.add_metric([workload, cause], each.causes[cause])
    yield causes


def _attainment(counts: Mapping[str, WorkloadCounts], workloads: Workloads) -> Iterator[Metric]:
    labels = ["workload", "target"]
    met = Counter("depthbatch_target_met", "Requests that met a latency target.", labels=labels)
    missed = Counter("depthbatch_target_missed", "Those that missed it.", labels=[*labels, "cause"])
    for name, each in counts.items():
        for target in TARGETS:
            if getattr(workloads.get(name), f"target_{target}_ms", None):
                met.add_metric([name, target], each.targets.met[target])
                for cause in _MEASURED_CAUSES:
                    missed.add_metric([name, target, cause], each.targets.missed[target, cause])
    yield from (met, missed)


def _outcomes(counts: Mapping[str, WorkloadCounts]) -> Iterator[Metric]:
    for name, source, help, label, usual in [
        ("requests", "statuses", "Requests that ended.", "status", get_args(Status)),
        ("refusals", "refusals", "Requests refused.", "code", _USUAL_CODES),
        ("errors", "errors", "Requests that did not end ok.", "reason", _USUAL_REASONS),
    ]:
        counter = Counter(f"depthbatch_{name}", help, labels=["workload", label])
        for workload, each in counts.items():
            for value, count in (dict.fromkeys(usual, 0) | getattr(each, source)).items():
                counter.add_metric([workload, value], count)
        yield counter


def _add(histogram: Histogram, labels: Sequence[str], buckets: Buckets) -> None:
    edges = [*(str(float(bound)) for bound in buckets.bounds), "+Inf"]
    below = accumulate(buckets.counts)
    histogram.add_metric(labels, list(zip(edges, below, strict=True)), buckets.total)
