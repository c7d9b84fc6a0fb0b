"""One encoder's requests, from their arrival to their results. `sharing.py` says when it runs."""

import time

import numpy as np

from depthbatch.core.arrays import Floats
from depthbatch.core.encoding import EncodeRequest
from depthbatch.core.messages import ModelLoad
from depthbatch.core.options import Policy
from depthbatch.core.protocol import Finished, FinishReason, WorkloadLoad
from depthbatch.core.workloads import Workload, Workloads
from depthbatch.engine.encoder.queue import EncoderQueue, EncoderStep, Job
from depthbatch.engine.encoder.runner import EncoderRunner


class EncoderEngine:
    def __init__(
        self, runner: EncoderRunner, policy: Policy, rows: int, workloads: Workloads
    ) -> None:
        self.finished: list[Finished] = []  # for the caller to take
        self.queues: dict[tuple[str, bool], EncoderQueue] = {}  # by workload and size
        self.jobs: dict[int, Job] = {}
        self._runner, self._policy, self._rows = runner, policy, rows
        self._busy_seconds = 0.0
        self.set_workloads(workloads)

    @property
    def load(self) -> ModelLoad:
        workloads: dict[str, WorkloadLoad] = {}
        for (name, _), queue in self.queues.items():
            running, waiting, _ = workloads.get(name, WorkloadLoad())
            unstarted = len(queue.unstarted)
            workloads[name] = WorkloadLoad(running + queue.jobs - unstarted, waiting + unstarted)
        return ModelLoad(self._busy_seconds, workloads)

    def set_workloads(self, workloads: Workloads) -> None:
        """A workload that is no longer named keeps its settings, for the requests that it has."""
        for name, workload in workloads.items():
            for is_large in (False, True):
                queue = EncoderQueue(workload, is_large, self._policy, self._rows)
                self.queues.setdefault((name, is_large), queue).workload = workload

    def submit(self, request: EncodeRequest, arrived: float, now: float) -> EncoderQueue:
        if (request.workload, False) not in self.queues:  # a reload dropped it on its way here
            self.set_workloads({request.workload: Workload()})
        is_large = len(request.tokens) > self._rows
        queue = self.queues[request.workload, is_large]
        job = self.jobs[request.id] = Job(request, arrived, queue)
        queue.add(job, now, self._runner.fixed_seconds)
        return queue

    def abort(self, request_id: int) -> None:
        if job := self.jobs.get(request_id):
            self._finish(job, "abort", time.monotonic())
            step = job.queue.step
            if step and not any(piece.job.request.id in self.jobs for piece in step.pieces):
                self._runner.drop(step)
                job.queue.step = None

    def time_out(self, queue: EncoderQueue, now: float) -> None:
        while queue.times_out <= now:
            self._finish(next(iter(queue.unstarted)), "timeout", now)

    def next_seconds(self, queue: EncoderQueue) -> float:
        """Of the sublayer that the queue would run next."""
        return self._runner.next_seconds(queue.next_rows, queue.step.sublayer if queue.step else 0)

    def run(self, queue: EncoderQueue, now: float, until: float) -> None:
        step = queue.step or queue.open_step(now)
        results = self._runner.run(step, until)
        ended = time.monotonic()
        step.seconds += ended - now
        self._busy_seconds += ended - now
        if results is not None:
            queue.step = None
            self._deliver(step, results, ended)

    def _deliver(self, step: EncoderStep, results: Floats, now: float) -> None:
        is_sound, row = np.isfinite(results.sum(1)).tolist(), 0
        for piece in step.pieces:
            job, rows = piece.job, slice(row, row + piece.end - piece.first)
            timeline, row = job.timeline, rows.stop
            if job.request.id not in self.jobs:
                continue
            own = step.seconds * (piece.tokens.stop - piece.tokens.start) / step.rows
            timeline.add("own_prompt", own)
            timeline.add("prompts", step.seconds - own)
            timeline.busy_seconds += step.seconds
            timeline.steps += 1
            timeline.first_batch = timeline.first_batch or len(results)
            timeline.batch_total += len(results)
            timeline.largest_batch = max(timeline.largest_batch, len(results))
            job.results.append(results[rows])
            if not all(is_sound[rows]):
                index = piece.first + is_sound[rows].index(False)
                self._finish(
                    job, "error", now, f"the model's result for input {index} is not finite"
                )
            elif piece.end == job.texts:
                self._finish(job, "stop", now)

    def _finish(self, job: Job, reason: FinishReason, now: float, error: str | None = None) -> None:
        del self.jobs[job.request.id]
        job.queue.remove(job)
        self.finished.append(job.finished(reason, now, error))
