"""Watches one engine's steps and requests, and keeps all that the metrics and the page show."""

import time
from collections.abc import Callable, Mapping

from depthbatch.engine.messages import Load, Step
from depthbatch.server.observe.activity import RecentSteps, Throughput
from depthbatch.server.observe.counts import Counts
from depthbatch.server.observe.journal import RecentRecords, may_see
from depthbatch.server.observe.recording import make_record
from depthbatch.server.service import Service
from depthbatch.server.visit import Visit
from depthbatch.text.choice import Choice
from depthbatch.timeline.causes import duration
from depthbatch.timeline.moments import local
from depthbatch.timeline.record import Record


class Observer:
    def __init__(
        self,
        service: Service,
        journal: RecentRecords,
        with_text: bool,
        on_record: Callable[[Visit, Record], None] = lambda visit, record: None,
    ) -> None:
        self.service, self.journal, self.started = service, journal, time.time()
        self._with_text, self._on_record = with_text, on_record
        self.counts, self.steps = Counts(), RecentSteps()
        self.throughput = Throughput(
            lambda: (self.load.busy_seconds, self.counts.total("output_tokens"))
        )

    @property
    def load(self) -> Load:
        return self.service.hub.engine.load

    def on_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self.counts.add_step(step.output, choices)
        self.steps.add(step, choices)

    def on_end(self, visit: Visit) -> None:
        self.counts.forget(visit.choices)
        record = make_record(visit, self.service.model_name, self._with_text)
        self._on_record(visit, record)
        self.journal.add(record)
        self.counts.workloads[record.workload].add(record)

    async def describe_open(self, request_id: str, key: str) -> str | None:
        """The state of a request that is still in the engine, if `key` may see one of this id."""
        for visit in self.service.hub.open_visits:
            if visit.id == request_id and may_see(key, visit.caller.name):
                tokens = sum(choice.token_count for choice in visit.choices)
                state = "paused" if tokens else "queued"
                if self.steps.include(visit.choices):
                    state = "running"
                age = time.monotonic() - visit.began
                return (
                    f"{request_id} is {state} in the workload {visit.workload!r}, with {tokens:,}"
                    f" tokens out. It arrived at {local(time.time() - age)},"
                    f" {duration(1000 * age)} ago, and can be explained once it has ended."
                )
        return None
