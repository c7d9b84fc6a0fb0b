"""Requests and batch lines become calls, and what a replica sends becomes their reply."""

import asyncio
import contextlib
import functools
import weakref

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from depthbatch.core.errors import EngineError, RequestError
from depthbatch.replicas.fleet import Fleet
from depthbatch.replicas.messages import Call
from depthbatch.replicas.placement import prefix_marks
from depthbatch.server.access import Caller
from depthbatch.server.batches.backlog import Order
from depthbatch.server.batches.results import Answer
from depthbatch.server.exchange import GENERATING_ROUTES, Exchange, new_request_id
from depthbatch.server.monitoring.journal import RecentRecords
from depthbatch.server.monitoring.observer import find_open, open_sentence
from depthbatch.server.reply import until_client_leaves
from depthbatch.server.routes import take_body
from depthbatch.server.service import spare_the_loop
from depthbatch.server.wire import count_events, error_event, error_response

_PASSED_HEADERS = (b"x-workload",)
_QUICK_BYTES = 64 << 10
_POLL_SECONDS = 0.5


class Relay(Response):
    """The response to any request that a replica should answer."""

    def __init__(self, fleet: Fleet, shares_prefixes: bool, own_records: RecentRecords) -> None:
        super().__init__()
        self.fleet, self._shares_prefixes = fleet, shares_prefixes
        self._own_records, self._open = own_records, set[Exchange]()
        self.relayed = weakref.WeakSet[Exchange]()  # the fleet logs these

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open.add(exchange := scope["state"]["exchange"])
        try:
            await self._relay(exchange, scope, receive, send)
        finally:
            self._open.remove(exchange)

    async def describe_open(self, request_id: str, key: str) -> str | None:
        """The state of a request that has not ended, if `key` may see one with this id."""
        if not (exchange := find_open(self._open, request_id, key)):
            return None
        with contextlib.suppress(TimeoutError):
            for state in filter(None, await self.fleet.poll("describe_open", request_id, key)):
                return str(state)
        return open_sentence(exchange, "being read, or waiting for a replica to answer")

    async def _relay(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        await take_body(exchange, Request(scope, receive))
        call = await self.call_for(exchange)
        call.method, call.query, call.only = (
            scope[k] for k in ("method", "query_string", "replica")
        )
        call.headers = [header for header in scope["headers"] if header[0] in _PASSED_HEADERS]
        if call.path == "/dashboard/data":
            call.front_records = self._own_records.recent(exchange.caller.view)
        await until_client_leaves(self._reply(call, exchange, scope, receive, send), receive)

    async def call_for(self, exchange: Exchange) -> Call:
        call = Call(
            exchange.id, exchange.caller, exchange.route, exchange.body, began=exchange.began
        )
        call.client_seconds = exchange.client_seconds
        if call.path in GENERATING_ROUTES:
            owner = "" if self._shares_prefixes else exchange.caller.name
            mark = functools.partial(prefix_marks, exchange.body, owner)
            call.marks = await spare_the_loop(mark, len(exchange.body), _QUICK_BYTES)
        return call

    async def _reply(
        self, call: Call, exchange: Exchange, scope: Scope, receive: Receive, send: Send
    ) -> None:
        opened, events = False, 0

        async def pass_on(message: Message) -> None:
            nonlocal opened, events
            opened, events = True, events + count_events(message.get("body", b""))
            await send(message)

        self.relayed.add(exchange)
        try:
            await self.fleet.ask(call, exchange, pass_on)
        except (EngineError, RequestError) as error:
            if opened:  # only a stream comes in several parcels
                last = error_event(error, call.path, events)
                await send({"type": "http.response.body", "body": last})
            else:
                await error_response(error, call.path)(scope, receive, send)


class FleetRunner:
    """Runs each line of a batch job on whichever replica a request would get."""

    def __init__(self, relay: Relay, seats: int) -> None:
        self.seats, self._relay = seats, relay
        self._in_doubt, self._checking = False, asyncio.Lock()

    async def wait_until_up(self) -> None:
        async with self._checking:
            while self._in_doubt:
                await asyncio.sleep(_POLL_SECONDS)
                with contextlib.suppress(EngineError):
                    self._in_doubt = not await self._relay.fleet.check()

    async def run(self, owner: str, order: Order) -> Answer:
        exchange = Exchange(new_request_id(order.url), order.url, Caller(owner), body=order.body)
        call, messages = await self._relay.call_for(exchange), asyncio.Queue[Message]()
        call.is_batch_line = True
        try:
            await self._relay.fleet.ask(call, exchange, messages.put)
            status, body = messages.get_nowait()["status"], messages.get_nowait()["body"]
        except EngineError as error:
            status, body = 503, bytes(error_response(error).body)
        self._in_doubt |= status == 503
        return Answer(exchange.id, status, body)
