"""The front's handle on all replicas. Each completion leaves one record, whatever becomes of it."""

import asyncio
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Send

from depthbatch.core.errors import EngineError
from depthbatch.observe.record import Record
from depthbatch.replicas.messages import Call, Declined, Status
from depthbatch.server.exchange import Exchange
from depthbatch.server.wire import is_last

_POLL_SECONDS = 2  # for every replica to answer
_HANG_UP_SECONDS = 5  # for the record of a call whose client has left

_Inbox = asyncio.Queue[Message | Exception]


class Fleet:
    def __init__(
        self, handle: DeploymentHandle[Any], log: Callable[[Exchange, Record | None], None]
    ) -> None:
        self.closed: str | None = None
        self._handle, self._log = handle, log
        self._answer = handle.options(stream=True, method_name="answer")
        self._inboxes: set[_Inbox] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # Serve cancels the calls made in a request's context along with it, ahead of `_hang_up`.
        self._context = contextvars.copy_context()

    async def ask(self, call: Call, exchange: Exchange, send: Send) -> None:
        """Pass the reply on to `send`. Cancel the task to abort the call.

        Raises `EngineError`, or the error that the exchange was cancelled with.
        """
        inbox = _Inbox()
        exchange.on_cancel = inbox.put_nowait
        if exchange.cancellation:  # while it was being read
            exchange.cancel(exchange.cancellation)
        following = self._spawn(self._follow(call, exchange, inbox))
        self._inboxes.add(inbox)
        done = False
        try:
            while not done:
                if isinstance(message := await inbox.get(), Exception):
                    raise message
                done = is_last(message)
                await send(message)
        finally:
            self._inboxes.remove(inbox)
            if not (done or following.done()):
                exchange.end()
                self._spawn(self._hang_up(call, following))

    async def poll(self, method: str, *arguments: Any) -> list[Any]:
        """What the living replicas answer. Raises `TimeoutError` if one is silent."""
        try:
            answers = await self._handle.broadcast(method, *arguments).results_async(
                timeout_s=_POLL_SECONDS, return_exceptions=True
            )
        except RayServeException:  # there are none
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def check(self) -> list[Status]:
        """Raises `EngineError` unless a replica can take work. Empty while one is silent."""
        if self.closed:
            raise EngineError(self.closed)
        try:
            statuses: list[Status] = await self.poll("status")
        except TimeoutError:  # Ray's own health check will remove it
            return []
        if all(status.failure for status in statuses):
            raise EngineError(statuses[0].failure if statuses else "no replica is running")
        return sorted(statuses, key=lambda status: status.name)

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.closed = reason
        for inbox in self._inboxes:
            inbox.put_nowait(EngineError(reason))

    async def wait_for_records(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work, context=self._context.copy()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow(self, call: Call, exchange: Exchange, inbox: _Inbox) -> None:
        record = None
        try:
            record = await self._converse(call, inbox)
        except Exception as error:
            exchange.error = _explained(error)
        finally:
            # Nobody reads this after a whole reply.
            inbox.put_nowait(exchange.error or EngineError("the replica sent no whole reply"))
            if call.is_completion:
                self._log(exchange, record)

    async def _converse(self, call: Call, inbox: _Inbox) -> Record | None:
        while not self.closed:
            parcels: Any = self._answer.remote(call)
            try:
                async for parcel in parcels:
                    if isinstance(parcel, Declined):
                        if call.only or parcel.replica in call.avoid:
                            raise EngineError(parcel.reason)
                        call = dataclasses.replace(call, avoid=call.avoid | {parcel.replica})
                        break
                    for message in parcel.messages:
                        inbox.put_nowait(message)
                    if record := parcel.record:
                        return record  # type: ignore[no-any-return]
                else:
                    return None
            except asyncio.CancelledError:
                parcels.cancel()
                raise
        raise EngineError(self.closed)

    async def _hang_up(self, call: Call, following: asyncio.Task[None]) -> None:
        """By a message, since Ray's own cancelling would lose the record of why the client left."""
        with contextlib.suppress(TimeoutError):
            await self.poll("hang_up", call.token)
        await asyncio.wait([following], timeout=_HANG_UP_SECONDS)
        following.cancel()  # it has reached no replica, or one that is being retired


def _explained(error: Exception) -> Exception:
    if isinstance(error, BackPressureError):
        return EngineError("too many requests are waiting for a replica")
    if isinstance(error, RayError | RayServeException):
        return EngineError(f"the replica that had this request was lost ({type(error).__name__})")
    return error
