"""The report as tables of text, for the terminal and the page alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from depthbatch.bench.figures import PERCENTILES, Figures, look_up
from depthbatch.bench.notes import SIMULATED
from depthbatch.bench.report import Report

TOO_FEW = "* Too few samples for this percentile: p90 needs 10, and p99 needs 100."
ERRORS_SHOWN = 5
RATES = {
    "Requests/s": "requests_per_s",
    "Texts/s": "texts_per_s",
    "Tokens in/s": "input_tokens_per_s",
    "Tokens out/s": "output_tokens_per_s",
    "Steady decode/s": "steady_decode_tokens_per_s",
    "Goodput req/s": "goodput.requests_per_s",
    "Cost/M out": "cost_per_million.output_tokens",
    "Cost/M all": "cost_per_million.all_tokens",
}
LATENCIES = {
    "ttft_ms": "TTFT",
    "tpot_ms": "Per token",
    "gap_ms": "Gap",
    "e2e_ms": "End to end",
    "conversation_ms": "Conversation",
}
REPORTED = {
    "queue_ms": "Queue wait",
    "window_ms": "Window wait",
    "batch_size": "Batch size",
    "mean_depth": "Mean depth",
}


@dataclass
class Table:
    title: str
    labels: list[str]  # the columns that hold words; the rest hold numbers
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        names = dict.fromkeys([*self.labels, *(name for row in self.rows for name in row)])
        return [name for name in names if any(row.get(name) for row in self.rows)]

    def cells(self) -> Iterator[list[str]]:
        """The rows, without the leading labels that repeat the row above."""
        columns, above = self.columns, dict[str, str]()
        for row in self.rows:
            cells = [row.get(name, "") for name in columns]
            for place, name in enumerate(columns):
                if name not in self.labels or row.get(name) != above.get(name):
                    break
                cells[place] = ""
            above = row
            yield cells

    @property
    def footnote(self) -> str:
        cells = (cell for row in self.rows for name, cell in row.items() if name not in self.labels)
        return TOO_FEW if any(cell.endswith("*") for cell in cells) else ""


def number(value: float | None) -> str:
    """Three significant digits at least, and no exponent."""
    if value is None:
        return ""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def result(report: Report) -> list[str]:
    """The answer to what was asked, in a line for each target and stream."""
    lines = []
    for target in report["targets"]:
        name = target["name"]
        rows = [row for row in report["summary"] if row["target"] == name]
        caveats = [remark for key, remark in SIMULATED.items() if target["settings"].get(key)]
        caveats += ["was cut short"] * (not report["complete"])
        who = name + f", which {' and '.join(caveats)}" * bool(caveats)
        if search := next((each for each in report["sweep"] if each["target"] == name), None):
            lines.append(f"{who}: {_highest_rate(report, search)}.")
        elif rows:
            best = max(rows, key=lambda row: row["all"][_main_rate(row["all"])] or 0)
            where = f", at its busiest ({best['load']})" * (len(report["loads"]) > 1)
            lines.append(f"{who}{where}: {_in_brief(best['all'], _versus(report, best))}.")
            if len(best["streams"]) > 1:
                lines += [f"  {key}: {_in_brief(each)}." for key, each in best["streams"].items()]
    return lines or ["Nothing was measured."]


def _highest_rate(report: Report, search: Report) -> str:
    if not search["highest_rate"]["median"]:
        return "met the latency targets at no rate that was tried"
    found_limit = all(each["failed"] for each in search["rounds"])
    rate = f"{'up to' if found_limit else 'at least'} {_range(search['highest_rate'])}"
    ratio = f", {_range(search['ratio'], '×')} {report['targets'][0]['name']}"
    return f"meets the latency targets at {rate} requests a second{ratio * bool(search['ratio'])}"


def _main_rate(figures: Figures) -> str:
    only_embeds = figures.get("texts_per_s") and not figures["output_tokens"]
    return "texts_per_s" if only_embeds else "output_tokens_per_s"


def _versus(report: Report, row: Report) -> str:
    for ratio in report["ratios"]:
        is_its = (ratio["target"], ratio["load"], ratio["stream"]) == (
            row["target"],
            row["load"],
            None,
        )
        if is_its and (spread := ratio["figures"].get(_main_rate(row["all"]))):
            return f", {_range(spread, '×')} {ratio['baseline']}"
    return ""


def _in_brief(figures: Figures, versus: str = "") -> str:
    parts = [f"{figures['requests']['ok']:,} of {figures['requests']['sent']:,} requests answered"]
    titles = {"ttft_ms": "first token in", "tpot_ms": "then one every"}
    if _main_rate(figures) == "texts_per_s":
        parts.insert(0, f"{number(figures['texts_per_s'])} texts a second{versus}")
        titles = {"e2e_ms": "each in"}
    elif figures["output_tokens"]:
        parts.insert(0, f"{number(figures['output_tokens_per_s'])} output tokens a second{versus}")
    for key, title in titles.items():
        if spread := figures[key]:
            parts.append(f"{title} {number(spread['p50'])} ms (median)")
    if figures["goodput"]:
        parts.append(f"{percent(figures['goodput']['share'])} met the latency targets")
    return "; ".join(parts)


def heading(report: Report) -> list[str]:
    rounds = report["settings"]["rounds"]
    engines = {row["target"]: row.get("engine") for row in report["summary"]}
    lines = []
    for target in report["targets"]:
        settings = target["settings"] | {f"body.{k}": v for k, v in target["body"].items()}
        words = [target["address"]]
        words += [f"{key}={_as_typed(value)}" for key, value in settings.items()]
        if engine := engines.get(target["name"]):
            words.append(f"in-process: {engine['description']}")
        name = f" {target['name']}" * (len(report["targets"]) > 1)
        lines.append(f"Target{name}: {', '.join(filter(None, words))}")
    for load in report["loads"][:1]:
        first = f" (at {load['name']})" * (len(report["loads"]) > 1)
        for stream in load["streams"]:
            slo = f"; targets {stream['slo']}" if stream["slo"] else ""
            lines.append(f"Stream {stream['name']}{first}: {stream['description']}{slo}")
    pooled = f"; {rounds} rounds, pooled" * (rounds > 1)
    return [*lines, f"Run from {processor(report)}{pooled}"]


def processor(report: Report) -> str:
    machine = report["machine"]
    return f"{machine['cpu']}, {machine['cores']} core{'s' * (machine['cores'] > 1)}"


def _as_typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def tables(report: Report) -> list[Table]:
    place = ["Load", "Target", "Stream"]
    rows = list(_rows(report))
    share = f"{report['settings']['attainment'] * 100:g}%"
    baseline = report["targets"][0]["name"]
    found = [
        Table("Requests", place, [label | _requests(figures) for label, figures in rows]),
        Table("Throughput", place, [label | _throughput(figures) for label, figures in rows]),
        Table(
            "Latency, in ms from the scheduled send",
            [*place, "Figure"],
            [label | row for label, figures in rows for row in _spreads(figures, LATENCIES)],
        ),
        Table(
            "As the server reports it (waits in ms)",
            [*place, "Figure"],
            [label | row for label, figures in rows for row in _spreads(figures, REPORTED)],
        ),
        Table("Share of the physical limit", [*place, "Steps"], list(_limits(report))),
        Table(f"Ratio to {baseline}: median (least–most)", [*place, "Figure"], _ratios(report)),
        Table(f"Steady decode with early exits, over {baseline}", place, list(_gains(report))),
        Table(f"Highest rate at which {share} meet the targets", place, _sweep(report)),
        Table("Errors", [*place, "Error"], list(_errors(report))),
    ]
    return [table for table in found if table.rows]


def _label(report: Report, row: Report) -> dict[str, str]:
    load, target = len(report["loads"]) > 1, len(report["targets"]) > 1
    return {"Load": row["load"] * load, "Target": row["target"] * target}


def _rows(report: Report) -> Iterator[tuple[dict[str, str], Figures]]:
    for row in report["summary"]:
        several = len(row["streams"]) > 1
        for name, figures in row["streams"].items() if several else ():
            yield _label(report, row) | {"Stream": name}, figures
        yield _label(report, row) | {"Stream": "(all)" * several}, row["all"]


def _requests(figures: Figures) -> dict[str, str]:
    counts, cached, inputs = figures["requests"], figures["cached_tokens"], figures["input_tokens"]
    return {
        **{name.title(): f"{counts[name]:,}" for name in ("sent", "ok", "refused", "failed")},
        "Cancelled": f"{counts['cancelled']:,}" * bool(counts["cancelled"]),
        "Met targets": percent(look_up(figures, ("goodput", "share"))),
        "Input cached": percent(cached / inputs if cached and inputs else None),
        "Seconds": number(figures["duration_s"]),
    }


def _throughput(figures: Figures) -> dict[str, str]:
    return {title: number(look_up(figures, path.split("."))) for title, path in RATES.items()}


def _spreads(figures: Figures, names: dict[str, str]) -> Iterator[dict[str, str]]:
    for name, title in names.items():
        spread = figures[name]
        if spread and spread["max"] > {"window_ms": 0, "mean_depth": 1}.get(name, -1):
            ranks = [*PERCENTILES, "max"]
            cells = {r: number(spread[r]) + "*" * (r in spread["too_few"]) for r in ranks}
            yield {"Figure": title, **cells, "Samples": f"{spread['count']:,}"}


def _limits(report: Report) -> Iterator[dict[str, str]]:
    for row in report["summary"]:
        for steps in ("all", "decode") if "engine" in row else ():
            if (work := row["engine"][steps])["seconds"]:
                yield _label(report, row) | {
                    "Steps": steps,
                    "Weights GB": number(work["weight_bytes_read"] / 1e9),
                    "Cache GB": number(work["cache_bytes_read"] / 1e9),
                    "Bandwidth GB/s": number(work["bandwidth_bytes_per_s"] / 1e9),
                    "Seconds": number(work["seconds"]),
                    "Share": percent(work["share_of_limit"]),
                }


def _range(spread: dict[str, Any] | None, unit: str = "") -> str:
    if not spread:
        return ""
    ends = f" ({number(spread['min'])}–{number(spread['max'])})" * (spread["rounds"] > 1)
    return f"{number(spread['median'])}{unit}{ends}{'*' * spread.get('too_few', False)}"


def _ratios(report: Report) -> list[dict[str, str]]:
    titles = {path: title for title, path in RATES.items()}
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in report["ratios"]:
        stream = row["stream"] or "(all)" * (len(report["loads"][0]["streams"]) > 1)
        for name, spread in row["figures"].items():
            latency, _, rank = name.partition(".")
            title = titles.get(name) or f"{LATENCIES[latency]} {rank}"
            label = {"Load": _label(report, row)["Load"], "Stream": stream, "Figure": title}
            column = f"{row['target']} ×"
            rows.setdefault(tuple(label.values()), label)[column] = _range(spread)
    return list(rows.values())


def _gains(report: Report) -> Iterator[dict[str, str]]:
    for row in report["ratios"]:
        gain, measured = row["possible_gain"], row["figures"].get("steady_decode_tokens_per_s")
        if gain and measured:
            yield _label(report, row) | {
                "Depth": number(gain["mean_depth"]),
                "Loop ms": number(gain["loop_ms"]),
                "Outer ms": number(gain["outer_ms"]),
                "Bound": number(gain["bound"]),
                "Attainable": number(gain["attainable"]),
                "Measured": _range(measured),
                "Of attainable": percent(measured["median"] / gain["attainable"]),
            }


def _sweep(report: Report) -> list[dict[str, str]]:
    return [
        {
            "Target": row["target"],
            "Requests/s": _range(row["highest_rate"]),
            "Ratio": _range(row["ratio"], "×"),
        }
        for row in report["sweep"]
    ]


def _errors(report: Report) -> Iterator[dict[str, str]]:
    for row in report["summary"]:
        errors = list(row["all"]["errors"].items())
        if others := sum(count for _, count in errors[ERRORS_SHOWN:]):
            errors[ERRORS_SHOWN:] = [("others, which the JSON report lists", others)]
        for error, count in errors:
            yield _label(report, row) | {"Error": error, "Count": f"{count:,}"}
