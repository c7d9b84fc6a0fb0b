"""The Prometheus metrics. No label takes its value from a request."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric

from depthbatch.cache.prefixes import BLOCK_TOKENS
from depthbatch.engine.messages import Load
from depthbatch.server.observe.counts import Tally, WorkloadCounts
from depthbatch.server.observe.observer import Observer
from depthbatch.timeline.causes import CAUSES, ONLY_IN_COMPARISONS
from depthbatch.timeline.record import Status

# A name, what it reads in `WorkloadCounts`, and its help.
_HISTOGRAMS = [
    ("window_wait_seconds", "window", "Time that a request was held for company."),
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
    ("preemptions", "preemptions", "Times that a request lost its place."),
    ("drafts_made", "drafts_made", "Tokens drafted by speculation."),
    ("drafts_kept", "drafts_kept", "Drafts that were confirmed."),
]
_VLLM_HISTOGRAMS = [
    ("time_to_first_token_seconds", "first_token", "From arrival to the first token."),
    ("e2e_request_latency_seconds", "total", "From arrival to the end."),
    ("request_queue_time_seconds", "queue", "Time waiting for room."),
    ("request_prefill_time_seconds", "prefill", "Time in steps before the first token."),
    ("request_decode_time_seconds", "decode", "Time in steps after the first token."),
]
_USUAL_REFUSALS = 400, 429  # shown from the start, since a rate misses a new series' first event


class Metrics:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._model = observer, observer.service.model_name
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
        yield from _outcomes(named | {"": counts[""]})
        yield from self._state(load)
        yield from self._for_routers(load, list(named.values()))

    def _state(self, load: Load) -> Iterator[Metric]:
        for name in ("running", "waiting"):
            gauge = Gauge(f"depthbatch_requests_{name}", f"Sequences {name}.", labels=["workload"])
            for workload, lane in load.workloads.items():
                gauge.add_metric([workload], getattr(lane, name))
            yield gauge
        yield Gauge("depthbatch_cache_bytes", "The most that the cache may hold.", load.cache_bytes)
        yield Gauge("depthbatch_cache_used_bytes", "Held by requests.", load.cache_used_bytes)
        resident = load.cache_resident_bytes
        yield Gauge("depthbatch_cache_resident_bytes", "In memory, with prefixes.", resident)
        yield Counter("depthbatch_engine_busy_seconds", "Time in steps.", load.busy_seconds)
        idle = self._observer.pulse.idle_share()
        yield Gauge("depthbatch_engine_idle_ratio", "Share of the last 10 s with no step.", idle)
        dropped = Counter("depthbatch_log_dropped_records", "Not written.", labels=["to"])
        for outlet in self._observer.journal.outlets:
            dropped.add_metric([outlet.name], outlet.dropped)
        yield dropped

    def _for_routers(self, load: Load, counts: Sequence[WorkloadCounts]) -> Iterator[Metric]:
        """One series a name, since some routers keep only the last."""
        used = load.cache_used_bytes / max(1, load.cache_bytes)
        queries, hits = map(self._observer.counts.total, ("prompt_tokens", "cached_tokens"))
        for kind, name, help, value in [
            (Gauge, "num_requests_running", "Sequences running.", load.running),
            (Gauge, "num_requests_waiting", "Sequences waiting.", load.waiting),
            (Gauge, "kv_cache_usage_perc", "Cache held by requests, from 0 to 1.", used),
            (Gauge, "gpu_cache_usage_perc", "Cache held by requests, from 0 to 1.", used),
            (Counter, "gpu_prefix_cache_queries", "Prompt tokens read.", queries),
            (Counter, "gpu_prefix_cache_hits", "Prompt tokens that were cached.", hits),
            (Gauge, "gpu_prefix_cache_hit_rate", "Hits over queries.", hits / max(1, queries)),
        ]:
            metric = kind(f"vllm:{name}", help, labels=["model_name"])
            metric.add_metric([self._model], value)
            yield metric
        info = Gauge("vllm:cache_config_info", "Its size.", labels=["block_size", "num_gpu_blocks"])
        info.add_metric([str(BLOCK_TOKENS), str(load.cache_tokens // BLOCK_TOKENS)], 1)
        yield info
        for name, source, help in _VLLM_HISTOGRAMS:
            histogram = Histogram(f"vllm:{name}", help, labels=["model_name"])
            _add(histogram, self._model, [getattr(each, source) for each in counts])
            yield histogram


def _by_workload(counts: Mapping[str, WorkloadCounts]) -> Iterator[Metric]:
    for name, source, help in _HISTOGRAMS:
        histogram = Histogram(f"depthbatch_{name}", help, labels=["workload"])
        for workload, each in counts.items():
            _add(histogram, workload, [getattr(each, source)])
        yield histogram
    for name, source, help in _COUNTERS:
        counter = Counter(f"depthbatch_{name}", help, labels=["workload"])
        for workload, each in counts.items():
            counter.add_metric([workload], getattr(each, source))
        yield counter
    causes = Counter("depthbatch_cause_seconds", "Requests' time.", labels=["workload", "cause"])
    for workload, each in counts.items():
        for cause in sorted(CAUSES.keys() - ONLY_IN_COMPARISONS):
            causes.add_metric([workload, cause], each.causes[cause])
    yield causes


def _outcomes(counts: Mapping[str, WorkloadCounts]) -> Iterator[Metric]:
    ended = Counter("depthbatch_requests", "Requests that ended.", labels=["workload", "status"])
    refused = Counter("depthbatch_refusals", "Requests refused.", labels=["workload", "code"])
    for workload, each in counts.items():
        for status in get_args(Status):
            ended.add_metric([workload, status], each.statuses[status])
        for code in {*_USUAL_REFUSALS, *each.refusals}:
            refused.add_metric([workload, str(code)], each.refusals[code])
    yield from (ended, refused)


def _add(histogram: Histogram, label: str, tallies: Sequence[Tally]) -> None:
    edges = [*(str(float(bound)) for bound in tallies[0].bounds), "+Inf"]
    below = accumulate(map(sum, zip(*(tally.counts for tally in tallies), strict=True)))
    total = sum(tally.total for tally in tallies)
    histogram.add_metric([label], list(zip(edges, below, strict=True)), total)
