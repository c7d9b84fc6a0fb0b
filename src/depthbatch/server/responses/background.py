"""A response that runs on without its client, and whose events can be read again."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse

from depthbatch.server import reply
from depthbatch.server.dialects.responses.reply import failed
from depthbatch.server.responses.history import UNFINISHED
from depthbatch.server.wire import Json, named_event

_HOLDS_RESPONSE = re.compile(rb"event: response\.\w+\n")  # an item's events have longer names
_INTERRUPTED = "the server stopped before this response was finished"


class Run:
    def __init__(self) -> None:
        self.response: Json = {}  # as of its last change of status
        self.events: list[bytes] = []
        self.cancelled, self.ended = asyncio.Event(), asyncio.Event()
        self._shown = 0  # of the events. The last waits until the response is stored.
        self._news = asyncio.Event()
        self._error = _INTERRUPTED

    def add(self, data: bytes) -> None:
        for event in split_events(data):
            self.events.append(event)
            if event.startswith(b"event: error\n"):
                self._error = _content(event)["message"]
            elif response := response_in(event):
                self.response = response
        if self.response["status"] in UNFINISHED:
            self._show()

    def conclude(self) -> None:
        """Gives it a last event, if its stream had none."""
        if self.response["status"] not in UNFINISHED:
            return
        if self.cancelled.is_set():  # which has no event of its own
            kind, self.response = "incomplete", self.response | {"status": "cancelled"}
        else:
            kind, self.response = "failed", failed(self.response, self._error)
        last = {"type": f"response.{kind}", "response": self.response}
        self.events.append(named_event(last | {"sequence_number": len(self.events)}))

    def end(self) -> None:
        self.ended.set()
        self._show()

    async def follow(self, start: int) -> AsyncIterator[bytes]:
        while start < self._shown or not self.ended.is_set():
            if start < self._shown:
                new, start = self.events[start : self._shown], self._shown
                yield b"".join(new)
                continue
            try:
                await asyncio.wait_for(self._news.wait(), reply.KEEP_ALIVE_SECONDS)
            except TimeoutError:
                yield reply.KEEP_ALIVE

    def _show(self) -> None:
        self._shown = len(self.events)
        self._news.set()
        self._news = asyncio.Event()


def as_it_stands(stored: bytes) -> Json:
    """For a stored response that nothing runs. If it is unfinished, the server was killed."""
    response: Json = json.loads(stored)
    return failed(response, _INTERRUPTED) if response["status"] in UNFINISHED else response


def split_events(data: bytes) -> list[bytes]:
    return [event + b"\n\n" for event in data.split(b"\n\n") if event.startswith(b"event: ")]


def response_in(event: bytes) -> Json | None:
    if not _HOLDS_RESPONSE.match(event):
        return None
    response: Json = _content(event)["response"]
    return response


def event_stream(events: AsyncIterator[bytes] | Sequence[bytes]) -> Response:
    response = StreamingResponse(events)
    response.raw_headers = list(reply.STREAM_HEADERS)
    return response


def _content(event: bytes) -> Any:
    return json.loads(event.partition(b"\ndata: ")[2])
