"""One workload's requests in the scheduler: its queue, its window and its seats."""

import math
from collections import OrderedDict

import numpy as np

from depthbatch.options import Policy
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.overload import Overload
from depthbatch.scheduler.waiting import WaitingLine
from depthbatch.timeline.waits import WaitClock, add_seconds
from depthbatch.workloads import Workload


class Lane:
    def __init__(self, name: str, workload: Workload, policy: Policy, seats: int) -> None:
        self.name, self.workload = name, workload
        self.is_named = True  # until a reload drops it
        self.line = WaitingLine()
        self.seated: dict[Job, None] = {}
        self.seats = np.zeros(seats, np.bool_)
        self.unstarted: OrderedDict[Job, None] = OrderedDict()  # seated or not, oldest first
        self.clock = WaitClock()
        self.overload = Overload()
        self.credit = 0.0  # seconds of its minimum share that were too few to run anything
        self.locked_out = 0.0  # seconds of its minimum share that passed while it had no seat
        self.shield = 0.0  # seconds that it may run before a higher priority can unseat it
        self._policy = policy
        self._last_arrival = -math.inf

    @property
    def limit(self) -> int:
        if self._policy == "none":
            return 1
        return min(self.workload.max_batch_size or len(self.seats), len(self.seats))

    @property
    def window_closes(self) -> float:
        """When those in line may go. A full batch need not wait."""
        if len(self.line) >= self.limit - len(self.seated) or self.line.oldest.timeline.preemptions:
            return -math.inf
        return self.line.oldest.held_until

    @property
    def has_gathered(self) -> bool:
        """Whether those in line are there for a window's sake, and not for lack of room."""
        oldest = self.line.oldest
        was_held = oldest.held_until > oldest.timeline.arrived and not oldest.timeline.preemptions
        return was_held and self.clock.cause in ("window", "step")

    @property
    def times_out(self) -> float:
        if not self.unstarted or self.workload.queue_timeout_ms is None:
            return math.inf
        return next(iter(self.unstarted)).timeline.arrived + self.workload.queue_timeout_ms / 1000

    def longest_wait(self, now: float) -> float:
        return now - next(iter(self.unstarted)).held_until if self.unstarted else 0.0

    def arrive(self, job: Job, now: float) -> None:
        arrived = job.timeline.arrived
        job.held_until = arrived + self._window(arrived)
        if not self.line:
            self.clock.blame("step", now)
        # Until now the engine was in a step, which matters only if nothing else was in the way.
        cause = self.clock.cause
        job.timeline.causes["step" if cause == "window" else cause] = now - arrived
        self._last_arrival = arrived
        self.unstarted[job] = None
        self.enter_line(job, now)

    def enter_line(self, job: Job, now: float, first: bool = False) -> None:
        self.line.add(job, first)
        job.clock_reading = self.clock.read(now)

    def leave_line(self, job: Job, now: float, served: bool) -> None:
        self.line.remove(job, served)
        before, timeline = job.clock_reading, job.timeline
        waits = {cause: t - before.get(cause, 0.0) for cause, t in self.clock.read(now).items()}
        if any(waits.get(cause) for cause in ("places", "cache", "priority", "batch")):
            timeline.holders = self.clock.holders
        if timeline.preemptions:
            waits = {"preemption": sum(waits.values())}
        add_seconds(timeline.causes, waits)

    def sit(self, job: Job) -> None:
        self.seated[job] = None
        self.seats[job.seat] = True
        self.line.seats_held[job.request.owner] += 1

    def stand(self, job: Job) -> None:
        del self.seated[job]
        self.seats[job.seat] = False
        self.line.seats_held[job.request.owner] -= 1
        if not self.seated:
            self.credit = self.shield = 0.0

    def _window(self, arrived: float) -> float:
        workload = self.workload
        if self._policy == "static":
            return workload.static_wait_ms / 1000
        window = workload.window_ms / 1000
        # Company is likely if another request came just now, and is still here.
        likely = bool(self.line or self.seated) and 0 < arrived - self._last_arrival <= window
        return window if likely or not workload.adaptive_window else 0.0
