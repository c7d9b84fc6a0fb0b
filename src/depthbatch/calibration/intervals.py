"""A setting's figures beside full depth, with 95% bootstrap intervals.

Tokens of one passage are not independent, so whole passages are resampled; for speed, rounds.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from depthbatch.calibration.sweep import Measurement

_RESAMPLES = 2000


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def ratio_of_sums(above: ArrayLike, below: ArrayLike) -> Interval:
    tops, bottoms = np.asarray(above, float), np.asarray(below, float)
    random = np.random.default_rng(0)
    picks = (random.integers(len(tops), size=len(tops)) for _ in range(_RESAMPLES))
    low, high = np.percentile(
        [tops[pick].sum() / bottoms[pick].sum() for pick in picks], [2.5, 97.5]
    )
    return Interval(float(tops.sum() / bottoms.sum()), float(low), float(high))


def speedup(measurement: Measurement, base: Measurement) -> Interval:
    """The geometric mean of the ratios within rounds."""
    logs = np.log(np.divide(base.seconds, measurement.seconds))
    return Interval._make(np.exp(ratio_of_sums(logs, np.ones_like(logs))).tolist())


def added_loss(measurement: Measurement, full: Measurement, part: slice = slice(None)) -> Interval:
    """In nats a token."""
    pairs = list(zip(measurement.scores[part], full.scores[part], strict=True))
    added = [(own.losses - base.losses).sum(dtype=float) for own, base in pairs]
    return ratio_of_sums(added, [len(own.losses) for own, _ in pairs])


def figures(measurement: Measurement, full: Measurement) -> dict[str, Interval]:
    counts = [len(own.losses) for own in measurement.scores]
    pairs = zip(measurement.scores, full.scores, strict=True)
    agreeing = [np.count_nonzero(own.best_tokens == base.best_tokens) for own, base in pairs]
    return {
        "mean_depth": ratio_of_sums([own.depths.sum() for own in measurement.scores], counts),
        "speedup": speedup(measurement, full),
        "loss": ratio_of_sums([own.losses.sum(dtype=float) for own in measurement.scores], counts),
        "added_loss": added_loss(measurement, full),
        "agreement": ratio_of_sums(agreeing, counts),
    }
