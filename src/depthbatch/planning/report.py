"""A plan as JSON."""

from depthbatch.bench.report import Report, stamp
from depthbatch.planning.costs import SERVER_COSTS, STAGES, Costs
from depthbatch.planning.fleet import Fleet
from depthbatch.planning.machine import Candidate
from depthbatch.planning.planner import POLICIES, Planner

VERSION = 1


def build_report(planner: Planner, settings: Report) -> Report:
    study, winner = planner.study, planner.winner
    best = [planner.best_of(policy) for policy in POLICIES]
    return {
        **stamp("depthbatch-plan", VERSION),
        "simulated": True,
        "settings": settings | {"sample": len(study.sample), "requests": len(planner.arrivals)},
        "rate": study.demand.rate,
        "streams": [
            {"name": each.stream.name, "description": each.describe(), "slo": each.stream.slo}
            for each in study.demand.traffic
        ],
        "costs": _costs(study.machine.costs),
        "exits": [
            {"depth": depth, **rule._asdict(), "mean_depth": float(depths.mean())}
            for (depth, rule), depths in study.machine.exits.items()
        ],
        "curves": [
            _candidate(planner, curve.candidate)
            | {"best_of_policy": curve in best, "recommended": curve is winner}
            | {"capacity": curve.capacity, "peak": curve.peak, "points": curve.points}
            for curve in sorted(planner.curves, key=lambda c: POLICIES.index(c.candidate.policy))
        ],
        "windows": [_candidate(planner, each) | figures for each, figures in planner.windows],
        "fleet": planner.fleet and _fleet(planner.fleet, settings["price_per_hour"]),
    }


def _candidate(planner: Planner, candidate: Candidate) -> Report:
    machine = planner.study.configured(candidate)
    workload = machine.info.workloads[planner.study.demand.tuned[0]]
    static = candidate.policy == "static"
    return {
        "policy": candidate.policy,
        "window_ms": workload.static_wait_ms if static else workload.window_ms,
        "adaptive_window": workload.adaptive_window and not static,
        "window_as_configured": candidate.window_ms is None,
        "max_num_batched_tokens": machine.layout.rows,
        "target_ttft_ms": workload.target_ttft_ms,
        "target_gap_ms": workload.target_gap_ms,
    }


def _costs(costs: Costs) -> Report:
    most = costs.by_rows.shape[1] - 1
    sizes = sorted({min(4**power, most) for power in range(most.bit_length())})
    stages = {
        name: {
            "ms_by_rows": {size: 1000 * costs.by_rows[stage, size] for size in sizes},
            "stream_context_ms": 1000 * costs.decode_context[stage],
            "prompt_context_ms": 1000 * costs.prompt_context[stage],
        }
        for stage, name in enumerate(STAGES)
        if costs.by_rows[stage].any()
    }
    server = {f"{name}_ms": 1000 * getattr(costs, name) for name in SERVER_COSTS}
    return server | {"stages": stages}


def _fleet(fleet: Fleet, price: float | None) -> Report:
    hours = fleet.hours_per_million_tokens()
    priced = None if price is None else {kind: price * each for kind, each in hours.items()}
    return fleet.figures | {
        "replicas": fleet.replicas,
        "simulated_replicas": fleet.simulated,
        "invalid": dict(fleet.invalid),
        "simulated_in_s": fleet.seconds,
        "replica_hours_per_million": hours,
        "cost_per_million": priced,
    }
