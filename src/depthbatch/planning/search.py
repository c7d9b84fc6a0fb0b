"""What one replica can take, found on a sample of the traffic."""

import math
from bisect import insort
from dataclasses import dataclass

from depthbatch.bench.figures import Figures
from depthbatch.bench.settings import BenchError
from depthbatch.planning.demand import Arrival, Demand, at_rate
from depthbatch.planning.machine import Candidate, Machine
from depthbatch.planning.outcomes import Outcomes

# Shares of the peak rate. A sample is too short to show a queue that grows slowly, so the last
# keeps clear of the peak.
_LADDER = (0.2, 0.45, 0.7, 0.95)
_LIGHT = (0.05, 0.0125)  # if even the first fails
_BISECTIONS = 3
_LEAST_SAMPLE = 100


@dataclass
class Curve:
    candidate: Candidate
    peak: Figures  # with every request waiting from the start
    points: list[Figures]  # in order of their `rate`

    @property
    def best(self) -> Figures | None:
        """At the highest rate that meets the targets, as all lower ones do."""
        passed = None
        for point in self.points:
            if not point["passes"]:
                break
            passed = point
        return passed

    @property
    def capacity(self) -> float:
        return self.best["rate"] if self.best else 0.0


@dataclass
class Study:
    """The simulations that a plan is made of. Each process that runs them has a copy."""

    machine: Machine
    demand: Demand
    sample: list[Arrival]
    attainment: float

    def configured(self, candidate: Candidate) -> Machine:
        return self.machine.configured(candidate, self.demand.tuned)

    def outcomes(self, candidate: Candidate, arrivals: list[Arrival]) -> Outcomes:
        return Outcomes.simulate(self.configured(candidate), self.demand, arrivals)

    def point(self, candidate: Candidate, rate: float, size: int | None = None) -> Figures:
        outcomes = self.outcomes(candidate, at_rate(self.sample[:size], rate))
        return {"rate": rate} | outcomes.figures(self.demand, self.attainment)

    def curve(self, candidate: Candidate, rival: float = 0) -> Curve:
        """It is tried at a `rival`'s capacity too, so that the search's steps can't hide a tie."""
        machine = self.configured(candidate).without_queue_limits()
        flood = Outcomes.simulate(machine, self.demand, at_rate(self.sample, math.inf))
        peak = flood.figures(self.demand, self.attainment)
        if not peak["requests_per_s"]:
            causes = "; ".join(flood.invalid)
            raise BenchError(f"this model can serve none of the first requests: {causes}")
        most = peak["requests_per_s"] * (1 + flood.invalid.total() / len(flood.rows))
        points = [self.point(candidate, share * most) for share in _LADDER]
        for share in _LIGHT:
            if not points[0]["passes"]:
                size = max(_LEAST_SAMPLE, round(len(self.sample) * share / _LADDER[0]))
                points.insert(0, self.point(candidate, share * most, size))
        if rival:
            insort(points, self.point(candidate, rival), key=lambda point: point["rate"])
        curve = Curve(candidate, peak, points)
        for _ in range(_BISECTIONS):
            if (best := curve.best) and best is not points[-1]:
                failed = points.index(best) + 1
                rate = math.sqrt(best["rate"] * points[failed]["rate"])
                points.insert(failed, self.point(candidate, rate))
        return curve
