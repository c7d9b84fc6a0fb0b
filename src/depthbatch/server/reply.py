"""Follows a request for as long as its client is there, and sends the result."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from depthbatch.core.timings import Timings
from depthbatch.frontend.events import Tokens, Update
from depthbatch.server.dialects.base import Dialect
from depthbatch.server.dialects.encoding import EncodingDialect
from depthbatch.server.service import spare_the_loop, whole_response

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the stream
]
KEEP_ALIVE_SECONDS = 12  # of silence, before a comment tells proxies that the stream is alive
KEEP_ALIVE = b": keep-alive\n\n"
_BLOCKED_SECONDS = 0.005  # a quicker write did not wait for the client
_QUICK_LOGPROBS = 256
_TIMED_PARTS = "window", "queue", "prefill", "decode", "paused", "other", "total"


class Reply(Response):
    def __init__(
        self, dialect: Dialect | EncodingDialect, updates: AsyncIterator[None], holds_headers: bool
    ) -> None:
        super().__init__()
        self._dialect, self._exchange = dialect, dialect.exchange
        self._updates, self._holds_headers = updates, holds_headers
        self._silent_since: float | None = time.monotonic()  # None during a write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def timed_send(message: Message) -> None:
            began, self._silent_since = time.monotonic(), None
            try:
                await send(message)
            finally:
                self._silent_since = time.monotonic()
                if (seconds := self._silent_since - began) > _BLOCKED_SECONDS:
                    self._exchange.client_seconds += seconds

        reply = self._stream if self._exchange.streamed else self._whole
        await until_client_leaves(reply(scope, receive, timed_send), receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._updates:
                pass
            response = await whole_response(self._dialect)
            if self._exchange.timings:
                response.headers["server-timing"] = _server_timing(self._exchange.timings)
        except Exception as error:
            self._exchange.error, response = error, self._dialect.error(error)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, opened = self._dialect, False
        assert isinstance(dialect, Dialect)

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal opened
            if not opened:
                opened = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": data, "more_body": more})

        comments = asyncio.create_task(self._keep_alive(write))
        try:
            if dialect.opens_at_once or not self._holds_headers:
                await write(b"".join(dialect.opening()))
            async for _ in self._updates:
                update = self._exchange.read()
                await write(await _encoded(dialect, update), more=not update.timings)
                if update.timings:
                    break
        except Exception as error:
            self._exchange.error = error
            if opened:
                await write(b"".join(dialect.stream(error)), more=False)
            else:
                await self._dialect.error(error)(scope, receive, send)
        finally:
            comments.cancel()

    async def _keep_alive(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Its first comment also sends any headers that were held back for a 429."""
        while True:
            silence = time.monotonic() - self._silent_since if self._silent_since else 0
            if silence < KEEP_ALIVE_SECONDS:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - silence)
            else:
                await write(KEEP_ALIVE)


async def _encoded(dialect: Dialect, update: Update) -> bytes:
    """An echoed prompt, or a slow reader's backlog, is too much to encode on the event loop."""
    events = (event for events in update.events.values() for event in events)
    logprobs = sum(len(event.logprobs or ()) for event in events if isinstance(event, Tokens))
    encode = functools.partial(b"".join, dialect.stream(update))
    return await spare_the_loop(encode, logprobs, _QUICK_LOGPROBS)


async def until_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    """The body must have been read, so that the next message can only be that it has gone."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(receive())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


def _server_timing(timings: Timings) -> str:
    return ", ".join(f"{part};dur={getattr(timings, f'{part}_ms')}" for part in _TIMED_PARTS)
