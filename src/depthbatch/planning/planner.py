"""Which configurations are simulated, in what order, and which one wins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from depthbatch.bench.figures import Figures, look_up
from depthbatch.bench.traffic import rounded
from depthbatch.core.options import Policy
from depthbatch.planning.demand import Arrival
from depthbatch.planning.fleet import Fleet, Sizing
from depthbatch.planning.machine import Candidate
from depthbatch.planning.search import Curve, Study
from depthbatch.planning.workers import Run

POLICIES: tuple[Policy, ...] = get_args(Policy)
_CLEARLY_BETTER = 1.08  # more than a step of the search, or the noise of a sample
_FEWEST_ROWS = 16


@dataclass
class Planner:
    study: Study
    arrivals: list[Arrival]
    windows_ms: Sequence[float]
    run: Run
    say: Callable[[str], None]
    replicas: int | None = None  # if their number is given, and not to be found
    curves: list[Curve] = field(default_factory=list, init=False)
    windows: list[tuple[Candidate, Figures]] = field(default_factory=list, init=False)
    fleet: Fleet | None = field(default=None, init=False)

    def plan(self) -> None:
        self.say(f"Simulating five policies on {len(self.study.sample):,} requests")
        self._add_curves([Candidate(policy) for policy in reversed(POLICIES)])
        self._try_smaller_steps()
        self._try_windows()
        self._try_targets()
        sizing = Sizing(self.study, self.winner.candidate, self.arrivals, self.run, self.say)
        if self.replicas:
            self.fleet = sizing.simulate(self.replicas)
        elif self.winner.capacity:
            self.fleet = sizing.smallest(math.ceil(self.study.demand.rate / self.winner.capacity))

    @property
    def winner(self) -> Curve:
        """The configuration as it is, unless another is clearly better.

        Of those that are about as good as each other, the one with the later policy wins. Targets
        win if they are as good as that, since they still hold when the traffic changes.
        """
        configured = self.study.machine.options.policy
        best = next(curve for curve in self.curves if curve.candidate == Candidate(configured))
        for curve in sorted(self.curves, key=lambda each: -POLICIES.index(each.candidate.policy)):
            if not curve.candidate.targets and curve.capacity > best.capacity * _CLEARLY_BETTER:
                best = curve
        targeted = (curve for curve in self.curves if curve.candidate.targets and curve.capacity)
        return next((curve for curve in targeted if curve.capacity >= best.capacity), best)

    def best_of(self, policy: Policy) -> Curve:
        own = [curve for curve in self.curves if curve.candidate.policy == policy]
        return self.winner if self.winner in own else max(own, key=lambda curve: curve.capacity)

    def _add_curves(self, candidates: list[Candidate]) -> None:
        self.curves += self.run(Study.curve, [(candidate,) for candidate in candidates])

    def _try_smaller_steps(self) -> None:
        """A step that carries a long prompt holds up every stream in it."""
        curve = self.best_of("depth")
        limited = any(
            group.limits_ms.keys() & {"gap", "tpot"} for group in self.study.demand.groups
        )
        if limited and curve.best is not curve.points[-1]:
            self.say("Simulating smaller steps")
            sizes = {max(self.study.machine.layout.rows >> n, _FEWEST_ROWS) for n in (2, 4)}
            sizes = {size for size in sizes if size < self.study.machine.layout.rows}
            self._add_curves([Candidate("depth", rows=size) for size in sorted(sizes)[::-1]])

    def _try_windows(self) -> None:
        """At the load that a replica will have. A window that helps there gets its own curve."""
        winner, offered = self.winner, self.study.demand.rate
        capacity = winner.capacity or winner.peak["requests_per_s"] / 2
        rate = offered / (self.replicas or math.ceil(offered / capacity))
        self.say(f"Simulating windows at {rounded(rate)} requests a second")
        bases = [self.best_of(policy).candidate for policy in POLICIES if policy != "none"]
        windows = [None, *self.windows_ms]
        candidates = [base._replace(window_ms=window) for base in bases for window in windows]
        points = self.run(Study.point, [(candidate, rate) for candidate in candidates])
        self.windows = list(zip(candidates, points, strict=True))
        promising = []
        for base in bases:
            own = {c: figures for c, figures in self.windows if c.policy == base.policy}
            best = max(own, key=lambda c: (own[c]["met"] or 0, -_added(own[c])))
            more_met = (own[best]["met"] or 0) > (own[base]["met"] or 0) + 0.02
            if more_met or _added(own[best]) * _CLEARLY_BETTER < _added(own[base]):
                promising.append(best)
        self._add_curves(promising)

    def _try_targets(self) -> None:
        """The scheduler is told the targets, in place of a window or a size of step."""
        winner, study = self.winner, self.study
        candidate = Candidate(winner.candidate.policy, targets=study.demand.targets)
        if study.configured(candidate).info.workloads != study.machine.info.workloads:
            self.say("Simulating a scheduler that is told the targets")
            self.curves += self.run(Study.curve, [(candidate, winner.capacity)])


def _added(figures: Figures) -> float:
    added = look_up(figures, ("added_ms", "mean"))
    return math.inf if added is None else added
