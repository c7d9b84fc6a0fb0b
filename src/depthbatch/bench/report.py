"""The report as JSON. The terminal's tables and the page are drawn from it alone."""

import platform
import statistics
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from depthbatch.bench.experiment import Experiment, Load, Run
from depthbatch.bench.figures import latencies_ms, look_up
from depthbatch.bench.gain import possible_gain
from depthbatch.bench.limit import pooled
from depthbatch.bench.notes import notes
from depthbatch.bench.schedule import Record
from depthbatch.core import host

Report = dict[str, Any]

VERSION = 1
COMPARED = (
    "requests_per_s",
    "output_tokens_per_s",
    "texts_per_s",
    "steady_decode_tokens_per_s",
    "goodput.requests_per_s",
    *(f"{name}_ms.{rank}" for name in ("ttft", "tpot", "gap", "e2e") for rank in ("p50", "p99")),
    "conversation_ms.p50",
)


def build_report(experiment: Experiment) -> Report:
    ran = [run for run in experiment.runs if run.records]
    loads = {run.load.name: run.load for run in ran}
    if experiment.sweep:
        loads = dict(sorted(loads.items(), key=lambda item: item[1].rate))
    names = [target.spec.name for target in experiment.targets]
    runs = [_run(experiment, run) for run in ran]
    summary = []
    for load in loads:
        for name in names:
            if rounds := [run for run in ran if (run.target, run.load.name) == (name, load)]:
                head = {"target": name, "load": load, "rounds": len(rounds)}
                summary.append(head | experiment.figures(rounds) | _engine(rounds))
    return {
        **stamp("depthbatch-bench", VERSION),
        "settings": {
            "seed": experiment.loads[0].traffic[0].seed[0],
            **{key: getattr(experiment, key) for key in ("rounds", "warmup", "attainment")},
            "price_per_hour": experiment.price_per_hour,
        },
        "targets": [target.spec.public() for target in experiment.targets],
        "loads": [_load(load) for load in loads.values()],
        "complete": not experiment.stopped,
        "notes": notes(experiment),
        "summary": summary,
        "ratios": [] if experiment.sweep else list(_ratios(runs, summary, names[0])),
        "sweep": list(_sweep(experiment, names)),
        "runs": runs,
    }


def stamp(format_name: str, version: int) -> Report:
    """What every JSON report begins with."""
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"format": format_name, "version": version, "created": created, "machine": _machine()}


def _engine(runs: list[Run]) -> Report:
    own = [run.own_figures["engine"] for run in runs if "engine" in run.own_figures]
    if not own:
        return {}
    work = {steps: pooled([each[steps] for each in own]) for steps in ("all", "decode")}
    return {"engine": own[0] | work}


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    try:
        version = metadata.version("depthbatch")
    except metadata.PackageNotFoundError:  # run from a source tree
        version = None
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": host.usable_cores(),
        "system": platform.system(),
        "python": platform.python_version(),
        "depthbatch": version,
    }


def _load(load: Load) -> dict[str, Any]:
    streams = [
        vars(each.stream)
        | {"dataset": each.stream.dataset and each.stream.dataset.name}
        | {"description": each.describe(), "offered_rate": each.rate}
        for each in load.traffic
    ]
    width = sum(each.width or 0 for each in load.traffic)
    return {
        "name": load.name,
        "rate": load.rate or None,
        "width": width or None,
        "streams": streams,
    }


def _run(experiment: Experiment, run: Run) -> dict[str, Any]:
    head = {"target": run.target, "load": run.load.name, "round": run.round}
    requests = [_request(record) for record in run.records]
    return head | experiment.figures([run]) | run.own_figures | {"requests": requests}


def _request(record: Record) -> dict[str, Any]:
    measured = latencies_ms(record) if record.status == "ok" else {}
    plain = ("stream", "id", "status", "error", "planned_input", "planned_output", "input_tokens")
    return {
        **{name: getattr(record, name) for name in plain},
        "output_tokens": record.tokens,
        "cached_tokens": record.cached_tokens,
        **{f"{name}_s": round(getattr(record, name), 6) for name in ("scheduled", "sent", "ended")},
        **{f"{name}_ms": measured.get(name) for name in ("ttft", "tpot", "e2e")},
        "chunks_s": [round(time, 6) for time in record.arrivals],
        "timings": record.timings,
    }


def _spread(values: list[float]) -> dict[str, Any] | None:
    if not values:
        return None
    middle = statistics.median(values)
    return {"median": middle, "min": min(values), "max": max(values), "rounds": len(values)}


def _ratios(runs: list[Report], summary: list[Report], baseline: str) -> Iterator[Report]:
    """Each target over the first, round by round, so that drift between rounds cancels."""
    bases = {(run["load"], run["round"]): run for run in runs if run["target"] == baseline}
    for row in summary:
        target, load = row["target"], row["load"]
        own = [run for run in runs if (run["target"], run["load"]) == (target, load)]
        pairs = [(run, base) for run in own if (base := bases.get((load, run["round"])))]
        if target == baseline:
            continue
        for stream in [None, *row["streams"]] if len(row["streams"]) > 1 else [None]:
            figures = {}
            for name in COMPARED:
                path = [*(["all"] if stream is None else ["streams", stream]), *name.split(".")]
                values = [(look_up(run, path), look_up(base, path)) for run, base in pairs]
                ratio = _spread([a / b for a, b in values if a is not None and b])
                if ratio:
                    parents = (_at(run, path[:-1]) for pair in pairs for run in pair)
                    few = any(path[-1] in parent.get("too_few", ()) for parent in parents)
                    figures[name] = ratio | {"too_few": few}
            head = {"target": target, "baseline": baseline, "load": load, "stream": stream}
            gain = _possible_gain(summary, row, baseline) if stream is None else None
            yield head | {"figures": figures, "possible_gain": gain}


def _possible_gain(summary: list[Report], row: Report, baseline: str) -> Report | None:
    bases = [base for base in summary if (base["target"], base["load"]) == (baseline, row["load"])]
    if any(look_up(each, ("all", "drafts", "max")) for each in [*bases, row]):
        return None  # drafts are rows too, so rows no longer tell the depth
    stages = [each["engine"]["decode"]["stages"] for each in [*bases, row] if "engine" in each]
    return possible_gain(*stages) if len(stages) == 2 else None


def _at(table: Report, path: list[str]) -> Report:
    for key in path:
        table = table[key] or {}
    return table


def _sweep(experiment: Experiment, names: list[str]) -> Iterator[Report]:
    start = experiment.loads[0].rate
    bases = {s.round: s.passed for s in experiment.searches if s.target == names[0]}
    for name in names if experiment.searches else ():
        searches = [search for search in experiment.searches if search.target == name]
        ratios = [(s.passed or 0) / base for s in searches if (base := bases[s.round])]
        yield {
            "target": name,
            "highest_rate": _spread([(search.passed or 0) * start for search in searches]),
            "ratio": None if name == names[0] else _spread(ratios),
            "rounds": [
                {"passed": s.passed and s.passed * start, "failed": s.failed and s.failed * start}
                for s in searches
            ],
        }
