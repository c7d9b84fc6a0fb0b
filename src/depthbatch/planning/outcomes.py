"""What became of simulated requests, small enough to keep for a million of them."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthbatch.bench.figures import Figures, distribution, latencies_ms, met_targets
from depthbatch.planning.demand import Arrival, Demand
from depthbatch.planning.machine import Machine
from depthbatch.planning.simulation import Simulation

LATENCIES = ("ttft", "tpot", "gap", "e2e", "added")
_ROW = np.dtype(
    [(name, np.int64) for name in ("group", "inputs", "outputs")]
    + [(name, np.bool_) for name in ("paced", "ok")]
    + [(name, np.float64) for name in ("met", "scheduled", "ended", *LATENCIES)]
)
_SERVED_WITHOUT_TARGETS = 0.99


@dataclass
class Outcomes:
    rows: np.ndarray  # of _ROW, for each valid request; NaN where a figure does not apply
    busy_seconds: float
    invalid: Counter[str]  # no replica could serve these, so they do not count

    @classmethod
    def simulate(cls, machine: Machine, demand: Demand, arrivals: list[Arrival]) -> "Outcomes":
        simulation = Simulation(machine, demand.only(arrivals))
        groups = {group[:2]: index for index, group in enumerate(demand.groups)}
        paced = {each.stream.name for each in demand.traffic if each.rate}
        rows: list[tuple[Any, ...]] = []
        invalid: Counter[str] = Counter()
        for record in simulation.run():
            if (served := simulation.served.get(record)) is None:
                invalid[record.error or ""] += 1
                continue
            group, ok = groups[record.stream, served.workload], record.status == "ok"
            inputs, outputs = (record.input_tokens or 0) * bool(record.tokens), record.tokens
            measured = latencies_ms(record)
            met = met_targets(record, demand.groups[group].limits_ms or {"e2e": math.inf}, measured)
            if ok:
                cached = record.cached_tokens or 0
                alone = machine.costs.alone(
                    cached, inputs, outputs, served.depth, served.mean_depth
                )
                measured["added"] = max(0, round(measured["e2e"] - 1000 * alone, 3))
            times = [measured.get(name, math.nan) if ok else math.nan for name in LATENCIES]
            head = group, inputs, outputs, record.stream in paced, ok
            rows.append((*head, met, record.scheduled, record.ended, *times))
        return cls(np.array(rows, _ROW), simulation.busy_seconds, invalid)

    @classmethod
    def join(cls, parts: list["Outcomes"]) -> "Outcomes":
        rows = np.concatenate([part.rows for part in parts])
        invalid = sum((part.invalid for part in parts), Counter[str]())
        return cls(rows, sum(part.busy_seconds for part in parts), invalid)

    def figures(self, demand: Demand, attainment: float) -> Figures:
        rows = self.rows
        seconds = float(rows["ended"].max() - rows["scheduled"].min()) if len(rows) else 0
        groups, passes = [], True
        for index, group in enumerate(demand.groups):
            own = _latencies(rows[rows["group"] == index])
            groups.append({"stream": group.stream, "workload": group.workload} | own)
            needed = attainment if group.limits_ms else _SERVED_WITHOUT_TARGETS
            passes &= own["met"] is None or own["met"] >= needed
        outputs, inputs = int(rows["outputs"].sum()), int(rows["inputs"].sum())
        return _latencies(rows[np.isin(rows["group"], demand.judged)]) | {
            "passes": passes,
            "duration_s": seconds,
            "busy_s": self.busy_seconds,
            "input_tokens": inputs,
            "output_tokens": outputs,
            "requests_per_s": _per(int((rows["ok"] & rows["paced"]).sum()), seconds),
            "input_tokens_per_s": _per(inputs, seconds),
            "output_tokens_per_s": _per(outputs, seconds),
            "output_tokens_per_busy_s": _per(outputs, self.busy_seconds),
            "groups": groups,
        }


def _latencies(rows: np.ndarray) -> Figures:
    def known(name: str) -> np.ndarray:
        values: np.ndarray = rows[name][~np.isnan(rows[name])]
        return values

    return {
        "sent": len(rows),
        "ok": int(rows["ok"].sum()),
        "met": float(known("met").mean()) if len(known("met")) else None,
        **{f"{name}_ms": distribution(known(name)) for name in LATENCIES},
    }


def _per(amount: float, seconds: float) -> float:
    return float(amount / seconds) if seconds else 0.0
