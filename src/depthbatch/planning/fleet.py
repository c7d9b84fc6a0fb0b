"""All of the traffic, dealt out to replicas, and the search for how many it needs."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from depthbatch.bench.figures import Figures
from depthbatch.planning.demand import Arrival, stretched
from depthbatch.planning.machine import Candidate
from depthbatch.planning.outcomes import Outcomes
from depthbatch.planning.search import Study
from depthbatch.planning.workers import Run

LEAST_SHARE = 200  # requests for a replica: on fewer, its queue has no time to grow
_LONGEST_STRETCH = 25_000  # requests that one process takes in one go
_TRIAL_REQUESTS = 3000  # a size is tried on these before it gets all the traffic
_GROWTHS = (1.1, 1.2, 1.5, 2, 2, 4, 4)
_CLOSE_ENOUGH = 1.1


@dataclass
class Fleet:
    replicas: int
    simulated: int  # how many of them the figures are of
    figures: Figures
    invalid: Counter[str]
    replica_seconds: float  # in which the requests arrive
    seconds: float  # that this simulation took

    def hours_per_million_tokens(self) -> dict[str, float]:
        """Not counting the time to drain, which traffic that goes on never pays."""
        outputs, inputs = self.figures["output_tokens"], self.figures["input_tokens"]
        counts = {"output_tokens": outputs, "all_tokens": inputs + outputs}
        return {kind: self.replica_seconds / 3600 * 1e6 / max(1, n) for kind, n in counts.items()}


@dataclass
class Sizing:
    study: Study
    candidate: Candidate
    arrivals: list[Arrival]
    run: Run
    say: Callable[[str], None]

    def smallest(self, least: int) -> Fleet:
        """`least` comes from a sample, which can miss the busiest hour."""
        failed, replicas = least - 1, least
        for growth in _GROWTHS:
            if fleet := self._passing(replicas):
                break
            failed, replicas = replicas, math.ceil(replicas * growth)
        else:
            return self.simulate(replicas)
        while fleet.replicas > max(failed + 1, math.ceil(failed * _CLOSE_ENOUGH)):
            if smaller := self._passing(middle := (failed + fleet.replicas) // 2):
                fleet = smaller
            else:
                failed = middle
        return fleet

    def simulate(self, replicas: int) -> Fleet:
        on = f"{replicas:,} replica{'s' * (replicas > 1)}"
        self.say(f"Simulating {len(self.arrivals):,} requests on {on}")
        began = time.perf_counter()
        simulated, parts = self._parts(replicas)
        outcomes = self._outcomes(parts)
        figures = outcomes.figures(self.study.demand, self.study.attainment)
        seconds = len(self.arrivals) / self.study.demand.rate
        if len(self.study.demand.traffic) > 1:  # their rates may not hold all at once
            seconds = max(seconds, self.arrivals[-1][0] - self.arrivals[0][0])
        took = time.perf_counter() - began
        return Fleet(replicas, simulated, figures, outcomes.invalid, replicas * seconds, took)

    def _passing(self, replicas: int) -> Fleet | None:
        if len(self.arrivals) > 4 * _TRIAL_REQUESTS:
            _, parts = self._parts(replicas)
            count = max(2, math.ceil(_TRIAL_REQUESTS * len(parts) / len(self.arrivals)))
            trial = self._outcomes([part[:_TRIAL_REQUESTS] for part in parts[:count]])
            if not trial.figures(self.study.demand, self.study.attainment)["passes"]:
                return None
        fleet = self.simulate(replicas)
        return fleet if fleet.figures["passes"] else None

    def _parts(self, replicas: int) -> tuple[int, list[list[Arrival]]]:
        """If there are too few requests for all replicas, fewer get them, over a longer time."""
        simulated = min(replicas, max(1, len(self.arrivals) // LEAST_SHARE))
        arrivals = stretched(self.arrivals, replicas / simulated)
        return simulated, deal(arrivals, simulated, _LONGEST_STRETCH)

    def _outcomes(self, parts: list[list[Arrival]]) -> Outcomes:
        return Outcomes.join(self.run(Study.outcomes, [(self.candidate, part) for part in parts]))


def deal(arrivals: list[Arrival], replicas: int, longest: int) -> list[list[Arrival]]:
    """Each request goes to a replica at random. A share over `longest` is cut into stretches."""
    shares: dict[int, list[Arrival]] = {}
    chosen = np.random.default_rng(0).integers(replicas, size=len(arrivals)).tolist()
    for replica, arrival in zip(chosen, arrivals, strict=True):
        shares.setdefault(replica, []).append(arrival)
    parts = []
    for share in shares.values():
        size = math.ceil(len(share) / math.ceil(len(share) / longest))
        parts += [share[start : start + size] for start in range(0, len(share), size)]
    return parts
