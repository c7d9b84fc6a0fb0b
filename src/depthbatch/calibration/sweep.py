"""Runs every setting on every passage, interleaved so that the machine's drift cancels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from depthbatch.bench.settings import BenchError
from depthbatch.calibration.forcing import Scorer, Scores
from depthbatch.calibration.passages import Passage
from depthbatch.core.protocol import ModelInfo

THRESHOLDS = {
    "gate-cdf": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    "latent-diff": (0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01),
    "cosine": (0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001),
}
_MOST_DEPTHS = 8
_WAVES = 4  # of requests in a round, so that its start and drain are a small part of it


@dataclass(eq=False)
class Measurement:
    """One setting, and what it gave."""

    fields: dict[str, Any]  # of a request, and keys of the configuration file too
    scores: list[Scores] = field(default_factory=list)  # by passage
    seconds: list[float] = field(default_factory=list)  # by round
    tokens: int = 0  # in those seconds

    @property
    def exits(self) -> bool:
        return "exit_threshold" in self.fields

    @property
    def value(self) -> float:
        return float(self.fields["exit_threshold" if self.exits else "depth"])

    @property
    def name(self) -> str:
        return f"{self.fields.get('exit_criterion', 'depth')} {self.value:g}"


def make_measurements(
    info: ModelInfo,
    depths: Sequence[int] | None,
    thresholds: Sequence[float] | None,
    criterion: str | None,
    min_depth: int | None,
    deepest: int,
) -> list[Measurement]:
    """Full depth comes first. It is the server's default, which may be less than `deepest`."""
    full = info.defaults.depth or info.max_depth
    if deepest == 1:
        raise BenchError("this model runs one loop, so it has no depth to calibrate")
    if not depths:
        count = min(deepest, _MOST_DEPTHS)
        depths = np.linspace(deepest, 0, count, endpoint=False).round().tolist()
    fixed = dict.fromkeys([full, *sorted(map(int, depths), reverse=True)])
    measurements = [Measurement({"depth": depth}) for depth in fixed]
    if info.exit_criteria or thresholds or criterion or min_depth:
        criterion = criterion or next(iter(info.exit_criteria), "gate-cdf")
        least = {"min_depth": min_depth} if min_depth else {}
        # An unknown criterion is refused by name when its first request is made.
        for threshold in dict.fromkeys(thresholds or THRESHOLDS.get(criterion, [1])):
            measurements.append(
                Measurement({"exit_criterion": criterion, "exit_threshold": threshold} | least)
            )
    return measurements


def deeper_than_full(measurements: list[Measurement]) -> list[Measurement]:
    """The deepest first."""
    return [each for each in measurements if not each.exits and each.value > measurements[0].value]


def run_measurements(
    scorer: Scorer,
    measurements: list[Measurement],
    passages: list[Passage],
    concurrency: int,
    least_rounds: int,
    say: Callable[[str], None],
) -> None:
    """A round gives all settings the same few passages. They come again if rounds are left."""
    parts = np.array_split(range(len(passages)), max(1, len(passages) // (_WAVES * concurrency)))
    rounds = max(least_rounds, len(parts))
    _, warm_up = scorer.score(passages[:concurrency], measurements[0].fields)
    round_seconds = warm_up * len(measurements) * len(parts[0]) / concurrency
    for round_ in range(rounds):
        minutes = math.ceil((rounds - round_) * round_seconds / 60)
        say(f"Running round {round_ + 1} of {rounds}; about {minutes:,} min left")
        part = [passages[index] for index in parts[round_ % len(parts)]]
        for measurement in measurements[:: -1 if round_ % 2 else 1]:
            scores, seconds = scorer.score(part, measurement.fields)
            measurement.seconds.append(seconds)
            measurement.tokens += sum(len(passage.scored) for passage in part)
            if round_ < len(parts):
                measurement.scores += scores
        round_seconds = sum(measurement.seconds[-1] for measurement in measurements)
