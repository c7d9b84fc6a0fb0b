"""How many rows a stream gets for drafts: as many as pay, by measured costs and agreement."""

import numpy as np

from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.options import EngineOptions
from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.means import Mean
from depthbatch.engine.steps import MAX_CHAIN, Layout, Report

_LEAST_GAIN = 1.1  # covers noise, and the host's work for drafts, which the costs see only in part
_DEAREST_STEP = 2.0  # times that of one row; past it, rows are not nearly free
_MOST_DECODES = 64
_CHOICE_STEPS = 8
_PROBE_STEPS = 256  # while drafts don't pay, try them this often, since the text changes
_HOPED_AGREEMENT = 0.8  # of a draft by lookup
_HOPED_STEADY_SHARE = 0.3  # of the loops after the first, those that still change a draft


class Speculation:
    def __init__(self, layout: Layout, options: EngineOptions) -> None:
        self._layout = layout
        # Starting a token while others are mid-depth is what the depth policy is.
        possible = layout.loops == 1 or options.policy == "depth"
        self._mode = options.speculation if possible else "off"
        self.allowed = np.zeros(layout.seats, np.bool_)  # a grammar cannot follow a draft
        self._held = np.zeros(layout.seats, np.int64)  # places that drafts may have
        self._core, self._outer = StepCosts(layout.expert_share), StepCosts()
        self._depth, self._steady, self._kept = Mean(), Mean(), Mean(0.95)
        self._steps = self._decodes = 0
        self._length = 1

    def grant(self, batch: Batch, generating: Flags, spare_rows: int) -> Ints | None:
        """The chain's length for each stream. `spare_rows` are those that there are slots for."""
        decodes = batch.decodes
        if self._mode == "off" or not len(decodes):
            return None
        length = self._choose(batch)
        self._held[decodes] = 0
        if length == 1:
            return None
        places = self._layout.rows - max(batch.work.rows, int(self._held[generating].sum()))
        extra = min(length - 1, min(spare_rows, places) // len(decodes))
        if extra <= 0:
            return None
        self._held[decodes] = extra * self.allowed[decodes]
        chains: Ints = 1 + self._held[decodes]
        return chains

    def observe(self, work: Work, report: Report) -> None:
        """Learn from a step that carried no prompt."""
        if self._mode != "auto" or work.decodes > _MOST_DECODES:
            return
        if rows := report.core_rows:
            context = work.decode_context * rows // work.decodes
            self._core.observe(Work(rows, 0, context), report.core_seconds)
        if report.head_rows:
            self._outer.observe(Work(report.head_rows), report.outer_seconds)
        if report.tokens:
            self._depth.add(int(report.tokens.depths.sum()), len(report.tokens.depths))
        if (drafting := report.drafting) and drafting.final:
            self._steady.add(drafting.steady_loops, drafting.final)
            made, kept = drafting.counts
            # A chain ends at its first wrong draft, and those behind that one were never judged.
            self._kept.add(int(kept.sum()), int(kept.sum() + np.count_nonzero(kept < made)))

    def _choose(self, batch: Batch) -> int:
        longest = MAX_CHAIN if self._layout.loops == 1 else min(MAX_CHAIN, self._layout.loops)
        if self._mode == "on":
            return longest
        decodes = len(batch.decodes)
        if batch.chunks or batch.followers or decodes > _MOST_DECODES or not self._outer.steps:
            return 1
        self._steps += 1
        if decodes != self._decodes or self._steps % _CHOICE_STEPS == 0:
            hopeful = self._steps % _PROBE_STEPS < _CHOICE_STEPS
            self._decodes, self._length = decodes, self._best_length(batch.work, longest, hopeful)
        return self._length

    def _best_length(self, work: Work, longest: int, hopeful: bool) -> int:
        context, depth = work.decode_context // work.decodes, self._depth.value or 1

        def costs(rows: int) -> tuple[float, float]:
            return self._core.predict(Work(rows, 0, rows * context)), self._outer.predict(
                Work(rows)
            )

        core, outer = costs(work.decodes)
        best, least = 1, (depth * core + outer) / _LEAST_GAIN
        dearest = _DEAREST_STEP * sum(costs(1))
        for length in range(2, longest + 1):
            if (step := sum(costs(work.decodes * length))) > dearest:
                break
            if (seconds := step * self._steps_a_token(length, depth, hopeful)) < least:
                best, least = length, seconds
        return best

    def _steps_a_token(self, length: int, depth: float, hopeful: bool) -> float:
        if self._layout.loops == 1:
            hoped = _HOPED_AGREEMENT if hopeful or not self._steady.value else 0.0
            return 1 / sum(max(self._kept.value, hoped) ** count for count in range(length))
        hoped = 1 + _HOPED_STEADY_SHARE * (depth - 1)
        steady = min(self._steady.value, hoped) if hopeful else self._steady.value
        # A token waits for its draft to hold, and for room in the chain: a soft maximum of the two.
        return float(((steady or hoped) ** 5 + (depth / length) ** 5) ** 0.2)
