"""Runs a request for as long as its client is there, and sends the result."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from depthbatch.server.bodies import Body
from depthbatch.server.formats import Format
from depthbatch.server.hub import Hub
from depthbatch.server.wire import JsonResponse, describe_error, error_response, event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the stream
]


class Reply(Response):
    def __init__(self, hub: Hub, format: Format, body: Body) -> None:
        super().__init__()
        self._hub, self._format = hub, format
        self._streamed = bool(body.stream)
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._streamed else self._whole(scope, receive, send)
        # The body has been read, so the next message can only be that the client has gone.
        tasks = [asyncio.ensure_future(work), asyncio.ensure_future(receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._hub.running(self._format.choices) as updates:
                async for _ in updates:
                    pass
            if self._format.choices[0].request.sampling.logprobs is None:
                response = JsonResponse(self._format.whole())
            else:  # can be tens of megabytes
                response = await asyncio.to_thread(lambda: JsonResponse(self._format.whole()))
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        format = self._format
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            with self._hub.running(format.choices) as updates:
                chunks = format.opening_chunks()
                async for _ in updates:
                    chunks += [format.chunk(c.read()) for c in format.choices if c.has_news]
                    if all(choice.finished for choice in format.choices):
                        break
                    await write(b"".join(map(event, chunks)))
                    chunks = []
            if self._with_usage:
                chunks.append(format.chunk(None) | format.usage())
            chunks[-1] |= format.timings()
            await write(b"".join(map(event, chunks)) + b"data: [DONE]\n\n", more=False)
        except Exception as error:
            await write(event(describe_error(error)[0]), more=False)
