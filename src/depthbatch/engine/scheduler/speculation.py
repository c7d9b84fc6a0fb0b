"""How many rows a stream gets for drafts: the number that has taken the least time a kept token.

Whether drafts pay depends on the machine, the model, the batch and the text, so it is measured.
The best length of chain runs, and now and then another is tried. Trials may lose only a small share
of the time, so a length that is much worse is tried seldom and briefly.
"""

import math
from collections import defaultdict

import numpy as np

from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.options import EngineOptions
from depthbatch.core.sampling import MAX_CHAIN
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.means import Mean
from depthbatch.engine.steps import Layout, Report

_MOST_DECODES = 64  # past this, no device has rows to spare
_TRIAL_SHARE = 0.01
_FIRST_CREDIT, _MOST_CREDIT = 1.0, 4.0  # in the time of a token at the best length
_TRIAL_TOKENS = 8  # a stream, if it did not draft
_DECAY = 0.98  # for each such token


class _Contest:
    """Between the lengths of chain, for batches of about one size."""

    def __init__(self, lengths: list[int], loops: int) -> None:
        self._loops = loops
        self._rates = {length: Mean(_DECAY ** (1 / loops)) for length in lengths}  # of each stream
        self._tried_at = dict.fromkeys(lengths, 0)
        self.length = self._best = 1
        self._credit = _FIRST_CREDIT
        self._steps = self._since = 0  # in all, and when the length last changed

    def observe(self, tokens: float, seconds: float) -> None:
        self._steps += 1
        best_rate, run = self._rates[self._best].value, self._steps - self._since
        # For the first loops after a change, a chain is still filling.
        if run >= self._loops:
            self._rates[self.length].add(tokens, seconds)
        due = seconds * best_rate
        self._credit += _TRIAL_SHARE * due + (tokens - due) * (self.length != self._best)
        self._credit = min(self._credit, _MOST_CREDIT)
        if run % self._loops:
            return
        is_spent = self._credit < 0 and self.length != self._best and run >= 2 * self._loops
        if is_spent or run >= _TRIAL_TOKENS * self._loops:
            self._choose()

    def _choose(self) -> None:
        was_trial, self._tried_at[self.length] = self.length != self._best, self._steps
        length = self._best = max(self._rates, key=lambda length: self._rates[length].value)
        if not was_trial and self._credit >= _FIRST_CREDIT:
            others = (each for each in self._rates if each != self._best)
            length = min(others, key=self._tried_at.__getitem__)
        # A run that goes on needs no filling.
        self._since, self.length = self._steps - self._loops * (length == self.length), length


class Speculation:
    def __init__(self, layout: Layout, options: EngineOptions) -> None:
        self._layout = layout
        # Starting a token while others are mid-depth is what the depth policy is.
        possible = layout.can_draft and (layout.loops == 1 or options.policy == "depth")
        self._mode = options.speculation if possible else "off"
        self._held = np.zeros(layout.seats, np.int64)  # places that drafts may have
        self._longest = MAX_CHAIN if layout.loops == 1 else min(MAX_CHAIN, layout.loops)
        lengths = list(dict.fromkeys([1, self._longest, max(2, self._longest // 2 - 1)]))
        self._contests = defaultdict[int, _Contest](lambda: _Contest(lengths, layout.loops))

    def grant(self, batch: Batch, generating: Flags, spare_rows: int) -> Ints | None:
        """The chain's length for each stream. `spare_rows` are those that there are slots for."""
        decodes, length = batch.decodes, self._longest
        if self._mode == "off" or not len(decodes):
            return None
        if self._mode == "auto":
            contest = None if batch.chunks or batch.followers else self._contest(len(decodes))
            length = contest.length if contest else 1
        self._held[decodes] = 0
        if length == 1:
            return None
        places = self._layout.rows - max(batch.work.rows, int(self._held[generating].sum()))
        extra = min(length - 1, min(spare_rows, places) // len(decodes))
        if extra <= 0:
            return None
        self._held[decodes] = extra
        return np.full(len(decodes), 1 + extra)

    def observe(self, batch: Batch, report: Report, seconds: float) -> None:
        """Learn from a step and its time, the host's included."""
        if self._mode != "auto" or batch.chunks or batch.followers or seconds <= 0:
            return
        if contest := self._contest(decodes := len(batch.decodes)):
            tokens = len(report.tokens.seats) / decodes if report.tokens else 0.0
            contest.observe(tokens, seconds)

    def _contest(self, decodes: int) -> _Contest | None:
        if not 0 < decodes <= _MOST_DECODES:
            return None
        return self._contests[round(2 * math.log2(decodes))]
