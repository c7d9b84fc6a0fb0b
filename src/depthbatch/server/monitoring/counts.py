"""The running totals behind the metrics. Every token adds to them, so they are plain numbers."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from depthbatch.core.protocol import Output
from depthbatch.frontend.choice import Choice
from depthbatch.observe.attainment import Tally
from depthbatch.observe.record import Record

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600
_GAPS = 0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5, 10
_VLLM_GAPS = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10
_VLLM_LONG_GAPS = 20, 40, 80
_DEPTHS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_BATCH_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512


class Buckets:
    """A histogram without the client library's locks: only the event loop touches it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class WorkloadCounts:
    def __init__(self) -> None:
        self.window, self.queue, self.prefill, self.decode = (Buckets(_SECONDS) for _ in range(4))
        self.processing, self.first_token, self.total = (Buckets(_SECONDS) for _ in range(3))
        self.batch_size, self.gaps, self.depths = map(Buckets, (_BATCH_SIZES, _GAPS, _DEPTHS))
        self.statuses, self.errors, self.refusals = Counter[str](), Counter[str](), Counter[str]()
        self.causes: defaultdict[str, float] = defaultdict(float)
        self.prompts = self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self.drafts_made = self.drafts_kept = 0
        self.targets = Tally()

    @property
    def output_tokens(self) -> int:
        return sum(self.depths.counts)

    def add(self, record: Record) -> None:
        self.statuses[record.status] += 1
        self.targets.add(record)
        if record.status != "ok":
            self.errors[record.error_reason] += 1
        if record.status == "refused":
            self.refusals[str(record.http_status)] += 1
        if (timings := record.timings) is None:
            return
        for name, ms in record.causes.items():
            self.causes[name] += ms / 1000
        self.window.add(timings.window_ms / 1000)
        self.queue.add(timings.queue_ms / 1000)
        self.total.add(record.total_ms / 1000)
        self.drafts_made += timings.drafts.made
        self.drafts_kept += timings.drafts.kept
        # One that gave nothing would count as a quick one.
        if record.completion_tokens or (record.is_encoding and record.status == "ok"):
            self.prefill.add(timings.prefill_ms / 1000)
            self.decode.add(timings.decode_ms / 1000)
            self.processing.add((timings.prefill_ms + timings.decode_ms) / 1000)
            self.batch_size.add(timings.batch_size.mean)
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
            self.prompts += record.prompts
        if record.completion_tokens:
            self.first_token.add(timings.ttft_ms / 1000)


class Counts:
    def __init__(self) -> None:
        self.workloads: defaultdict[str, WorkloadCounts] = defaultdict(WorkloadCounts)
        self.models: defaultdict[str, WorkloadCounts] = defaultdict(WorkloadCounts)  # of records
        # For vLLM's metrics, which count each choice as a request with a prompt of its own.
        self.prompt_tokens = self.cache_queries = self.cache_hits = 0
        self.finish_reasons = Counter[str]()
        self.inter_token = Buckets(_VLLM_GAPS + _VLLM_LONG_GAPS)
        self._last_token_at: dict[int, float] = {}

    def total(self, name: str) -> int:
        return sum(getattr(each, name) for each in self.workloads.values())

    def add_step(self, output: Output, choices: Mapping[int, Choice]) -> None:
        now = time.monotonic()
        for request, depth in zip(output.request_ids.tolist(), output.depths.tolist(), strict=True):
            if choice := choices.get(request):
                counts = self.workloads[choice.request.workload]
                counts.depths.add(depth)
                if before := self._last_token_at.get(request):
                    counts.gaps.add(now - before)
                    if before != now:  # vLLM counts one gap for all the tokens of a step
                        self.inter_token.add(now - before)
                else:
                    self.prompt_tokens += len(choice.request.prompt)
                self._last_token_at[request] = now
        for finished in output.finished:
            if choice := choices.get(finished.id):
                reason = "abort" if finished.reason == "timeout" else finished.reason
                self.finish_reasons["stop" if choice.stopped else reason] += 1
                self.workloads[choice.request.workload].preemptions += finished.timings.preemptions
                if finished.timings.batch_size.max:  # it left the queue
                    self.cache_queries += len(choice.request.prompt)
                    self.cache_hits += finished.cached_tokens

    def forget(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            self._last_token_at.pop(choice.request.id, None)
