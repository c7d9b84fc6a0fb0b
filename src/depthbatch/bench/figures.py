"""Records become figures. Every latency counts from the time a request was scheduled."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from depthbatch.bench.schedule import Record

Figures = dict[str, Any]

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}
STATUSES = ("ok", "refused", "failed", "cancelled")
# What a server may report of a request, and where in its `timings`.
SERVER_FIGURES = {
    "queue_ms": ("queue_ms",),
    "window_ms": ("window_ms",),
    "batch_size": ("batch_size", "mean"),
    "mean_depth": ("mean_depth",),
    "drafts": ("drafts", "made"),
}


def distribution(values: ArrayLike) -> Figures | None:
    """Nearest-rank percentiles. One is in `too_few` if no sample can lie beyond it."""
    ordered = np.sort(np.asarray(values, dtype=float))
    if not (count := len(ordered)):
        return None
    ranks = {name: math.ceil(count * percent / 100) for name, percent in PERCENTILES.items()}
    return {
        "count": count,
        "mean": float(ordered.mean()),
        **{name: float(ordered[rank - 1]) for name, rank in ranks.items()},
        "max": float(ordered[-1]),
        "too_few": [name for name, rank in ranks.items() if rank == count],
    }


def latencies_ms(record: Record) -> dict[str, float]:
    """A request's latencies by the names that `--slo` uses; `gap` is its longest."""
    times = record.arrivals or [record.ended]
    seconds = {"ttft": times[0] - record.scheduled, "e2e": record.ended - record.scheduled}
    if len(times) > 1 and record.tokens > 1:
        seconds["tpot"] = (times[-1] - times[0]) / (record.tokens - 1)
        seconds["gap"] = float(np.diff(times).max())
    return {name: value * 1000 for name, value in seconds.items()}


def met_targets(
    record: Record, limits: dict[str, float], measured: dict[str, float] | None = None
) -> bool | None:
    """None if there are no targets, or if we cancelled the request before it missed one."""
    measured = measured or latencies_ms(record)
    in_time = all(measured.get(name, 0) <= limit for name, limit in limits.items())
    if not limits or (in_time and record.status == "cancelled"):
        return None
    return in_time and record.status == "ok"


def summarise(
    runs: Sequence[list[Record]],
    limits: dict[str, dict[str, float]],
    width: int | None,
    price_per_hour: float | None,
) -> Figures:
    """The figures of some runs together. `limits` holds each stream's latency targets."""
    records = [record for run in runs for record in run]
    seconds = sum(max(r.ended for r in run) - min(r.scheduled for r in run) for run in runs if run)
    answered = [record for record in records if record.status == "ok"]
    # What we cut short was still work done; what failed was of no use to anyone.
    served = answered + [r for r in records if r.status == "cancelled" and r.arrivals]
    inputs = [r.planned_input if r.input_tokens is None else r.input_tokens for r in served]
    input_tokens = None if None in inputs else sum(count or 0 for count in inputs)
    output_tokens = sum(record.tokens for record in served)
    cached = [r.cached_tokens for r in served if r.cached_tokens is not None]
    measured = [latencies_ms(record) for record in answered]
    steady = [steady_decode(run, width) for run in runs] if width else []
    steady_seconds = sum(time for _, time in steady)
    statuses: Counter[str] = Counter(record.status for record in records)
    figures = {
        "requests": {"sent": len(records), **{status: statuses[status] for status in STATUSES}},
        "errors": dict(Counter(record.error for record in records if record.error).most_common()),
        "duration_s": seconds,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cached_tokens": sum(cached) if cached else None,
        "requests_per_s": _over(len(answered), seconds),
        "input_tokens_per_s": _over(input_tokens, seconds),
        "output_tokens_per_s": _over(output_tokens, seconds),
        "texts_per_s": _over(sum(record.texts for record in answered) or None, seconds),
        "steady_decode_s": steady_seconds,
        "steady_decode_tokens_per_s": _over(sum(count for count, _ in steady), steady_seconds),
        **{
            f"{name}_ms": distribution([each[name] for each in measured if name in each])
            for name in ("ttft", "tpot", "e2e")
        },
        "gap_ms": distribution(np.concatenate([[], *(np.diff(r.arrivals) for r in served)]) * 1000),
        "conversation_ms": distribution(
            [
                (record.ended - record.conversation_began) * 1000
                for record in answered
                if record.conversation_began is not None
            ]
        ),
        "send_lag_ms": distribution([(r.sent - r.scheduled) * 1000 for r in records]),
        **{name: distribution(_reported(answered, path)) for name, path in SERVER_FIGURES.items()},
        "goodput": None,
        "cost_per_million": None,
    }
    verdicts = {record: met_targets(record, limits[record.stream]) for record in records}
    if judged := [record for record in records if verdicts[record] is not None]:
        good = [record for record in judged if verdicts[record]]
        figures["goodput"] = {
            "share": len(good) / len(judged),
            "requests_per_s": _over(len(good), seconds),
            "output_tokens_per_s": _over(sum(record.tokens for record in good), seconds),
        }
    if price_per_hour is not None:
        cost = price_per_hour * seconds / 3600 * 1e6
        all_tokens = None if input_tokens is None else input_tokens + output_tokens
        figures["cost_per_million"] = {
            "output_tokens": _over(cost, output_tokens),
            "all_tokens": _over(cost, all_tokens),
        }
    return figures


def steady_decode(records: list[Record], width: int) -> tuple[float, float]:
    """The tokens made, and the seconds spent, while `width` requests were all decoding.

    A token is spread over the gap before it, so it matters not which side of an edge it lands.
    """
    decoding = [r for r in records if len(r.arrivals) > 1 and r.status != "failed"]
    if len(decoding) < width:
        return 0, 0
    edges = np.array([(r.arrivals[0], r.arrivals[-1]) for r in decoding]).ravel()
    order = np.argsort(edges, kind="stable")
    running = np.cumsum(np.tile([1, -1], len(decoding))[order])
    edges = edges[order]
    steady_so_far = np.concatenate([[0], np.cumsum(np.diff(edges) * (running[:-1] >= width))])
    tokens = 0.0
    for record in decoding:
        # Chunks that were read together share one gap.
        times, chunks = np.unique(record.arrivals, return_counts=True)
        inside = np.diff(np.interp(times, edges, steady_so_far)) / np.diff(times)
        tokens += inside @ chunks[1:] * (record.tokens - 1) / (len(record.arrivals) - 1)
    return float(tokens), float(steady_so_far[-1])


def look_up(figures: Any, path: Sequence[str]) -> float | None:
    """The number at `path` in nested tables, if there is one."""
    for key in path:
        figures = figures.get(key) if isinstance(figures, dict) else None
    return figures if isinstance(figures, int | float) and abs(figures) < 1e100 else None


def _reported(records: list[Record], path: Sequence[str]) -> list[float]:
    return [value for r in records if (value := look_up(r.timings, path)) is not None]


def _over(amount: float | None, total: float | None) -> float | None:
    return amount / total if amount is not None and total else None
