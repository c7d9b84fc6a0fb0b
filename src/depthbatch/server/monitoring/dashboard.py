"""The live page, and the data that it asks for once a second."""

import base64
import hashlib
import heapq
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from statistics import fmean

from depthbatch.frontend.intake import Intake
from depthbatch.observe.attainment import Tally
from depthbatch.observe.explanations import Json, explain_one, percentiles
from depthbatch.observe.record import Record
from depthbatch.server.monitoring.observer import Observer

_SCRIPTS = "common.js", "charts.js", "requests.js", "keys.js", "prompt.js", "main.js"
_RECENT_SECONDS = 300
_SLOWEST = 10


def build_page() -> tuple[str, dict[str, str]]:
    """The HTML and its headers. It is one response, since no other may be fetched without a key."""
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    html = _asset("page.html").replace("</style>", f"{style}</style>")
    html = html.replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none';"
        " frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {"content-security-policy": policy}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def page_data(observer: Observer, records: Sequence[Record], slowest_of: str) -> Json:
    """Every key may see the engine's load. `records` are those that this one may see."""
    load, service, oldest = observer.load, observer.service, time.time() - _RECENT_SECONDS
    recent = [record for record in records if record.time + record.total_ms / 1000 > oldest]
    listed = [record for record in recent if slowest_of in ("", record.workload)]
    prompt_tokens = sum(record.prompt_tokens for record in recent if record.completion_tokens)
    cached_tokens = sum(record.cached_tokens for record in recent if record.completion_tokens)
    model, options = service.models.usual(), service.engine_options
    info = model.intake.info if isinstance(model.intake, Intake) else None
    return {
        "started": observer.started,
        "model": model.name,
        "policy": options.policy,
        "seats": options.max_num_seqs,
        "max_depth": info.max_depth if info else 1,
        "can_exit_early": bool(info and info.exit_criteria),
        "special_tokens": list(model.tokenizer.special),
        "failure": service.dispatcher.engine.failure,
        "running": load.running,
        "waiting": load.waiting,
        "throughput": observer.throughput.history(),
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
            {"name": name, "running": queue.running, "waiting": queue.waiting}
            | _figures([record for record in recent if record.workload == name])
            for name, queue in load.workloads.items()
        ],
        "models": [
            {"name": each.name, "task": each.task}
            | {key: getattr(load.of_model(each.index), key) for key in ("running", "waiting")}
            | _figures([record for record in recent if record.model == each.name])
            for each in service.models.all
        ],
        "errors": _errors(recent),
        "slowest": [
            explain_one(record) for record in heapq.nlargest(_SLOWEST, listed, lambda r: r.total_ms)
        ],
    }


def _errors(records: Sequence[Record]) -> list[Json]:
    """By reason, the most frequent first, each with its latest request."""
    groups = defaultdict(list)
    for record in records:
        if record.status != "ok":
            groups[record.error_reason].append(record)
    return [
        {"reason": reason, "count": len(group), "latest": explain_one(max(group, key=_arrival))}
        for reason, group in sorted(groups.items(), key=lambda pair: -len(pair[1]))
    ]


def _arrival(record: Record) -> float:
    return record.time


def _figures(records: Sequence[Record]) -> Json:
    ok = [
        (record, record.timings) for record in records if record.timings and record.status == "ok"
    ]
    depths = [timings.mean_depth for record, timings in ok if record.choices]
    return {
        "ended": len(records),
        "not_ok": len(records) - len(ok),
        "wait_ms": percentiles(timings.window_ms + timings.queue_ms for _, timings in ok),
        "ttft_ms": percentiles(timings.ttft_ms for record, timings in ok if record.choices),
        "token_ms": percentiles(
            (timings.total_ms - timings.ttft_ms) / (record.completion_tokens / record.choices - 1)
            for record, timings in ok
            if record.completion_tokens > record.choices
        ),
        "total_ms": percentiles(record.total_ms for record, _ in ok),
        "targets": Tally(records).summary(),
        "mean_depth": fmean(depths) if depths else None,
    }
