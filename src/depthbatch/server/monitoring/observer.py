"""Watches one engine's steps and requests, and keeps all that the metrics and the page show."""

import time
from collections.abc import Callable, Iterable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from depthbatch.core.messages import Load, Step
from depthbatch.frontend.choice import Choice
from depthbatch.observe.causes import duration
from depthbatch.observe.moments import local
from depthbatch.observe.record import Record
from depthbatch.server.access import may_see
from depthbatch.server.exchange import MODEL_ROUTES, Exchange, task_of
from depthbatch.server.monitoring.activity import RecentSteps, Throughput
from depthbatch.server.monitoring.counts import Counts
from depthbatch.server.monitoring.journal import RecentRecords
from depthbatch.server.monitoring.recording import make_record
from depthbatch.server.service import Service


class Observer:
    def __init__(
        self,
        service: Service,
        journal: RecentRecords,
        with_text: bool,
        on_record: Callable[[Exchange, Record], None] = lambda exchange, record: None,
    ) -> None:
        self.service, self.journal, self.started = service, journal, time.time()
        self._with_text, self._on_record = with_text, on_record
        self.counts, self.steps = Counts(), RecentSteps()
        self._open: set[Exchange] = set()
        self.throughput = Throughput(
            lambda: (self.load.busy_seconds, self.counts.total("output_tokens"))
        )

    @property
    def load(self) -> Load:
        return self.service.dispatcher.engine.load

    def on_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self.counts.add_step(step.output, choices)
        self.steps.add(step, choices)

    def on_end(self, exchange: Exchange) -> None:
        self.counts.forget(exchange.choices)
        workload = self.service.access.workloads.get(exchange.workload)
        usual = self.service.models.usual(task_of(exchange.route))
        record = make_record(exchange, usual.name, self._with_text, workload)
        self._on_record(exchange, record)
        self.journal.add(record)
        self.counts.workloads[record.workload].add(record)
        self.counts.models[exchange.model or usual.name].add(record)

    def track_open(self, app: ASGIApp) -> ASGIApp:
        """Middleware, so that a request is known from its first byte, before the engine has it."""

        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            self._open.add(exchange := scope["state"]["exchange"])
            try:
                await app(scope, receive, send)
            finally:
                self._open.remove(exchange)

        return tracked

    async def describe_open(self, request_id: str, key: str) -> str | None:
        """The state of a request that has not ended, if `key` may see one with this id."""
        if not (exchange := find_open(self._open, request_id, key)):
            return None
        if exchange.encoded:
            state = f"queued or running on {exchange.model} in the workload {exchange.workload!r}"
            return open_sentence(exchange, state)
        if not exchange.choices:
            return open_sentence(exchange, "being read and tokenized")
        state = "paused" if any(choice.token_count for choice in exchange.choices) else "queued"
        state = "running" if self.steps.include(exchange.choices) else state
        return open_sentence(exchange, f"{state} in the workload {exchange.workload!r}")


def find_open(exchanges: Iterable[Exchange], request_id: str, key: str) -> Exchange | None:
    for exchange in exchanges:
        is_completion = exchange.route in MODEL_ROUTES
        if is_completion and exchange.id == request_id and may_see(key, exchange.caller.name):
            return exchange
    return None


def open_sentence(exchange: Exchange, state: str) -> str:
    age = time.monotonic() - exchange.began
    return (
        f"{exchange.id} is {state}. It arrived at {local(exchange.arrived)},"
        f" {duration(1000 * age)} ago, and can be explained once it has ended."
    )
