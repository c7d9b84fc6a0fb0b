"""The geometry of the page's pictures. The template turns it into SVG, and escapes all text."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from depthbatch.bench.figures import look_up
from depthbatch.bench.report import Report
from depthbatch.bench.tables import LATENCIES, number

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
DASHES = {"p50": "", "p90": "7 4", "p99": "2 4"}
TIMELINE_ROWS = 400
TIMELINES = 24
STALL = 5  # times a request's median gap


@dataclass
class Axis:
    """Maps values to pixels from `start` to `end`, with round ticks at both ends."""

    title: str
    start: float
    end: float
    ticks: list[float]
    log: bool = False

    @classmethod
    def over(cls, title: str, values: list[float], start: float, end: float, log: bool) -> "Axis":
        low, high = min(values), max(values) or 1
        if log and low > 0 and high / low > 30:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            return cls(f"{title}, log scale", start, end, [10.0**power for power in powers], True)
        return cls.between(title, 0, high, start, end)

    @classmethod
    def between(cls, title: str, low: float, high: float, start: float, end: float) -> "Axis":
        high = high if high > low else low + 1
        unit = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= 6.001)
        counts = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls(title, start, end, [step * count for count in counts])

    def __call__(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start + (scale(value) - low) / (high - low) * (self.end - self.start), 1)


def series(report: Report) -> list[dict[str, Any]]:
    """A line's worth of rows for each target and stream."""
    found: dict[str, list[Any]] = {}
    loads = {load["name"]: load for load in report["loads"]}
    for target in report["targets"]:
        for row in (row for row in report["summary"] if row["target"] == target["name"]):
            for stream, figures in row["streams"].items():
                names = [row["target"]] * (len(report["targets"]) > 1 or len(row["streams"]) == 1)
                names += [stream] * (len(row["streams"]) > 1)
                point = {"load": loads[row["load"]], "figures": figures, "all": row["all"]}
                found.setdefault(": ".join(names), []).append(point)
    return [
        {"name": name, "colour": COLOURS[index % len(COLOURS)], "rows": rows}
        for index, (name, rows) in enumerate(found.items())
    ]


def against_throughput(report: Report) -> list[dict[str, Any]]:
    x = ("all", "output_tokens_per_s")
    return list(_charts(report, "Output tokens a second, in all", x, ("p50", "p99")))


def against_load(report: Report) -> list[dict[str, Any]]:
    loads = report["loads"]
    if loads[0]["rate"] and (len(loads) == 1 or loads[0]["rate"] != loads[-1]["rate"]):
        return list(_charts(report, "Requests offered a second", ("load", "rate"), tuple(DASHES)))
    return list(_charts(report, "Requests at once", ("load", "width"), tuple(DASHES)))


def _charts(
    report: Report, x_title: str, x_path: tuple[str, str], ranks: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    for latency, title in LATENCIES.items():
        lines: list[dict[str, Any]] = [
            {"series": each, "rank": rank, "dash": DASHES[rank], "points": points}
            for each in series(report)
            for rank in ranks
            if (points := list(_points(each["rows"], x_path, latency, rank)))
        ]
        if points := [point for line in lines for point in line["points"]]:
            x = Axis.over(x_title, [point["x"] for point in points], 64, 500, log=True)
            y = Axis.over("ms", [point["y"] for point in points], 232, 12, log=True)
            yield {"title": title, "x": x, "y": y, "lines": lines}


def _points(
    rows: list[Report], x_path: tuple[str, str], latency: str, rank: str
) -> Iterator[dict[str, Any]]:
    for row in sorted(rows, key=lambda row: (row["load"]["rate"] or 0, row["load"]["width"] or 0)):
        x, spread = look_up(row, x_path), row["figures"][latency]
        if x is not None and spread:
            few = rank in spread["too_few"]
            yield {"x": x, "y": spread[rank], "few": few, "load": row["load"]["name"]}


def timelines(report: Report) -> Iterator[dict[str, Any]]:
    """A bar for each request of the first run of each target and load."""
    firsts = {(run["load"], run["target"]): run for run in reversed(report["runs"])}
    for row in report["summary"][-TIMELINES:]:
        requests = firsts[row["load"], row["target"]]["requests"]
        # Runs of one load share an axis, so that they can be compared by eye.
        rivals = [run for run in firsts.values() if run["load"] == row["load"]]
        end = max(request["ended_s"] for run in rivals for request in run["requests"])
        # Too many to draw: thin each stream evenly, but keep the faults and the slowest.
        shown = []
        for stream in row["streams"]:
            own = [request for request in requests if request["stream"] == stream]
            slowest = sorted(own, key=lambda request: -(request["e2e_ms"] or 0))[:10]
            faults = [request for request in own if request["error"]][:50]
            every = math.ceil(len(own) * len(row["streams"]) / TIMELINE_ROWS) or 1
            kept = {id(request) for request in own[::every] + slowest + faults}
            shown += [request for request in own if id(request) in kept]
        pitch = min(max(360 / len(shown), 1.5), 10)
        colours = dict(zip(row["streams"], COLOURS * len(row["streams"]), strict=False))
        yield {
            "title": ", ".join(filter(None, (row["target"], row["load"]))),
            "x": Axis.over("Seconds", [0, end], 16, 1040, log=False),
            "pitch": pitch,
            "height": pitch * len(shown),
            "colours": colours,
            "bars": [_bar(request) for request in shown],
            "total": len(requests),
        }


def _bar(request: Report) -> dict[str, Any]:
    chunks = request["chunks_s"]
    gaps = sorted(itertools.pairwise(chunks), key=lambda gap: gap[1] - gap[0])
    usual = gaps[len(gaps) // 2][1] - gaps[len(gaps) // 2][0] if gaps else 0
    outcome = request["error"] or request["status"]
    if request["status"] == "ok":
        outcome = f"TTFT {number(request['ttft_ms'])} ms, {number(request['e2e_ms'])} ms in all"
    inputs = request["input_tokens"] or request["planned_input"] or "?"
    return request | {
        "first_s": chunks[0] if chunks else request["ended_s"],
        "stalls": [(a, b) for a, b in gaps[-8:] if b - a > max(STALL * usual, 0.02)],
        "tip": f"{request['stream']}: {inputs} in, {request['output_tokens']} out; {outcome}",
    }
