"""What the live page shows."""

import heapq
import time
from collections.abc import Sequence
from statistics import fmean

from depthbatch.server.observe.observer import Observer
from depthbatch.timeline.explanations import Json, explain_one, percentiles
from depthbatch.timeline.record import Record

_RECENT_SECONDS = 300
_SLOWEST = 10


def board(observer: Observer, key: str, slowest_of: str) -> Json:
    """The engine's load is everyone's. Requests are those that `key` may see."""
    load, oldest = observer.load, time.time() - _RECENT_SECONDS
    recent = [r for r in observer.journal.recent(key) if r.time + r.total_ms / 1000 > oldest]
    listed = [record for record in recent if record.timings and slowest_of in ("", record.workload)]
    prompt_tokens = sum(record.prompt_tokens for record in recent if record.completion_tokens)
    cached_tokens = sum(record.cached_tokens for record in recent if record.completion_tokens)
    service = observer.service
    info, options = service.intake.info, service.engine_options
    return {
        "model": service.model_name,
        "policy": options.policy,
        "places": options.max_num_seqs,
        "max_depth": info.max_depth,
        "can_exit_early": bool(info.exit_criteria),
        "failure": service.hub.engine.failure,
        "running": load.running,
        "waiting": load.waiting,
        "pulse": observer.pulse.history(),
        "cache": {
            "bytes": load.cache_bytes,
            "used_bytes": load.cache_used_bytes,
            "resident_bytes": load.cache_resident_bytes,
            "hit_share": cached_tokens / prompt_tokens if prompt_tokens else None,
        },
        "batch": observer.steps.grid(list(load.workloads)),
        "recent": len(recent),
        "recent_seconds": _RECENT_SECONDS,
        "workloads": [
            {"name": name, "running": lane.running, "waiting": lane.waiting}
            | _figures([record for record in recent if record.workload == name])
            for name, lane in load.workloads.items()
        ],
        "slowest": [
            explain_one(record) for record in heapq.nlargest(_SLOWEST, listed, lambda r: r.total_ms)
        ],
    }


def _figures(records: Sequence[Record]) -> Json:
    ok = [
        (record, record.timings) for record in records if record.timings and record.status == "ok"
    ]
    return {
        "ended": len(records),
        "not_ok": len(records) - len(ok),
        "wait_ms": percentiles(timings.window_ms + timings.queue_ms for _, timings in ok),
        "ttft_ms": percentiles(timings.ttft_ms for _, timings in ok),
        "token_ms": percentiles(
            (timings.total_ms - timings.ttft_ms) / (record.completion_tokens / record.choices - 1)
            for record, timings in ok
            if record.completion_tokens > record.choices
        ),
        "total_ms": percentiles(record.total_ms for record, _ in ok),
        "mean_depth": fmean(timings.mean_depth for _, timings in ok) if ok else None,
    }
