"""Watches one engine's steps and requests, and keeps all that the metrics and the page show."""

import time
from collections.abc import Callable, Iterable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from depthbatch.engine.messages import Load, Step
from depthbatch.server.observe.activity import RecentSteps, Throughput
from depthbatch.server.observe.counts import Counts
from depthbatch.server.observe.journal import RecentRecords, may_see
from depthbatch.server.observe.recording import make_record
from depthbatch.server.service import Service
from depthbatch.server.visit import CHAT_ROUTE, COMPLETION_ROUTE, Visit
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
        self._open: set[Visit] = set()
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

    def track_open(self, app: ASGIApp) -> ASGIApp:
        """Middleware, so that a request is known from its first byte, before the engine has it."""

        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            self._open.add(visit := scope["state"]["visit"])
            try:
                await app(scope, receive, send)
            finally:
                self._open.remove(visit)

        return tracked

    async def describe_open(self, request_id: str, key: str) -> str | None:
        """The state of a request that has not ended, if `key` may see one with this id."""
        if not (visit := find_open(self._open, request_id, key)):
            return None
        if not visit.choices:
            return open_sentence(visit, "being read and tokenized")
        state = "paused" if any(choice.token_count for choice in visit.choices) else "queued"
        state = "running" if self.steps.include(visit.choices) else state
        return open_sentence(visit, f"{state} in the workload {visit.workload!r}")


def find_open(visits: Iterable[Visit], request_id: str, key: str) -> Visit | None:
    for visit in visits:
        is_completion = visit.route in (CHAT_ROUTE, COMPLETION_ROUTE)
        if is_completion and visit.id == request_id and may_see(key, visit.caller.name):
            return visit
    return None


def open_sentence(visit: Visit, state: str) -> str:
    age = time.monotonic() - visit.began
    return (
        f"{visit.id} is {state}. It arrived at {local(time.time() - age)},"
        f" {duration(1000 * age)} ago, and can be explained once it has ended."
    )
