"""Carries the engine's one stream of steps to the many requests that wait on it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from depthbatch.core.errors import EngineError
from depthbatch.core.messages import Step
from depthbatch.core.protocol import WorkloadLoad
from depthbatch.core.workloads import Workload
from depthbatch.frontend.choice import Choice, deliver
from depthbatch.frontend.supervisor import Supervisor
from depthbatch.server.exchange import Exchange
from depthbatch.server.queues import Queues

logger = logging.getLogger("depthbatch")


class Watcher(Protocol):
    def on_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        """After the step has been delivered. `choices` are those that were open in it."""

    def on_end(self, exchange: Exchange) -> None:
        """Once, when the reply has ended and the engine has let go of every choice."""


@dataclass
class _Open:
    """An exchange that has work in the engine."""

    exchange: Exchange
    queues: Queues  # of its model
    unfinished: int
    waker: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.waker.set()


class Dispatcher:
    def __init__(self, engine: Supervisor, seats: int, generator: int = 0) -> None:
        """`generator` is the index of the model that generates text."""
        self.engine, self._seats, self._generator = engine, seats, generator
        self.watchers: list[Watcher] = []
        self._queues = defaultdict[int, Queues](lambda: Queues(seats))  # by model
        self._closed: str | None = None
        self._choices: dict[int, Choice] = {}
        self._open: dict[int, _Open] = {}

    async def pump(self) -> None:
        """Runs as long as the server. It never waits for a client, so no client delays another."""
        await self.engine.run(self._deliver, self._fail)

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self._closed = reason
        self.engine.send(abort=list(self._open))
        self._fail(reason)

    def check(self) -> None:
        if reason := self._closed or self.engine.failure:
            raise EngineError(reason)

    def submit(self, exchange: Exchange, bound: Workload | None) -> AsyncIterator[None]:
        """Gives an iterator that yields whenever any choice has news, until all have finished.

        `bound` limits the queue. Whoever made the exchange must `end` it.
        """
        self.check()
        if exchange.cancellation:  # while it was being read
            raise exchange.cancellation
        requests, encoded = exchange.requests, exchange.encoded
        queues = self._queues[encoded.request.model if encoded else self._generator]
        if bound:
            load = WorkloadLoad(room=self._seats)  # an encoder has no seats, but a like bound
            if not encoded:
                loads = self.engine.load.of_model(self._generator).workloads
                load = loads.get(exchange.workload, WorkloadLoad())
            queues.check(requests[0], len(requests), bound, load)
        entry = _Open(exchange, queues, len(requests))
        exchange.on_cancel = entry.fail
        self._choices.update((choice.request.id, choice) for choice in exchange.choices)
        for request in requests:
            self._open[request.id] = entry
            queues.enter(request)
        self.engine.send(submit=requests)
        return _updates(entry)

    def end(self, exchange: Exchange) -> None:
        """Abort what is left of an exchange."""
        exchange.end()
        if left := [request.id for request in exchange.requests if request.id in self._open]:
            self.engine.send(abort=left)
        else:
            self._announce(exchange)

    def _deliver(self, step: Step) -> None:
        stopped, called_tools = [], set()
        for choice in deliver(step.output, self._choices, self._fail_alone):
            self._open[choice.request.id].waker.set()
            if choice.stopped and not choice.finished:
                stopped.append(choice.request.id)
            if choice.ended_in_call:
                called_tools.add(choice.request.id)
        if stopped or called_tools:
            self.engine.send(abort=stopped, called_tools=sorted(called_tools))
        for watcher in self.watchers:
            try:
                watcher.on_step(step, self._choices)
            except Exception:  # it only watches, so it must not stop any request
                logger.exception("a step could not be recorded")
        for finished in step.output.finished:
            if entry := self._open.get(finished.id):
                if encoded := entry.exchange.encoded:
                    encoded.finished = finished
                    entry.waker.set()
                if finished.reason == "timeout":
                    name = entry.exchange.workload
                    message = f"the request waited longer than the workload {name!r} allows"
                    message += " (queue_timeout_ms)"
                    entry.error = entry.queues.refusal(name, message, "queue_timeout")
                self._release(finished.id)

    def _fail_alone(self, choice: Choice, error: Exception) -> None:
        self._open[choice.request.id].fail(error)

    def _fail(self, reason: str) -> None:
        for request_id, entry in list(self._open.items()):
            entry.error = EngineError(reason)
            entry.waker.set()
            self._release(request_id)

    def _release(self, request_id: int) -> None:
        entry = self._open.pop(request_id)
        encoded = entry.exchange.encoded
        entry.queues.leave((encoded or self._choices.pop(request_id)).request)
        entry.unfinished -= 1
        if not entry.unfinished and entry.exchange.ended is not None:
            self._announce(entry.exchange)

    def _announce(self, exchange: Exchange) -> None:
        for watcher in self.watchers:
            try:
                watcher.on_end(exchange)
            except Exception:
                logger.exception("a request could not be recorded")


async def _updates(entry: _Open) -> AsyncIterator[None]:
    done = False
    while not done:
        await entry.waker.wait()
        entry.waker.clear()
        if entry.error:
            raise entry.error
        done = not entry.unfinished
        yield
