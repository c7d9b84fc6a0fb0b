"""What the engine has done lately: its throughput by the second, and its last steps."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from depthbatch.core.messages import Step
from depthbatch.core.protocol import StepTrace
from depthbatch.frontend.choice import Choice
from depthbatch.observe.explanations import Json

_KEPT_SECONDS = 60
_IDLE_SECONDS = 10
_STEPS = 160


class _Totals(NamedTuple):
    at: float
    busy_seconds: float
    tokens: int


class Throughput:
    """Samples the engine's running totals once a second."""

    def __init__(self, totals: Callable[[], tuple[float, int]]) -> None:
        self._totals = totals
        self._samples = deque([self._now()], maxlen=_KEPT_SECONDS + 1)

    def _now(self) -> _Totals:
        return _Totals(time.monotonic(), *self._totals())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._samples.append(self._now())

    def idle_share(self) -> float:
        return _idle(self._samples[max(0, len(self._samples) - _IDLE_SECONDS)], self._now())

    def history(self) -> Json:
        pairs = list(itertools.pairwise(self._samples))
        return {
            "tokens_per_s": [round((b.tokens - a.tokens) / (b.at - a.at), 1) for a, b in pairs],
            "idle": [round(_idle(a, b), 3) for a, b in pairs],
        }


def _idle(earlier: _Totals, later: _Totals) -> float:
    busy = max(0, later.busy_seconds - earlier.busy_seconds)  # a new engine counts from 0
    return max(0, 1 - busy / max(later.at - earlier.at, 1e-6))


class RecentSteps:
    """Steps are kept as they came, and laid out only when the page asks."""

    def __init__(self) -> None:
        # A step keeps the workloads of the sequences that it ended, since `choices` drops them.
        self._steps: deque[tuple[StepTrace, dict[int, str]]] = deque(maxlen=_STEPS)
        self._choices: Mapping[int, Choice] = {}

    def add(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self._choices = choices
        if step.trace and len(step.trace.seats):
            self._steps.append((step.trace, {}))
        for finished in step.output.finished:
            if self._steps and finished.timings.batch_size.max:
                self._steps[-1][1][finished.id] = finished.timings.workload

    def include(self, choices: Sequence[Choice]) -> bool:
        ids = {choice.request.id for choice in choices}
        return any(ids.intersection(trace.request_ids.tolist()) for trace, _ in self._steps)

    def grid(self, workloads: Sequence[str]) -> Json:
        """A cell for each seat in each step, as columns. `workload` is an index, or -1."""
        traces = [trace for trace, _ in self._steps]
        steps = np.repeat(np.arange(len(traces)), [len(trace.seats) for trace in traces])
        seats, loops, ids = (
            np.concatenate([steps[:0], *(getattr(trace, name) for trace in traces)])
            for name in ("seats", "loops", "request_ids")
        )
        _, first, rows = np.unique(steps << 32 | seats, return_index=True, return_counts=True)
        requests, request_of_cell = np.unique(ids[first], return_inverse=True)
        ended = {each: name for _, names in self._steps for each, name in names.items()}
        numbers = {name: number for number, name in enumerate(workloads)}

        def workload(request: int) -> int:
            choice = self._choices.get(request)
            return numbers.get(choice.request.workload if choice else ended.get(request, ""), -1)

        cells = {
            "step": steps[first],
            "seat": seats[first],
            "loop": loops[first],
            "rows": rows,
            "workload": np.array([workload(each) for each in requests.tolist()])[request_of_cell],
        }
        return {
            "columns": _STEPS,
            "cells": {name: column.tolist() for name, column in cells.items()},
            "step_ms": [round(1000 * (trace.ended - trace.began), 3) for trace in traces],
            "age_ms": round(1000 * (time.monotonic() - traces[-1].ended)) if traces else None,
        }
