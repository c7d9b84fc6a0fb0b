"""The step loop."""

import dataclasses
import time
from collections.abc import Callable

from depthbatch.core.protocol import Output, Request
from depthbatch.core.workloads import Workloads
from depthbatch.engine.compiler import GrammarCompiler
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.steps import Runner

_POLL_SECONDS = 0.001


class Engine:
    """Not thread-safe. Requests may be submitted and aborted between any two steps.

    They may also be from `listen`, which is called between the layers of a long step.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Runner, grammars: Grammars | None = None
    ) -> None:
        self.scheduler, self._runner = scheduler, runner
        self._compiler = GrammarCompiler(scheduler, grammars) if grammars else None
        self.listen: Callable[[], None] = lambda: None
        self.is_outranked: Callable[[], bool] = lambda: False  # by another model's work

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    @property
    def idle_seconds(self) -> float:
        """How long the caller may sleep before the next step, which never waits by itself."""
        if self._compiler and self._compiler.busy and not self.scheduler.running:
            return _POLL_SECONDS
        if (wake_at := self.scheduler.wake_at) is None:
            return 0.0 if self.scheduler.busy else _POLL_SECONDS
        return max(0.0, wake_at - time.monotonic())

    @property
    def is_ready(self) -> bool:
        """Whether it has a step to run now."""
        if self._compiler:
            self._compiler.poll()
        return self.busy and not self.idle_seconds

    def set_workloads(self, workloads: Workloads) -> None:
        self.scheduler.set_workloads(workloads)

    def submit(self, request: Request, arrived: float | None = None) -> None:
        if request.grammar is not None and not self._compiler:
            raise ValueError("this engine follows no grammars")
        self.scheduler.submit(request, arrived)
        if request.grammar is not None and self._compiler:
            self._compiler.hold(request.id)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> Output:
        if self._compiler:
            self._compiler.poll()
        report = self._runner.run(self.scheduler.plan(self._should_stop))
        if report:
            self.scheduler.reconcile(report)
        return self.take_output()

    def take_output(self) -> Output:
        output = self.scheduler.take_output()
        for index, finished in enumerate(output.finished):
            failed = finished.reason == "error"
            if self._compiler and (error := self._compiler.forget(finished.id, failed)):
                output.finished[index] = dataclasses.replace(finished, reason="error", error=error)
        return output

    def _should_stop(self) -> bool:
        self.listen()
        if self._compiler:
            self._compiler.poll()
        return self.scheduler.wants_to_step_in() or self.is_outranked()
