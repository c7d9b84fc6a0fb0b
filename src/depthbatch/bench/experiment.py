"""Which runs happen, in what order: loads, interleaved rounds, and the search of a sweep."""

import gc
import math
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from depthbatch.bench.figures import Figures, summarise
from depthbatch.bench.scenario import Stream
from depthbatch.bench.schedule import Record, Schedule
from depthbatch.bench.settings import BenchError
from depthbatch.bench.targets import Target
from depthbatch.bench.traffic import Traffic, rounded, total_width

# Shows a run while it lasts: takes a title and the schedule, and gives a function to call often.
Watch = Callable[[str, "Load", Schedule], AbstractContextManager[Callable[[], None]]]

SWEEP_PRECISION = 1.06  # a sweep ends when a rate that fails is this close to one that passes
SWEEP_RANGE = (1 / 16, 256)  # of the rate that it starts from


@dataclass
class Load:
    """One amount of traffic: a point on the report's curves."""

    name: str
    traffic: list[Traffic]

    @property
    def rate(self) -> float:
        return sum(each.rate or 0 for each in self.traffic)

    def faster(self, factor: float) -> "Load":
        return Load(f"rate {rounded(self.rate * factor)}", [t.faster(factor) for t in self.traffic])


@dataclass
class Run:
    target: str
    load: Load
    round: int
    records: list[Record]
    own_figures: dict[str, Any] = field(default_factory=dict)  # the generator's or the engine's


@dataclass
class Search:
    """One target's search for its highest rate, in factors of the first: double, then bisect."""

    target: str
    round: int
    passed: float | None = None
    failed: float | None = None

    def next_factor(self) -> float | None:
        if self.passed and self.failed:
            close = self.failed / self.passed <= SWEEP_PRECISION
            return None if close else math.sqrt(self.passed * self.failed)
        factor = self.passed * 2 if self.passed else self.failed / 2 if self.failed else 1
        return factor if SWEEP_RANGE[0] <= factor <= SWEEP_RANGE[1] else None


@dataclass
class Experiment:
    targets: list[Target]
    loads: list[Load]
    rounds: int = 1
    warmup: int = 1
    sweep: bool = False
    attainment: float = 0.9
    price_per_hour: float | None = None
    watch: Watch = lambda title, load, schedule: nullcontext(lambda: None)
    runs: list[Run] = field(default_factory=list, init=False)
    searches: list[Search] = field(default_factory=list, init=False)
    stopped: str | None = field(default=None, init=False)  # why it ended early

    def __post_init__(self) -> None:
        traffic = self.loads[0].traffic
        self.limits = {each.stream.name: each.stream.limits_ms() for each in traffic}
        if self.sweep and not any(self.limits.values()):
            raise BenchError("a sweep needs latency targets: add --slo, as ttft=2s,tpot=50ms")
        if self.sweep and (len(self.loads) > 1 or not self.loads[0].rate):
            raise BenchError("a sweep needs open-loop traffic with one rate to start from")
        # A server keeps its prefix cache between our commands; an engine starts afresh.
        has_server = any(target.spec.kind == "url" for target in self.targets)
        self.salt = secrets.randbits(32) if has_server else 0
        self._visits: Counter[str] = Counter()

    def run(self) -> None:
        """Whatever stops it after the first run has begun, the runs so far are kept."""
        for target in self.targets:
            self._warm_up(target)
        try:
            for round_ in range(1, self.rounds + 1):
                if self.sweep:
                    self._search(round_)
                    continue
                for load in self.loads:
                    for target in self._in_turn(round_):
                        self._measure(target, load, round_)
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
        except BenchError as error:
            if not self.runs:
                raise
            self.stopped = str(error)

    def figures(self, runs: list[Run]) -> Figures:
        """The figures of runs of one load: in all, and for each stream."""
        traffic = runs[0].load.traffic
        width = total_width(traffic)
        streams = {}
        for each in traffic:
            name = each.stream.name
            own = [[record for record in run.records if record.stream == name] for run in runs]
            price = self.price_per_hour if len(traffic) == 1 else None  # streams share the machine
            streams[name] = summarise(own, self.limits, each.width, price)
        if len(traffic) == 1:
            return {"all": streams[name], "streams": streams}
        together = summarise([run.records for run in runs], self.limits, width, self.price_per_hour)
        return {"all": together, "streams": streams}

    def _in_turn(self, round_: int) -> list[Target]:
        """Forwards, then backwards, so that a machine's drift favours no target."""
        return self.targets if round_ % 2 else self.targets[::-1]

    def _search(self, round_: int) -> None:
        pairs = [(target, Search(target.spec.name, round_)) for target in self._in_turn(round_)]
        while any(search.next_factor() for _, search in pairs):
            for target, search in pairs:
                if factor := search.next_factor():
                    run = self._measure(target, self.loads[0].faster(factor), round_)
                    streams = self.figures([run])["streams"].values()
                    shares = [each["goodput"]["share"] for each in streams if each["goodput"]]
                    if min(shares, default=0) >= self.attainment:
                        search.passed = factor
                    else:
                        search.failed = factor
        self.searches += [search for _, search in pairs]

    def _schedule(self, target: Target, load: Load) -> Schedule:
        """Two targets get the same prompts in a round, and no target gets them twice."""
        self._visits[target.cache_key] += 1
        salt = self.salt + self._visits[target.cache_key]
        return Schedule(load.traffic, salt, target.spec.body, target.prepare)

    def _measure(self, target: Target, load: Load, round_: int) -> Run:
        self._warm_up(target)  # an engine may have been unloaded to make room for another
        schedule = self._schedule(target, load)
        run = Run(target.spec.name, load, round_, schedule.records)
        self.runs.append(run)
        title = [run.target, load.name, f"round {round_} of {self.rounds}" * (self.rounds > 1)]
        gc.collect()
        gc.freeze()  # or the collector walks every earlier record in the middle of this run
        try:
            with self.watch(", ".join(filter(None, title)), load, schedule) as tick:
                run.own_figures = target.run(schedule, tick)
        finally:
            gc.unfreeze()
        return run

    def _warm_up(self, target: Target) -> None:
        if not target.open() or not self.warmup:
            return
        short: dict[str, Any] = {"input_tokens": "16", "concurrency": 1, "requests": self.warmup}
        streams = [
            Stream(
                s.name,
                **short,
                output_tokens=None if s.embeds else "4",
                send_as=s.send_as,
                api_key_env=s.api_key_env,
                body={"model": s.body["model"]} if "model" in s.body else {},
            )
            for s in (each.stream for each in self.loads[0].traffic)
        ]
        schedule = self._schedule(target, Load("", [Traffic(stream, 0) for stream in streams]))
        target.run(schedule, lambda: None)
        for error in (record.error or "" for record in schedule.records):
            if error.startswith(("HTTP 401", "HTTP 403", "HTTP 404", "HTTP 405")):
                hint = "check the URL, --model, --api-key and --send-as"
                raise BenchError(f"{target.spec.name} answered {error} ({hint})")
