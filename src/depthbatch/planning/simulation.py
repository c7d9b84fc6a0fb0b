"""One server under some traffic, on a simulated clock."""

import math
from dataclasses import dataclass, replace

from depthbatch.bench.schedule import Record, Schedule
from depthbatch.bench.traffic import Traffic
from depthbatch.core.errors import RequestError
from depthbatch.core.protocol import Finished, Request
from depthbatch.planning.machine import Machine
from depthbatch.planning.repeats import RepeatingScheduler
from depthbatch.planning.requests import RequestMaker
from depthbatch.planning.simulated_runner import SimulatedRunner


@dataclass(slots=True)
class Served:
    """What a `Record` does not hold."""

    workload: str
    depth: int
    mean_depth: float = 0


class Simulation:
    def __init__(self, machine: Machine, traffic: list[Traffic], repeats: bool = True) -> None:
        """Without `repeats`, the scheduler plans every step."""
        self.busy_seconds, self.steps = 0.0, 0
        self.served: dict[Record, Served] = {}  # all but the invalid
        self._machine, self._repeats = machine, repeats
        # Keeping prefixes is most of the host's work for a prompt, and is no use if none recur.
        recur = any(each.shares_prefixes for each in traffic)
        options = replace(
            machine.options,
            speculation="off",
            prefix_caching=machine.options.prefix_caching and recur,
        )
        self._runner = SimulatedRunner(
            machine, lambda count: self._scheduler.cache.pool.take(count)
        )
        self._scheduler: RepeatingScheduler = RepeatingScheduler(
            machine.served_layout, options, lambda: self._runner.now, machine.info.workloads
        )
        prepare = RequestMaker(machine.checkpoint, machine.info)
        self._schedule = Schedule(traffic, 0, {}, prepare, prepare_ahead=False)
        self._open: dict[int, Record] = {}

    def run(self) -> list[Record]:
        schedule, scheduler, runner = self._schedule, self._scheduler, self._runner
        while not schedule.done:
            self._listen()
            plan, began = scheduler.plan(self._should_stop), runner.now
            until = min(schedule.next_due, scheduler.next_deadline)
            if plan:
                steps = scheduler.steady_steps if self._repeats else 1
                report = runner.run(plan, steps, scheduler.cache.available, until)
                scheduler.reconcile_steps(report, runner.codas)
                self.busy_seconds += runner.now - began
                self.steps += report.steps
            ended = scheduler.take_output().finished
            for finished in ended:
                self._finish(finished)
            if not (plan or ended or schedule.done):
                if until == math.inf:
                    raise RuntimeError(
                        "the scheduler has requests, and neither a plan nor a deadline"
                    )
                runner.now = max(runner.now, until)
        for request_id, record in self._open.items():
            self._deliver(record, request_id)
        schedule.cancel_open(runner.now + self._machine.costs.transit)
        return schedule.records

    def _listen(self) -> None:
        for record, request in self._schedule.take_due(self._runner.now):
            self._submit(record, request)

    def _should_stop(self) -> bool:
        self._listen()
        return self._scheduler.wants_to_step_in()

    def _submit(self, record: Record, request: Request | RequestError) -> None:
        if isinstance(request, RequestError):
            self._schedule.finish(record, record.sent, "refused", str(request))
            return
        self.served[record] = Served(request.workload, request.depth)
        record.input_tokens = len(request.prompt)
        most = self._machine.info.workloads[request.workload].max_queue
        if self._scheduler.waiting >= most:  # or it cannot be full, and loads are dear to count
            load = self._scheduler.workload_loads()[request.workload]
            if load.running + load.waiting >= max(1, load.capacity(most)):
                self._schedule.finish(record, record.sent, "refused", "the queue is full")
                return
        self._open[request.id] = record
        self._scheduler.submit(request, record.scheduled)

    def _deliver(self, record: Record, request_id: int) -> None:
        times = self._runner.take_times(request_id) + self._machine.costs.transit
        record.arrivals.frombytes(times.tobytes())

    def _finish(self, finished: Finished) -> None:
        record, now = self._open.pop(finished.id), self._runner.now + self._machine.costs.transit
        self._deliver(record, finished.id)
        record.cached_tokens = finished.cached_tokens
        self.served[record].mean_depth = finished.timings.mean_depth
        if finished.reason == "timeout":
            self._schedule.finish(record, now, "refused", "it timed out in the queue")
        else:
            self._schedule.finish(record, now, "ok")
