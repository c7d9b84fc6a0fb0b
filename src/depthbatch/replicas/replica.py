"""One server without its port, keys and files: Ray's calls take the place of HTTP."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ray import serve
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.config import Settings
from depthbatch.core.errors import RequestError
from depthbatch.core.logs import log_to_stderr
from depthbatch.core.workloads import BACKGROUND
from depthbatch.observe.record import Record
from depthbatch.replicas.cluster import keep_replica_on_loopback
from depthbatch.replicas.messages import REPLICA_HEADER, Call, Declined, Parcel, Status
from depthbatch.server.access import Caller
from depthbatch.server.exchange import Exchange
from depthbatch.server.monitoring.attach import watching
from depthbatch.server.monitoring.journal import RecentRecords
from depthbatch.server.monitoring.observer import Observer
from depthbatch.server.routes import make_app
from depthbatch.server.run import running_service
from depthbatch.server.wire import error_response

_MOST_FAILED_STARTS = 3  # of the engine, before Ray is asked for a new replica


@dataclass(eq=False)
class _Channel:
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
        self._channels: dict[Exchange, _Channel] = {}
        self._stack = contextlib.AsyncExitStack()
        self._service = await self._stack.enter_async_context(running_service(model, settings))
        self._app, with_text = make_app(self._service), settings.server.log_text
        self._observer = Observer(self._service, RecentRecords(), with_text, self._pass_on)
        await self._stack.enter_async_context(watching(self._app, self._observer))

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def check_health(self) -> None:
        if (engine := self._service.dispatcher.engine).failed_starts >= _MOST_FAILED_STARTS:
            raise RuntimeError(engine.failure)

    async def status(self) -> Status:
        engine = self._service.dispatcher.engine
        return Status(self._name, engine.failure, engine.load.running, engine.load.waiting)

    async def metrics(self) -> tuple[str, bytes]:
        call = Call("", Caller(), "/metrics", b"", "GET")
        channel = _Channel(call, self._name)
        await self._run(Exchange(call.id, call.path, call.caller), channel)
        return self._name, channel.messages[-1]["body"]

    async def describe_open(self, request_id: str, key: str) -> str | None:
        return await self._observer.describe_open(request_id, key)

    async def hang_up(self, token: str) -> None:
        for channel in self._channels.values():
            if channel.call.token == token:
                channel.hung_up.set()

    async def answer(self, call: Call) -> AsyncIterator[Parcel | Declined]:
        if call.is_completion and (reason := self._service.dispatcher.engine.failure):
            yield Declined(self._name, reason)
            return
        exchange = Exchange(call.id, call.path, call.caller, time.monotonic() - call.age)
        exchange.client_seconds = call.client_seconds
        self._channels[exchange] = channel = _Channel(call, self._name)
        work = asyncio.create_task(self._run(exchange, channel))
        try:
            done = False
            while not done:
                await channel.has_news.wait()
                channel.has_news.clear()
                done = work.done() and bool(channel.record or not call.is_completion)
                messages, channel.messages = channel.messages, []
                yield Parcel(messages, channel.record if done else None)
        finally:
            work.cancel()
            del self._channels[exchange]

    def _pass_on(self, exchange: Exchange, record: Record) -> None:
        if channel := self._channels.get(exchange):
            channel.record = record
            channel.has_news.set()

    async def _run(self, exchange: Exchange, channel: _Channel) -> None:
        call = channel.call
        scope = {
            "type": "http",
            "method": call.method,
            "path": call.path,
            "query_string": call.query,
            "headers": call.headers,
            "state": {
                "exchange": exchange,
                "caller": call.caller,
                "front_records": call.front_records,
            },
        }
        app: ASGIApp = self._batch_line if call.is_batch_line else self._app
        if call.only not in (None, self._name):
            message = "there is no such replica; /health lists them"
            exchange.error = RequestError(message, code="replica_not_found", status=404)
            app = error_response(exchange.error, call.path)
        try:
            # Starlette has answered and logged an error by the time it raises it again.
            with contextlib.suppress(Exception):
                await app(scope, channel.receive, channel.send)
        finally:
            if call.is_completion and not call.is_batch_line:
                self._service.dispatcher.end(exchange)
            channel.has_news.set()

    async def _batch_line(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["state"]["exchange"]
        exchange.body = (await receive())["body"]
        work = asyncio.create_task(self._service.complete(exchange, BACKGROUND))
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
