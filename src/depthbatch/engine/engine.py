"""The step loop."""

import dataclasses
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from depthbatch.protocol import Finished, FinishReason, Output, Request
from depthbatch.runner.grammars import Grammars
from depthbatch.scheduler.scheduler import Scheduler
from depthbatch.steps import Runner
from depthbatch.timeline.timings import Timings

_POLL_SECONDS = 0.001


@functools.lru_cache(maxsize=32)
def _compiler(grammar: str) -> ThreadPoolExecutor:
    """A thread for each grammar, so that many choices of a large one delay no other."""
    return ThreadPoolExecutor(1, "grammar")


class Engine:
    """Not thread-safe. Requests may be submitted and aborted between any two steps."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, grammars: Grammars | None = None
    ) -> None:
        self.scheduler = scheduler
        self._runner, self._grammars = runner, grammars
        self._compiling: dict[int, tuple[Request, Future[Any]]] = {}
        self._never_queued: list[Finished] = []

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._compiling or self._never_queued)

    @property
    def idle_seconds(self) -> float:
        """How long the caller may sleep before the next step, which never waits by itself."""
        wake_at = self.scheduler.wake_at
        if self._never_queued or (wake_at is None and self.scheduler.busy):
            return 0.0
        seconds = _POLL_SECONDS if wake_at is None else max(0.0, wake_at - time.monotonic())
        return min(seconds, _POLL_SECONDS) if self._compiling else seconds

    def submit(self, request: Request, arrived: float | None = None) -> None:
        if request.grammar is None:
            self.scheduler.submit(request, arrived)
        elif self._grammars is None:
            raise ValueError("this engine follows no grammars")
        else:
            compiled = _compiler(request.grammar).submit(self._grammars.compile, request.grammar)
            self._compiling[request.id] = request, compiled

    def abort(self, request_id: int) -> None:
        if request_id in self._compiling:
            request, compiled = self._compiling.pop(request_id)
            compiled.cancel()
            self._end_unqueued(request, "abort")
        self.scheduler.abort(request_id)

    def step(self) -> Output:
        if self._grammars and self._compiling:
            self._queue_compiled(self._grammars)
        report = self._runner.run(self.scheduler.plan())
        if report:
            self.scheduler.reconcile(report)
        output = self.scheduler.take_output()
        for index, finished in enumerate(output.finished):
            if self._grammars and (error := self._grammars.remove(finished.id)):
                output.finished[index] = dataclasses.replace(finished, error=error)
        if self._never_queued:
            output.finished += self._never_queued
            self._never_queued = []
        return output

    def _queue_compiled(self, grammars: Grammars) -> None:
        for request, compiled in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[request.id]
            if error := compiled.exception():
                self._end_unqueued(request, "error", str(error))
            else:
                grammars.add(request.id, compiled.result())
                self.scheduler.submit(request)

    def _end_unqueued(
        self, request: Request, reason: FinishReason, error: str | None = None
    ) -> None:
        timings = Timings(workload=request.workload)
        self._never_queued.append(Finished(request.id, reason, timings, 0, error=error))
