"""Whether a token has looped enough."""

import numpy as np

from depthbatch.core.arrays import Flags, Floats, Ints
from depthbatch.core.protocol import Request
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.steps import Layout

_NONE, _GATE_CDF, _LATENT_DIFF, _COSINE = range(4)
_CODES = {"gate-cdf": _GATE_CDF, "latent-diff": _LATENT_DIFF, "cosine": _COSINE}


class ExitRules:
    """Each request's own rule, applied to what the model computed."""

    def __init__(self, layout: Layout) -> None:
        self._criterion = np.zeros(layout.seats, np.int64)
        self._threshold = np.zeros(layout.seats)
        self._min_depth = np.zeros(layout.seats, np.int64)
        self._staying = np.ones(layout.hidden_states, np.float32)  # the chance of no exit so far
        self.in_use = False  # whether any seat has a rule

    def seat(self, seat: int, request: Request) -> None:
        self._criterion[seat] = _NONE
        if rule := request.exit_rule:
            self._criterion[seat] = _CODES[rule.criterion]
            self._threshold[seat], self._min_depth[seat] = rule.threshold, rule.min_depth
        self.in_use = bool(self._criterion.any())

    def decide(
        self,
        rows: RowBatch,
        tokens: Ints,
        before: Floats,
        after: Floats,
        gate: Floats | None = None,
    ) -> Flags:
        criteria, exits = self._criterion[rows.seats], np.zeros(len(rows), np.bool_)
        if not criteria.any():
            return exits
        thresholds = self._threshold[rows.seats]
        # A zero state makes 0/0, which meets no rule.
        with np.errstate(all="ignore"):
            if gate is not None:
                staying = np.where(rows.loops == 0, np.float32(1), self._staying[rows.hidden])
                staying *= (1 / (1 + np.exp(gate[:, 0].astype(np.float64)))).astype(np.float32)
                self._staying[rows.hidden] = staying
                exits |= (criteria == _GATE_CDF) & (1 - staying >= thresholds)
            if (chosen := criteria == _LATENT_DIFF).any():
                old, new = before[chosen].astype(np.float64), after[chosen].astype(np.float64)
                exits[chosen] = _length(new - old) / _length(new) < thresholds[chosen]
            if (chosen := criteria == _COSINE).any():
                old, new = before[chosen].astype(np.float64), after[chosen].astype(np.float64)
                cosine = (old * new).sum(axis=1) / (_length(old) * _length(new))
                exits[chosen] = 1 - cosine < thresholds[chosen]
        exits &= rows.loops + 1 >= self._min_depth[rows.seats]
        return exits


def _length(vectors: Floats) -> Floats:
    lengths: Floats = np.sqrt((vectors * vectors).sum(axis=1))
    return lengths
