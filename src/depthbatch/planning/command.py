"""From the flags of `depthbatch plan` to its findings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from depthbatch import host
from depthbatch.bench.findings import Findings
from depthbatch.bench.notes import SIMULATED
from depthbatch.bench.report import Report
from depthbatch.bench.settings import BenchError, engine_fields, engine_settings
from depthbatch.bench.terminal import say
from depthbatch.bench.traffic import Traffic
from depthbatch.checkpoint import Checkpoint
from depthbatch.config import Settings
from depthbatch.planning.config import config_lines
from depthbatch.planning.demand import Demand
from depthbatch.planning.findings import describe
from depthbatch.planning.planner import Planner
from depthbatch.planning.report import build_report
from depthbatch.planning.requests import RequestMaker
from depthbatch.planning.search import Study
from depthbatch.planning.workers import workers

_MOST_WINDOWS, _LONGEST_WINDOW_MS = 16, 600_000
_MOST_WORKERS = 16
_FEW_REQUESTS = 100  # for each replica


@dataclass(kw_only=True)
class Planning:
    model: str
    windows_ms: Sequence[float]
    attainment: float
    sample: int
    measure_seconds: float
    price_per_hour: float | None

    def run(self, traffic: list[Traffic], given: dict[str, str]) -> tuple[Report, Findings]:
        self._check()
        demand, settings = Demand(traffic), engine_settings(engine_fields(given))
        checkpoint = Checkpoint.open(self.model, settings.engine.revision)

        from depthbatch.bench.inprocess import load_engine  # with torch, so not before it is due
        from depthbatch.planning.measure import Gauge

        loaded = load_engine(checkpoint, replace(settings.engine, speculation="off"), settings.file)
        demand.find_groups(RequestMaker(checkpoint, loaded.info), loaded.info)
        say("Measuring step costs")
        machine = Gauge(checkpoint, loaded, traffic).measure(self.measure_seconds)
        machine = replace(machine, options=settings.engine)
        arrivals = demand.arrivals()
        study = Study(machine, demand, arrivals[: self.sample], self.attainment)
        with workers(study, min(host.usable_cores(), _MOST_WORKERS)) as run:
            planner = Planner(study, arrivals, sorted(set(self.windows_ms)), run, say)
            planner.plan()
        report = build_report(planner, vars(self) | {"engine": loaded.summary})
        config = config_lines(study.configured(planner.winner.candidate), demand.tuned)
        return report, describe(report, config, list(_notes(planner, settings)))

    def _check(self) -> None:
        if not 0 < self.attainment <= 1:
            raise BenchError(f"--attainment is above 0 and at most 1, not {self.attainment}")
        if not 0 <= (self.price_per_hour or 0) < math.inf:
            raise BenchError("--price-per-hour must be positive and finite")
        if not 0 <= self.measure_seconds <= 3600:
            raise BenchError(f"--measure-seconds is from 0 to 3600, not {self.measure_seconds}")
        in_range = all(0 <= window <= _LONGEST_WINDOW_MS for window in self.windows_ms)
        if not in_range or len(self.windows_ms) > _MOST_WINDOWS:
            most = f"up to {_MOST_WINDOWS} times, from 0 to {_LONGEST_WINDOW_MS:,} ms"
            raise BenchError(f"--windows takes {most}")


def _notes(planner: Planner, settings: Settings) -> Iterator[str]:
    machine, demand, fleet = planner.study.machine, planner.study.demand, planner.fleet
    for each in demand.traffic:
        yield from each.notes()
        own = [group for group in demand.groups if group.stream == each.stream.name]
        if each.stream.slo and (others := [g.workload for g in own if not g.limits_ms]):
            yield f"The targets do not apply to {', '.join(others)}, whose priority is lower."
        if not each.rate:
            yield f"Stream {each.stream.name} has no rate, so each replica gets all of it."
        if any(not body.get("ignore_eos") for body in each.bodies({})):
            yield f"Stream {each.stream.name}: every answer is taken to run to its limit."
    if not any(group.limits_ms for group in demand.groups):
        yield "With no latency targets (--slo), the plan only keeps up with the traffic."
    for key, remark in SIMULATED.items():
        if getattr(machine.options, key):
            yield f"The model {remark}."
    for (_, rule), depths in machine.exits.items():
        yield (
            f"With {rule.criterion} {rule.threshold:.3g}, depths are drawn from {len(depths)} real"
            f" tokens, whose mean is {depths.mean():.2f}."
        )
    if machine.exits and not any(each.has_text for each in demand.traffic):
        yield "Those followed made-up prompts. For your text's depths, use --set replay_depths."
    if machine.options.speculation != "off":
        yield "Speculation is not simulated, so a lightly loaded server may be faster."
    if settings.file.keys or settings.file.flags.keys() - vars(machine.options).keys():
        yield "Your file's API keys and HTTP settings are not copied into the configuration."
    for error, count in fleet.invalid.most_common(5) if fleet else ():
        yield f"{count:,} requests are left out, as no replica could serve them: {error}"
    if fleet and len(planner.arrivals) < _FEW_REQUESTS * fleet.replicas:
        yield "Each replica got few requests, so queues had little time to grow: add --requests."
