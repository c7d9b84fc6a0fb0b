"""A plan's report as tables, plots and advice."""

import math
from collections.abc import Callable, Iterator

from depthbatch.bench.figures import Figures, look_up
from depthbatch.bench.findings import Findings, Plot, Point
from depthbatch.bench.report import Report
from depthbatch.bench.tables import Table, number, percent, processor
from depthbatch.planning.costs import SERVER_COSTS

_LATENCIES = {
    "ttft_ms": "TTFT",
    "tpot_ms": "Per token",
    "gap_ms": "Longest gap",
    "e2e_ms": "End to end",
    "added_ms": "Added",
}
_ADDED = "Mean latency added to a lone request's, ms"

Lines = dict[str, list[Point]]


def describe(report: Report, config: list[str], notes: list[str]) -> Findings:
    settings = report["settings"]
    heading = [
        "A simulation: the real scheduler on a simulated clock, with measured step costs.",
        f"Model {settings['model']}: {settings['engine']}",
        f"Costs measured on {processor(report)}",
    ]
    for stream in report["streams"]:
        slo = f"; targets {stream['slo']}" if stream["slo"] else ""
        heading.append(f"Stream {stream['name']}: {stream['description']}{slo}")
    rate = number(report["windows"][0]["rate"])
    tables = [
        Table("Measured cost of a stage, in ms", ["Stage"], list(_costs(report))),
        Table(
            "Simulated on the sample: one replica, at the highest rate that meets the targets",
            ["Policy", "Window", "Step rows", "Told targets"],
            list(_capacities(report)),
        ),
        Table(
            f"Simulated: windows at {rate} requests a second on one replica (latency in ms)",
            ["Policy", "Window"],
            list(_windows(report)),
        ),
    ]
    if fleet := report["fleet"]:
        title = f"Simulated: all the traffic on {_replicas(fleet)} (latency in ms)"
        tables.append(Table(title, ["Stream", "Workload", "Figure"], list(_fleet(fleet))))
    advice = list(_advice(report))
    return Findings("depthbatch plan", heading, tables, _plots(report), advice, config, notes)


def _window(row: Report) -> str:
    if row["policy"] == "none":
        return "-"
    return f"{row['window_ms']:g} ms{' adaptive' * row['adaptive_window']}"


def _replicas(fleet: Report) -> str:
    return f"{fleet['replicas']:,} replica{'s' * (fleet['replicas'] > 1)}"


def _at_capacity(curve: Report) -> Figures:
    return next((point for point in curve["points"] if point["rate"] == curve["capacity"]), {})


def _costs(report: Report) -> Iterator[dict[str, str]]:
    for name, stage in report["costs"]["stages"].items():
        row = {f"{n} row{'s' * (n > 1)}": number(ms) for n, ms in stage["ms_by_rows"].items()}
        if name == "core":
            row["1,000 of context: a token"] = number(1000 * stage["stream_context_ms"])
            row["a prompt's row"] = number(1000 * stage["prompt_context_ms"])
        yield {"Stage": name} | row
    for name in SERVER_COSTS:
        yield {"Stage": name.replace("_", " "), "1 row": number(report["costs"][f"{name}_ms"])}


def _capacities(report: Report) -> Iterator[dict[str, str]]:
    sizes = {curve["max_num_batched_tokens"] for curve in report["curves"]}
    for curve in report["curves"]:
        point, capacity = _at_capacity(curve), curve["capacity"]
        yield {
            "Policy": curve["policy"] + " (picked)" * curve["recommended"],
            "Window": _window(curve),
            "Step rows": str(curve["max_num_batched_tokens"]) * (len(sizes) > 1),
            "Told targets": ", ".join(
                name for name in ("ttft", "gap") if curve[f"target_{name}_ms"]
            ),
            "Requests/s": number(capacity) if capacity else "none",
            "Tokens out/s": number(point.get("output_tokens_per_s")),
            "Added ms": number(look_up(point, ("added_ms", "mean"))),
            "Replicas at that": f"{math.ceil(report['rate'] / capacity):,}" if capacity else "",
            "Peak req/s": number(curve["peak"]["requests_per_s"]),
            "Peak tokens out/s": number(curve["peak"]["output_tokens_per_s"]),
        }


def _windows(report: Report) -> Iterator[dict[str, str]]:
    for row in report["windows"]:
        yield {
            "Policy": row["policy"],
            "Window": _window(row) + " (configured)" * row["window_as_configured"],
            "Met targets": percent(row["met"]),
            "TTFT p50": number(look_up(row, ("ttft_ms", "p50"))),
            "End to end p50": number(look_up(row, ("e2e_ms", "p50"))),
            "Added, mean": number(look_up(row, ("added_ms", "mean"))),
            "Tokens out/busy s": number(row["output_tokens_per_busy_s"]),
        }


