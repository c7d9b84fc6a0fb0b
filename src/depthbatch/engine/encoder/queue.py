"""An encoder's requests of one workload and one size: its window, and what goes into a step."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import Floats
from depthbatch.core.encoding import EncodeRequest
from depthbatch.core.options import Policy
from depthbatch.core.protocol import Finished, FinishReason
from depthbatch.core.workloads import Workload, timeout_at
from depthbatch.observe.stopwatch import Timeline
from depthbatch.observe.waits import Reading, WaitClock


class Job:
    """A request in the engine."""

    def __init__(self, request: EncodeRequest, arrived: float, queue: "EncoderQueue") -> None:
        self.request, self.queue, self.timeline = request, queue, Timeline(arrived)
        self.bounds = [0, *request.lengths.cumsum().tolist()]  # of each text's tokens
        self.taken = 0  # texts that have gone into steps
        self.results: list[Floats] = []
        self.clock_reading = Reading()

    @property
    def texts(self) -> int:
        return len(self.bounds) - 1

    def finished(self, reason: FinishReason, now: float, error: str | None = None) -> Finished:
        timeline, waited = self.timeline, self.queue.clock.read(now, 0)
        waited.subtract(self.clock_reading)
        # The clock counts all of its queue's steps. Those that it was in are counted already.
        waited["cause", "prompts.ahead"] -= timeline.busy_seconds
        for (_, cause), seconds in waited.items():
            timeline.add(cause, seconds)
        timings = timeline.timings(now, self.request.workload, 1)
        results = np.concatenate(self.results) if reason == "stop" else None
        return Finished(
            self.request.id, reason, timings, 0, timeline.explanation(), error=error, pooled=results
        )


class Piece(NamedTuple):
    """A run of a request's texts."""

    job: Job
    first: int
    end: int

    @property
    def tokens(self) -> slice:
        return slice(self.job.bounds[self.first], self.job.bounds[self.end])


@dataclass(eq=False)
class EncoderStep:
    pieces: list[Piece]
    rows: int
    sublayer: int = 0  # the next to run
    seconds: float = 0.0
    parked: list[Floats] = field(default_factory=list)  # while another step has the stage


class EncoderQueue:
    """Requests that fit one step have a queue apart from the large ones, and go before them."""

    def __init__(self, workload: Workload, is_large: bool, policy: Policy, rows: int) -> None:
        self.workload, self.is_large = workload, is_large
        self.step: EncoderStep | None = None
        self.clock = WaitClock()
        self.unstarted: OrderedDict[Job, None] = OrderedDict()  # oldest first
        self.jobs = 0
        self.held_until = -math.inf  # by its window
        self._policy, self._rows = policy, rows
        self._lines: dict[str, deque[Job]] = {}  # by API key; the one served longest ago is first
        self._tokens = self._texts = 0  # that no step has taken
        self._last_arrival = self._window_ends = -math.inf

    @property
    def ready_at(self) -> float:
        if not self._lines:
            return -math.inf if self.step else math.inf
        is_full = self._tokens >= self._rows or self._texts >= self._most_texts
        return -math.inf if self.step or is_full or self.is_large else self.held_until

    @property
    def times_out(self) -> float:
        if not self.unstarted:
            return math.inf
        return timeout_at(self.workload, next(iter(self.unstarted)).timeline.arrived)

    @property
    def next_rows(self) -> int:
        return self.step.rows if self.step else min(self._tokens, self._rows)

    @property
    def _most_texts(self) -> float:
        return 1 if self._policy == "none" else self.workload.max_batch_size or math.inf

    def add(self, job: Job, now: float, worth_waiting: float) -> None:
        """`worth_waiting` is the time that sharing a step saves."""
        arrived, is_static = job.timeline.arrived, self._policy == "static"
        window = (self.workload.static_wait_ms if is_static else self.workload.window_ms) / 1000
        if not self._lines:
            self._window_ends = arrived + window
        self.held_until = self._window_ends
        if self.workload.adaptive_window and not is_static:
            # Company is likely if another request came just now, and is still here.
            is_likely = self.jobs and arrived - self._last_arrival <= worth_waiting
            self.held_until = min(self._window_ends, arrived + worth_waiting * is_likely)
        self._last_arrival = arrived
        self._lines.setdefault(job.request.owner, deque()).append(job)
        self.unstarted[job] = None
        self.jobs += 1
        self._tokens += job.bounds[-1]
        self._texts += job.texts
        job.timeline.add("step", now - arrived)
        job.clock_reading = self.clock.read(now, 0)

    def remove(self, job: Job) -> None:
        self.unstarted.pop(job, None)
        self.jobs -= 1
        if job.taken < job.texts:
            line = self._lines[job.request.owner]
            line.remove(job)
            self._take(job, job.texts)
            if not line:
                del self._lines[job.request.owner]

    def open_step(self, now: float) -> EncoderStep:
        """API keys take turns. So do the large requests of one key, a step each."""
        step, texts = EncoderStep([], 0), 0
        while self._lines:
            owner, line = next(iter(self._lines.items()))
            job, first = line[0], line[0].taken
            end, room = first, self._rows - step.rows + job.bounds[first]
            while end < job.texts and texts < self._most_texts:
                if texts and job.bounds[end + 1] > room:  # a longer text has a step to itself
                    break
                end, texts = end + 1, texts + 1
            if end == first:
                break
            step.pieces.append(Piece(job, first, end))
            step.rows += self._take(job, end)
            if job.timeline.started is None:
                job.timeline.started = now
                del self.unstarted[job]
            del self._lines[owner]
            if end == job.texts:
                line.popleft()
            elif self.is_large:
                line.rotate(-1)
            if line:
                self._lines[owner] = line
        self._window_ends = self.held_until = -math.inf  # those left over have waited already
        self.step = step
        return step

    def _take(self, job: Job, end: int) -> int:
        tokens = job.bounds[end] - job.bounds[job.taken]
        self._tokens -= tokens
        self._texts -= end - job.taken
        job.taken = end
        return tokens
