"""The step loop."""

from depthbatch.protocol import Output, Request
from depthbatch.scheduler.scheduler import Scheduler
from depthbatch.steps import Runner


class Engine:
    """Not thread-safe. Requests may be submitted and aborted between any two steps."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self._runner = runner

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def submit(self, request: Request) -> None:
        self.scheduler.submit(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> Output:
        report = self._runner.run(self.scheduler.plan())
        if report:
            self.scheduler.reconcile(report)
        return self.scheduler.take_output()
