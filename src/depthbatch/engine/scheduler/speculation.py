"""How many rows a stream gets for drafts: the number that has taken the least time a kept token.

Whether drafts pay depends on the machine, the model, the batch and the text, so it is measured.
The best length of chain runs, and now and then another is tried. Trials may lose only a small share
of the time, so a length that is much worse is tried seldom and briefly.
"""

import itertools
import math

import numpy as np

from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.options import EngineOptions
from depthbatch.core.sampling import MAX_CHAIN
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.means import Mean
from depthbatch.engine.steps import Layout, Report

_MOST_DECODES = 64  # past this, no device has rows to spare
_TRIAL_SHARE = 0.006
_TRIAL_CREDIT = 1.5  # that starts one, in the time of a token at the best length
_LEAST_TOKENS, _TRIAL_TOKENS = 3, 8  # of a run, for each stream if it did not draft
_DECAY = 0.995  # for each such token
_RIVALS_DECAY = 0.98  # for each run of another length
_OUTLIER = 4  # times the step before
_SIZES = {count: round(2 * math.log2(count)) for count in range(1, _MOST_DECODES + 1)}


class _Contest:
    """Between the lengths of chain, for batches of about one size."""

    def __init__(self, lengths: list[int], loops: int, first: int) -> None:
        self.length = self.best = first
        self._loops = loops
        # Tokens a second, of each stream.
        self._rates = {length: Mean(_DECAY ** (1 / loops)) for length in lengths}
        self._last = dict.fromkeys(lengths, 0.0)  # each one's latest step, in seconds
        self._rivals = itertools.cycle(lengths)
        self._credit, self._best_rate = _TRIAL_CREDIT, 0.0
        self._run = 0  # steps since the last choice

    def observe(self, tokens: float, seconds: float, had_drafts: bool) -> None:
        # A lookup that finds nothing makes a plain step, which says nothing of drafts.
        length = self.length if had_drafts or self._loops > 1 else 1
        # A step that lost its core to another process says little, and so does a first one.
        previous, self._last[length] = self._last[length], seconds
        if previous and self._run >= 0:
            self._rates[length].add(tokens, min(seconds, _OUTLIER * previous))
        due = seconds * self._best_rate
        self._credit += _TRIAL_SHARE * due
        if length != self.length:
            return
        self._run += 1
        if is_trial := self.length != self.best:
            self._credit += tokens - due
        if self._run >= _LEAST_TOKENS * self._loops and self._run % self._loops == 0:
            is_losing = self._credit < 0 if is_trial else self._fastest() != self.best
            if is_losing or self._run >= _TRIAL_TOKENS * self._loops:
                self._choose(is_trial)

    def _fastest(self) -> int:
        return max(self._rates, key=lambda length: self._rates[length].value)

    def _choose(self, was_trial: bool) -> None:
        length = self.best = self._fastest()
        self._best_rate = self._rates[length].value
        for rival, rate in self._rates.items():  # the text and the machine change
            rate.fade(_RIVALS_DECAY if rival != self.length else 1)
        if was_trial:  # one that was lucky earns no more of them
            self._credit = min(self._credit, _TRIAL_CREDIT / 2)
        elif self._credit >= _TRIAL_CREDIT:
            length = next(rival for rival in self._rivals if rival != self.best)
        # After a change, a looped model's chain takes a token's time to fill.
        filling = (self._loops - 1) * (length != self.length)
        self._credit -= filling / self._loops * was_trial
        self._run, self.length = -filling, length


class Speculation:
    def __init__(self, layout: Layout, options: EngineOptions) -> None:
        self._layout = layout
        # Starting a token while others are mid-depth is what the depth policy is.
        possible = layout.can_draft and (layout.loops == 1 or options.policy == "depth")
        self._mode = options.speculation if possible else "off"
        self._held = np.zeros(layout.seats, np.int64)  # places that drafts may have
        self._longest = MAX_CHAIN if layout.loops == 1 else min(MAX_CHAIN, layout.loops)
        self._lengths = list(dict.fromkeys([1, self._longest, max(2, self._longest // 2 - 1)]))
        self._contests: dict[int, _Contest] = {}  # by size of batch, in half octaves

    def grant(self, batch: Batch, generating: Flags, spare_rows: int) -> Ints | None:
        """The chain's length for each stream. `spare_rows` are those that there are slots for."""
        decodes, length = batch.decodes, self._longest
        if self._mode == "off" or not len(decodes):
            return None
        if self._mode == "auto":
            length = self._choose(batch)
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
            had_drafts = report.core_rows > decodes
            contest.observe(tokens, seconds, had_drafts)

    def _choose(self, batch: Batch) -> int:
        # Drafts would lengthen a step that was sized to the limit of what a stream bears.
        if (
            batch.followers
            or batch.is_for_target
            or not (contest := self._contest(len(batch.decodes)))
        ):
            return 1
        return contest.best if batch.chunks else contest.length

    def _contest(self, decodes: int) -> _Contest | None:
        if not 0 < decodes <= _MOST_DECODES:
            return None
        if (size := _SIZES[decodes]) not in self._contests:
            # It starts from the nearest size's winner. Else it drafts if rows are likely to be
            # free, or if drafts are looked up, which makes none for a text that doesn't repeat.
            loops = self._layout.loops
            first = self._longest if loops == 1 or decodes == 1 else 1
            if near := [other for other in self._contests if abs(other - size) <= 2]:
                first = self._contests[min(near, key=lambda other: abs(other - size))].best
            self._contests[size] = _Contest(self._lengths, loops, first)
        return self._contests[size]
