"""The last steps, kept as they came and laid out only when the page asks."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from depthbatch.engine.messages import Step
from depthbatch.protocol import StepTrace
from depthbatch.text.choice import Choice
from depthbatch.timeline.explanations import Json

_STEPS = 160


class RecentSteps:
    def __init__(self) -> None:
        # Each with the workloads of the requests that it ended, which are then forgotten elsewhere.
        self._steps: deque[tuple[StepTrace, dict[int, str]]] = deque(maxlen=_STEPS)
        self._choices: Mapping[int, Choice] = {}

    def add(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self._choices = choices
        if step.trace and len(step.trace.seats):
            self._steps.append((step.trace, {}))
        for finished in step.output.finished:
            if self._steps and finished.timings.batch_size.max:
                self._steps[-1][1][finished.id] = finished.timings.workload

    def grid(self, workloads: Sequence[str]) -> Json:
        """A cell for each place in each step, as columns. `workload` is an index, or -1."""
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
            "place": seats[first],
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
