"""From the flags of `depthbatch plan` to its findings."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from depthbatch.bench.findings import Findings
from depthbatch.bench.notes import SIMULATED
from depthbatch.bench.report import Report
from depthbatch.bench.settings import BenchError, check_goals, engine_fields, engine_settings
from depthbatch.bench.terminal import say
from depthbatch.bench.traffic import Traffic
from depthbatch.core import host
from depthbatch.core.config import Settings
from depthbatch.planning.config import config_lines
from depthbatch.planning.demand import Demand
from depthbatch.planning.findings import describe
from depthbatch.planning.fleet import LEAST_SHARE
from depthbatch.planning.machine import Machine
from depthbatch.planning.planner import Planner
from depthbatch.planning.rehearsal import plain, rehearse, serving
from depthbatch.planning.report import build_report
from depthbatch.planning.requests import RequestMaker
from depthbatch.planning.search import Study
from depthbatch.planning.workers import workers
from depthbatch.weights.opening import open_checkpoint

_MOST_WINDOWS, _LONGEST_WINDOW_MS = 16, 600_000
_MOST_WORKERS = 16


@dataclass(kw_only=True)
class Planning:
    model: str
    windows_ms: Sequence[float]
    attainment: float
    replicas: int | None
    sample: int
    measure_seconds: float
    price_per_hour: float | None

    def run(self, traffic: list[Traffic], given: dict[str, str]) -> tuple[Report, Findings]:
        self._check()
        demand, settings = Demand(traffic), engine_settings(engine_fields(given))
        machine = self._measure(settings, traffic)
        demand.find_groups(RequestMaker(machine.checkpoint, machine.info), machine.info)
        arrivals = demand.arrivals()
        study = Study(machine, demand, arrivals[: self.sample], self.attainment)
        with workers(study, min(host.usable_cores(), _MOST_WORKERS)) as run:
            windows = sorted(set(self.windows_ms))
            planner = Planner(study, arrivals, windows, run, say, self.replicas)
            planner.plan()
        report = build_report(planner, vars(self) | {"engine": machine.summary})
        picked, notes = study.configured(planner.winner.candidate), list(_notes(planner, settings))
        findings = describe(report, config_lines(picked, demand.tuned), notes)
        return report, replace(findings, config_file=config_lines(picked, demand.tuned, settings))

    def _measure(self, settings: Settings, traffic: list[Traffic]) -> Machine:
        checkpoint = open_checkpoint(self.model, settings.engine)
        # With torch, so not before it is due.
        from depthbatch.planning.measure import measure_model

        say("Timing the model's stages")
        machine = measure_model(checkpoint, settings, traffic, self.measure_seconds / 3)
        gc.collect()  # the server needs the memory of these weights
        say("Timing a server")
        with serving(self.model, plain(machine)) as server:
            costs = rehearse(plain(machine), server, self.measure_seconds * 2 / 3)
        return replace(machine, costs=costs)

    def _check(self) -> None:
        check_goals(self.attainment, self.price_per_hour)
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
    if machine.layout.loops == 1:
        yield "This model does not loop, so the policies continuous and depth are the same."
    if machine.options.speculation != "off":
        yield "Speculation is not simulated, so a lightly loaded server may be faster."
    if settings.file.keys or settings.file.flags.keys() - vars(machine.options).keys():
        yield "Your file's API keys and HTTP settings are not shown here. --toml keeps them."
    for error, count in fleet.invalid.most_common(5) if fleet else ():
        yield f"{count:,} requests are left out, as no replica could serve them: {error}"
    if fleet and fleet.simulated < fleet.replicas:
        yield (
            f"{fleet.simulated:,} of the {fleet.replicas:,} replicas were simulated, each at its"
            " own share of the rate, so that each had requests enough for a queue to grow."
        )
    if len(planner.arrivals) < LEAST_SHARE:
        yield "With so few requests, queues had little time to grow: add --requests."
