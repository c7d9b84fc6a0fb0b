"""Limits on connections and on slow clients. ASGI has no way to them, so this extends uvicorn."""

import asyncio
import contextlib
import functools
import resource
from http import HTTPStatus

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from depthbatch.core.errors import EngineError, RequestError
from depthbatch.server.normalize import usual_path
from depthbatch.server.upgrades import DecliningUpgrades
from depthbatch.server.wire import error_response

MAX_CONNECTIONS = 10_000
MAX_HEAD_BYTES = 64 << 10
SENDING_SECONDS = 60  # for a request, plus what its bytes earn at the slowest rate
SLOWEST_BYTES_A_SECOND = 16 << 10
STALLED_SECONDS = 60  # with a full buffer, and nothing read
_OTHER_FILES = 256


@functools.cache
def connection_limit() -> int:
    """Raises the limit on open files as far as it goes, and says what fits in it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS  # those over the limit are open until they are refused
    with contextlib.suppress(ValueError):
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
        soft = max(soft, most)
    return min(MAX_CONNECTIONS, max(soft - _OTHER_FILES, soft // 2))


async def _turn_away(app: ASGIApp, limit: int, scope: Scope, receive: Receive, send: Send) -> None:
    # Liveness is still answered, or a crowd would get the server restarted.
    if not scope["path"].rstrip("/").endswith("/health/live"):
        error = EngineError(f"the server has its {limit:,} connections open")
        app = error_response(error, usual_path(scope["path"]))
        app.headers.update({"connection": "close", "retry-after": "1"})
    await app(scope, receive, send)


class Connection(DecliningUpgrades):
    _receiving: asyncio.TimerHandle | None = None
    _stalled: asyncio.TimerHandle | None = None
    _received = 0  # of this request, after the read in which it began
    _in_head = False
    _running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (limit := connection_limit()):
            self.app = functools.partial(_turn_away, self.app, limit)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # Uvicorn tells only the last request, which may be waiting behind the one that runs.
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        for timer in filter(None, (self._receiving, self._stalled)):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        if self._in_head and self._received > MAX_HEAD_BYTES:
            self._refuse(f"the headers are over the limit of {MAX_HEAD_BYTES:,} bytes", 431)
        elif not (self._receiving or self._is_answering):  # any byte stops uvicorn's idle timer
            self._await_request()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._await_request()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_head = False
        if self.cycle and not self.pipeline:
            self._running = self.cycle

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._receiving:
            self._receiving.cancel()
        self._receiving = None

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._running = self.pipeline[-1][0]
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading(float("inf"))

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stalled:
            self._stalled.cancel()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_request(self) -> None:
        if self._receiving:
            self._receiving.cancel()
        self._received = 0
        self._receiving = self.loop.call_later(SENDING_SECONDS, self._check_sending, 0)

    def _check_sending(self, credited: int) -> None:
        seconds = (self._received - credited) / SLOWEST_BYTES_A_SECOND
        if self.flow.read_paused:  # it is we who are slow
            seconds = SENDING_SECONDS
        if seconds >= 1:
            self._receiving = self.loop.call_later(seconds, self._check_sending, self._received)
        elif self._in_head or self._is_answering:
            self._refuse("the request was sent too slowly", 408)
        else:
            self.transport.close()

    def _check_reading(self, unsent_before: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._stalled = self.loop.call_later(STALLED_SECONDS, self._check_reading, unsent)
        else:
            self.transport.abort()  # closing would wait for the buffer to be read

    def _refuse(self, message: str, status: int) -> None:
        mid_reply = self._is_answering and self.cycle.response_started
        if not (mid_reply or self.transport.is_closing()):
            body = bytes(error_response(RequestError(message, status=status)).body)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
