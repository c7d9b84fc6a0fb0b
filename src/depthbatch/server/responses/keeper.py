"""Stands before the route that makes responses, and stores what it sends."""

import asyncio
import json

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.errors import RequestError
from depthbatch.server.batches.backlog import Order
from depthbatch.server.batches.feeder import Runner
from depthbatch.server.batches.results import Answer
from depthbatch.server.exchange import (
    RESPONSES_COUNT_ROUTE,
    RESPONSES_ROUTE,
    Exchange,
    new_request_id,
)
from depthbatch.server.responses.background import Run, event_stream, response_in, split_events
from depthbatch.server.responses.history import History
from depthbatch.server.routes import take_body
from depthbatch.server.service import spare_the_loop
from depthbatch.server.wire import JsonResponse, error_response

Runs = dict[tuple[str, str], Run]  # by key and id


class Keeper:
    """Middleware."""

    def __init__(self, app: ASGIApp, history: History, runs: Runs) -> None:
        self._app, self._history, self._runs = app, history, runs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["path"] in (RESPONSES_ROUTE, RESPONSES_COUNT_ROUTE)
        await (self._keep if is_ours and scope["method"] == "POST" else self._app)(
            scope, receive, send
        )

    async def _keep(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, path = scope["state"]["exchange"], scope["path"]
        try:
            await take_body(exchange, Request(scope, receive))
            options, exchange.body = await self._history.recall(exchange.caller.name, exchange.body)
        except RequestError as error:
            exchange.error = error
            return await error_response(error, path)(scope, receive, send)
        if path == RESPONSES_ROUTE and options.store is not False:
            if options.background:
                return await self._in_background(bool(options.stream), scope, receive, send)
            send = self._storing(exchange, bool(options.stream), send)
        return await self._app(scope, _with_body(exchange.body, receive), send)

    def _storing(self, exchange: Exchange, is_streamed: bool, send: Send) -> Send:
        """Before the last bytes go, so that the client's next request finds it."""
        status = 0

        async def storing(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status == 200 and (data := message.get("body")) and not message.get("more_body"):
                if is_streamed:
                    data = await spare_the_loop(lambda: _last_response(message["body"]), len(data))
                if data:
                    await self._history.try_to_save(exchange.caller.name, exchange.body, data)
            await send(message)

        return storing

    async def _in_background(
        self, is_streamed: bool, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The client has its reply early, but the request stays open until the response ends.

        So it counts against its key's limits, and a shutdown waits for it, as for any other.
        """
        exchange: Exchange = scope["state"]["exchange"]
        owner, body, run = exchange.caller.name, exchange.body, Run()
        status, replying = 0, None
        exchange.outlives_reply = True

        async def cancellation() -> Message:
            await run.cancelled.wait()
            return {"type": "http.disconnect"}

        async def begin() -> None:
            nonlocal replying
            self._runs[owner, run.response["id"]] = run
            exchange.on_cancel = lambda _: run.cancelled.set()  # so it ends cancelled, not failed
            reply = event_stream(run.follow(0)) if is_streamed else JsonResponse(run.response)
            try:
                await self._history.save(owner, body, json.dumps(run.response).encode())
            except RequestError as error:
                exchange.error, reply = error, error_response(error)
                run.cancelled.set()
            replying = asyncio.create_task(reply(scope, receive, send))

        async def gather(message: Message) -> None:
            nonlocal status
            if (status := message.get("status", status)) != 200:
                await send(message)
            elif data := message.get("body"):
                run.add(data)
                if not replying:
                    await begin()

        try:
            await self._app(scope, _with_body(body, cancellation), gather)
        finally:
            if run.response:
                try:
                    run.conclude()
                    response = await asyncio.to_thread(json.dumps, run.response)
                    events = b"".join(run.events) if is_streamed else b""
                    await self._history.try_to_save(owner, body, response.encode(), events)
                finally:
                    del self._runs[owner, run.response["id"]]
                    exchange.outlives_reply = False
                    run.end()
        if replying:
            await replying


class StoringRunner:
    """The same for the lines of batch jobs."""

    def __init__(self, runner: Runner, history: History) -> None:
        self.seats, self._runner, self._history = runner.seats, runner, history

    async def wait_until_up(self) -> None:
        await self._runner.wait_until_up()

    async def run(self, owner: str, order: Order) -> Answer:
        if order.url != RESPONSES_ROUTE:
            return await self._runner.run(owner, order)
        try:
            options, body = await self._history.recall(owner, order.body)
        except RequestError as error:
            return Answer(new_request_id(), error.status, bytes(error_response(error).body))
        answer = await self._runner.run(owner, order._replace(body=body))
        if options.store and answer.status == 200:
            await self._history.try_to_save(owner, body, answer.body)
        return answer


def _with_body(body: bytes, then: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


def _last_response(stream: bytes) -> bytes | None:
    """None if it ends in an error alone, as when its replica was lost."""
    response = response_in(split_events(stream)[-1])
    return json.dumps(response).encode() if response else None
