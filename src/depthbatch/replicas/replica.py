"""One server without its port, keys and files: Ray's calls take the place of HTTP."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ray import serve
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.config import Settings
from depthbatch.errors import RequestError
from depthbatch.logs import log_to_stderr
from depthbatch.replicas.cluster import keep_replica_on_loopback
from depthbatch.replicas.messages import REPLICA_HEADER, Call, Declined, Parcel, Status
from depthbatch.server.access import Caller
from depthbatch.server.observe.attach import watching
from depthbatch.server.observe.journal import RecentRecords
from depthbatch.server.observe.observer import Observer
from depthbatch.server.routes import make_app
from depthbatch.server.run import running_service
from depthbatch.server.visit import Visit
from depthbatch.server.wire import error_response
from depthbatch.timeline.record import Record
from depthbatch.workloads import BACKGROUND

_MOST_FAILED_STARTS = 3  # of the engine, before Ray is asked for a new replica


@dataclass(eq=False)
class _Exchange:
    """Gathers a reply, so that a front that falls behind gets fewer, larger parcels."""

    call: Call
    replica: str
    messages: list[Message] = field(default_factory=list)
    record: Record | None = None
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)
    body_was_read: bool = False

    async def receive(self) -> Message:
        if self.body_was_read:
            await self.hung_up.wait()
            return {"type": "http.disconnect"}
        self.body_was_read = True
        return {"type": "http.request", "body": self.call.body}

    async def send(self, message: Message) -> None:
        if "headers" in message:
            message["headers"] = [*message["headers"], (REPLICA_HEADER, self.replica.encode())]
        self.messages.append(message)
        if message.get("more_body"):  # the first and the last have company coming
            self.has_news.set()


class Replica:
    async def __init__(self, model: str, settings: Settings) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        log_to_stderr()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._exchanges: dict[Visit, _Exchange] = {}
        self._stack = contextlib.AsyncExitStack()
        self._service = await self._stack.enter_async_context(running_service(model, settings))
        self._app, with_text = make_app(self._service), settings.server.log_text
        self._observer = Observer(self._service, RecentRecords(), with_text, self._pass_on)
        await self._stack.enter_async_context(watching(self._app, self._observer))

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def check_health(self) -> None:
        if (engine := self._service.hub.engine).failed_starts >= _MOST_FAILED_STARTS:
            raise RuntimeError(engine.failure)

    async def status(self) -> Status:
        engine = self._service.hub.engine
        return Status(self._name, engine.failure, engine.load.running, engine.load.waiting)

    async def metrics(self) -> tuple[str, bytes]:
        call = Call("", Caller(), "/metrics", b"", "GET")
        exchange = _Exchange(call, self._name)
        await self._run(Visit(call.id, call.path, call.caller), exchange)
        return self._name, exchange.messages[-1]["body"]

    async def describe_open(self, request_id: str, key: str) -> str | None:
        return await self._observer.describe_open(request_id, key)

    async def hang_up(self, token: str) -> None:
        for exchange in self._exchanges.values():
            if exchange.call.token == token:
                exchange.hung_up.set()

    async def answer(self, call: Call) -> AsyncIterator[Parcel | Declined]:
        if call.is_completion and (reason := self._service.hub.engine.failure):
            yield Declined(self._name, reason)
            return
        visit = Visit(call.id, call.path, call.caller, time.monotonic() - call.age)
        visit.client_seconds = call.client_seconds
        self._exchanges[visit] = exchange = _Exchange(call, self._name)
        work = asyncio.create_task(self._run(visit, exchange))
        try:
            done = False
            while not done:
                await exchange.has_news.wait()
                exchange.has_news.clear()
                done = work.done() and bool(exchange.record or not call.is_completion)
                messages, exchange.messages = exchange.messages, []
                yield Parcel(messages, exchange.record if done else None)
        finally:
            work.cancel()
            del self._exchanges[visit]

    def _pass_on(self, visit: Visit, record: Record) -> None:
        if exchange := self._exchanges.get(visit):
            exchange.record = record
            exchange.has_news.set()

    async def _run(self, visit: Visit, exchange: _Exchange) -> None:
        call = exchange.call
        scope = {
            "type": "http",
            "method": call.method,
            "path": call.path,
            "query_string": call.query,
            "headers": call.headers,
            "state": {"visit": visit, "caller": call.caller, "front_records": call.front_records},
        }
        app: ASGIApp = self._batch_line if call.is_batch_line else self._app
        if call.only not in (None, self._name):
            message = "there is no such replica; /health lists them"
            visit.error = RequestError(message, code="replica_not_found", status=404)
            app = error_response(visit.error)
        try:
            # Starlette has answered and logged an error by the time it raises it again.
            with contextlib.suppress(Exception):
                await app(scope, exchange.receive, exchange.send)
        finally:
            if call.is_completion and not call.is_batch_line:
                self._service.hub.end(visit)
            exchange.has_news.set()

    async def _batch_line(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["state"]["visit"]
        visit.body = (await receive())["body"]
        work = asyncio.create_task(self._service.complete(visit, BACKGROUND))
        tasks = [work, asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                status, body = work.result()
                await Response(body, status)(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
