"""Keeps an engine's process running: when one dies or hangs, another is started."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from depthbatch.core.encoding import EncodeRequest, EncoderInfo
from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.core.messages import Load, Orders, Ready, Start, Step
from depthbatch.core.protocol import ModelInfo, Request
from depthbatch.core.workloads import Workloads
from depthbatch.frontend.client import EngineProcess

logger = logging.getLogger("depthbatch")

_PAUSES_SECONDS = 1, 2, 4, 8, 16, 30  # before each new start; the last one repeats
_STEADY_SECONDS = 60  # an engine that lived this long starts the pauses over
_STUCK_SECONDS = 10  # with work to do, no word and no use of the processor
_SILENT_SECONDS = 300  # with work to do and no word, however busy it looks
_STUCK_LOADING_SECONDS = 120  # in a restart, with no use of the processor


class Supervisor:
    """Starts loading at once. Use it in a `with`, so that the process always ends."""

    def __init__(self, start: Start, process: EngineProcess | None = None) -> None:
        self.load = Load()
        self.failure: str | None = "the engine is loading"
        self.failed_starts = 0  # in a row
        self._start, self._process = start, process or EngineProcess()
        self._process.load(start)
        self._infos: list[ModelInfo | EncoderInfo] = []
        self._open = 0
        self._heard = time.monotonic()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()

    async def ready(self) -> Ready:
        ready = await self._process.ready()
        # Requests are checked against the first engine, so a later one must be the same.
        infos = [
            dataclasses.replace(info, workloads={}) if isinstance(info, ModelInfo) else info
            for info in ready.infos
        ]
        self._infos = self._infos or infos
        if infos != self._infos:
            raise ConfigError("the checkpoint has changed since the server started")
        (first, options), *others = (
            (checkpoint, dataclasses.replace(own, kv_cache_tokens=ready.load.cache_tokens or None))
            for checkpoint, own in self._start.models
        )
        self._start = Start(first, options, self._start.workloads, tuple(others))
        self.load, self.failure, self._open = ready.load, None, 0
        self.set_workloads(self._start.workloads)  # they may have changed while it loaded
        return ready

    def send(
        self,
        submit: Sequence[Request | EncodeRequest] = (),
        abort: Sequence[int] = (),
        called_tools: Sequence[int] = (),
    ) -> None:
        if self.failure is None:
            now = time.monotonic()
            if not self._open:
                self._heard = now
            self._open += len(submit)
            self._process.send(
                Orders(list(submit), list(abort), now, called_tools=tuple(called_tools))
            )

    def set_workloads(self, workloads: Workloads) -> None:
        self._start = dataclasses.replace(self._start, workloads=workloads)
        if self.failure is None:
            self._process.send(Orders([], [], time.monotonic(), workloads))

    async def run(self, on_step: Callable[[Step], None], on_loss: Callable[[str], None]) -> None:
        """Call after `ready`. It never returns."""
        losses = 0
        while True:
            began = time.monotonic()
            self.failure = f"{await self._follow(on_step)}; it is restarting"
            logger.error("%s", self.failure)
            self.load = Load()
            on_loss(self.failure)
            losses *= time.monotonic() - began < _STEADY_SECONDS
            while self.failure:
                await asyncio.to_thread(self._process.close)
                await asyncio.sleep(_PAUSES_SECONDS[min(losses, len(_PAUSES_SECONDS) - 1)])
                losses += 1
                await self._start_again()

    async def _start_again(self) -> None:
        watchdog = asyncio.create_task(self._watch_loading())
        try:
            self._process = EngineProcess()
            self._process.load(self._start)
            await self.ready()
        except Exception as error:  # whatever it was, there must be a next try
            self.failed_starts += 1
            # Anyone may read `failure`, and the cause may name files.
            self.failure = "the engine could not be restarted; the server's log has the cause"
            cause = watchdog.result() if watchdog.done() else error
            logger.error("The engine could not be restarted: %s", cause)
        else:
            self.failed_starts = 0
            logger.info("The engine is ready again.")
        finally:
            watchdog.cancel()

    async def _watch_loading(self) -> str:
        stuck, used = 0, 0.0
        while stuck < _STUCK_LOADING_SECONDS:
            await asyncio.sleep(1)
            before, used = used, self._process.processor_seconds()
            stuck = stuck + 1 if used == before else 0
        self._process.kill()
        return f"it did nothing for {stuck} seconds while it loaded, and was ended"

    async def _follow(self, on_step: Callable[[Step], None]) -> str:
        """Pass steps on for as long as the engine lasts, and say how it ended."""
        watchdog = asyncio.create_task(self._watch())
        try:
            while True:
                step = await self._process.next_step()
                self.load, self._heard = step.load, time.monotonic()
                self._open -= len(step.output.finished)
                on_step(step)
        except EngineError as error:
            return watchdog.result() if watchdog.done() else str(error)
        except Exception:  # whatever it was, nobody may be left waiting
            logger.exception("a step could not be delivered")
            return "the server lost track of its engine"
        finally:
            watchdog.cancel()

    async def _watch(self) -> str:
        """Counts its own ticks, so that a pause of the whole machine is not taken for a hang."""
        silent = stuck = 0
        heard, used = self._heard, 0.0
        while silent < _SILENT_SECONDS and stuck < _STUCK_SECONDS:
            await asyncio.sleep(1)
            silent = silent + 1 if self._open and self._heard == heard else 0
            before, heard = used, self._heard
            used = self._process.processor_seconds()
            stuck = stuck + 1 if silent and used == before else 0
        self._process.kill()
        return f"the engine made no step for {silent} seconds, and was ended"