def _fleet(fleet: Report) -> Iterator[dict[str, str]]:
    for group in fleet["groups"]:
        label = {"Stream": group["stream"], "Workload": group["workload"]}
        counts = {"Sent": f"{group['sent']:,}", "Ok": f"{group['ok']:,}"}
        counts["Met targets"] = percent(group["met"])
        for name, title in _LATENCIES.items():
            if spread := group[name]:
                ranks = ("p50", "p90", "p99")
                cells = {r: number(spread[r]) + "*" * (r in spread["too_few"]) for r in ranks}
                yield label | {"Figure": title} | cells | counts
                counts = {}


def _advice(report: Report) -> Iterator[str]:
    [curve] = [curve for curve in report["curves"] if curve["recommended"]]
    fleet, rate = report["fleet"], f"{number(report['rate'])} requests a second"
    if not (fleet and fleet["passes"]):
        yield from _shortfall(report, curve)
        return
    busy = fleet["busy_s"] / fleet["duration_s"] / fleet["simulated_replicas"]
    verb = "are served in time by" if report["settings"]["replicas"] else "need"
    share = report["rate"] / fleet["replicas"]
    yield (
        f"In simulation, {rate} {verb} {_replicas(fleet)} like this machine, with the"
        f" configuration below. Each gets {number(share)} a second, and is busy {busy:.0%}"
        " of the time."
    )
    enough = math.ceil(report["rate"] / curve["capacity"]) if curve["capacity"] else math.inf
    if enough < fleet["replicas"] and not report["settings"]["replicas"]:
        yield (
            f"The sample alone suggests {enough:,}, but the traffic as a whole misses the targets"
            " on so few."
        )
    hours, cost = fleet["replica_hours_per_million"], fleet["cost_per_million"]
    unit = "" if cost else " replica-hours"
    amounts = cost or hours
    price = report["settings"]["price_per_hour"]
    yield (
        f"A million output tokens cost {number(amounts['output_tokens'])}{unit}, and a million of"
        f" input and output together {number(amounts['all_tokens'])}{unit}"
        + (f", at {price:g} a replica-hour." if cost else ". --price-per-hour gives it in money.")
    )


def _shortfall(report: Report, curve: Report) -> Iterator[str]:
    fleet, share = report["fleet"], f"{report['settings']['attainment']:.0%}"
    point = fleet or curve["points"][0]
    load = f"On {_replicas(fleet)}" if fleet else f"At {number(point['rate'])} requests a second"
    tails = [
        f"{_LATENCIES[name].lower()} {number(point[name]['p90'])} ms"
        for name in ("ttft_ms", "tpot_ms", "gap_ms", "e2e_ms")
        if point[name]
    ]
    yield f"In simulation, nothing that was tried meets the targets for {share} of requests."
    yield f"{load}, {percent(point['met'])} meet them, and p90 is: {', '.join(tails)}."
    if report["settings"]["replicas"] and curve["capacity"]:
        yield "Leave out --replicas to find how many are needed."
    else:
        yield "Loosen the targets, or use a faster machine or a smaller model."


def _plots(report: Report) -> list[Plot]:
    def added(row: Figures) -> float | None:
        mean = look_up(row, ("added_ms", "mean"))
        return mean if mean is None else max(mean, 0.1)

    def by_policy(x: Callable[[Figures], float | None], *y: str, scale: int = 1) -> Lines:
        return {
            curve["policy"]: [
                Point(across, scale * up, hollow=not row["passes"], chosen=row is chosen)
                for row in curve["points"]
                if (across := x(row)) is not None and (up := look_up(row, y)) is not None
            ]
            for curve in report["curves"]
            if curve["best_of_policy"]
        }

    def by_window(x: Callable[[Figures], float | None], *y: str, labelled: bool = False) -> Lines:
        lines: Lines = {"none": []}  # which keeps each policy's colour
        for row in report["windows"]:
            across, up = x(row), look_up(row, y)
            if not row["window_as_configured"] and across is not None and up is not None:
                label = f"{row['window_ms']:g}" * labelled
                point = Point(across, up, label, hollow=not row["passes"])
                lines.setdefault(row["policy"], []).append(point)
        return lines

    [chosen] = [_at_capacity(curve) for curve in report["curves"] if curve["recommended"]]
    rate = number(report["windows"][0]["rate"])
    return [
        Plot(
            "Simulated: policies as load rises (hollow: misses targets)",
            _ADDED,
            "Output tokens a second",
            by_policy(added, "output_tokens_per_s"),
            log_x=True,
        ),
        Plot(
            f"Simulated: windows in ms, at {rate} requests a second",
            _ADDED,
            "Output tokens a busy second",
            by_window(added, "output_tokens_per_busy_s", labelled=True),
            log_x=True,
        ),
        Plot(
            "Simulated: requests that meet the targets",
            "Requests a second on one replica",
            "%",
            by_policy(lambda row: row["rate"], "met", scale=100),
            limit=100 * report["settings"]["attainment"],
        ),
        Plot(
            "Simulated: what a window adds to the first token",
            "Window, ms",
            "TTFT p50, ms",
            by_window(lambda row: row["window_ms"], "ttft_ms", "p50"),
        ),
    ]
