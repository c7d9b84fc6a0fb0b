"""Carries the engine's one stream of steps to the many requests that wait on it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence

from depthbatch.engine.client import EngineProcess
from depthbatch.errors import EngineError
from depthbatch.text.choice import Choice, deliver

logger = logging.getLogger("depthbatch")


class Hub:
    def __init__(self, engine: EngineProcess) -> None:
        self.engine = engine
        self._failure: str | None = None
        self._choices: dict[int, Choice] = {}
        self._wakers: dict[int, asyncio.Event] = {}

    async def pump(self) -> None:
        """Runs as long as the server. It never waits for a client, so no client delays another."""
        try:
            async for output in self.engine.outputs():
                stopped = []
                for choice in deliver(output, self._choices):
                    self._wakers[choice.request.id].set()
                    if choice.stopped and not choice.finished:
                        stopped.append(choice.request.id)
                if stopped:
                    self.engine.send(abort=stopped)
        except Exception as error:  # whatever it was, nobody may be left waiting
            logger.error("%s", error, exc_info=not isinstance(error, EngineError))
            self.fail(str(error))

    def fail(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self._failure = reason
        for waker in self._wakers.values():
            waker.set()

    def check(self) -> None:
        if self._failure is not None:
            raise EngineError(self._failure)

    @contextlib.contextmanager
    def running(self, choices: Sequence[Choice]) -> Iterator[AsyncIterator[None]]:
        """Submit choices, and abort what is left of them on the way out.

        Gives an iterator that yields whenever any has news, until all have finished.
        """
        waker = asyncio.Event()

        async def updates() -> AsyncIterator[None]:
            done = False
            while not done:
                self.check()
                await waker.wait()
                waker.clear()
                done = all(choice.finished for choice in choices)
                yield

        for choice in choices:
            self._choices[choice.request.id], self._wakers[choice.request.id] = choice, waker
        try:
            self.engine.send(submit=[choice.request for choice in choices])
            yield updates()
        finally:
            for choice in choices:
                del self._choices[choice.request.id], self._wakers[choice.request.id]
            if unfinished := [choice.request.id for choice in choices if not choice.finished]:
                self.engine.send(abort=unfinished)
