"""The front's handle on one engine's process."""

import asyncio
import contextlib
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

import psutil

from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.core.messages import LENGTH, Orders, Ready, Start, Step, frame

_EXIT_SECONDS = 2  # for a process that has closed its socket to give its status


class EngineProcess:
    """It imports what it needs at once, and loads a model when it is told which."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        end_of_line, held = os.pipe()
        self._lifeline = open(held, "wb")  # noqa: SIM115 (it lasts as long as the process)
        with theirs, open(end_of_line, "rb") as stdin:
            self._process = subprocess.Popen(
                # -P: a file in the current folder must not pass for one of our imports.
                [sys.executable, "-P", "-m", "depthbatch.engine.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=stdin,
                process_group=0,  # Ctrl-C is for the front
            )
            _kill_when_closed(end_of_line, self._process.pid)

    def load(self, start: Start) -> None:
        with contextlib.suppress(ConnectionError):  # `ready` says why it has ended
            self._socket.sendall(frame(start))

    def kill(self) -> None:
        self._process.kill()  # it holds nothing that needs saving

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._lifeline.close()

    def processor_seconds(self) -> float:
        try:
            return sum(psutil.Process(self._process.pid).cpu_times()[:2])
        except psutil.Error:  # it has just ended, which its socket is about to say
            return 0.0

    async def ready(self) -> Ready:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        message: Ready | ConfigError = await self._receive()
        if isinstance(message, ConfigError):
            self._writer.close()
            raise message
        return message

    def send(self, orders: Orders) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(orders))

    async def next_step(self) -> Step:
        """Raises `EngineError` when the process has ended."""
        step: Step = await self._receive()
        return step

    async def _receive(self) -> Any:
        try:
            [length] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()
            raise EngineError(f"the engine's process ended{await self._cause()}") from None

    async def _cause(self) -> str:
        # Not in a thread, since those may all be busy with prompts.
        for _ in range(_EXIT_SECONDS * 100):
            if (status := self._process.poll()) is not None:
                guess = " (killed, perhaps for lack of memory)" if status == -9 else ""
                return f" with status {status}{guess}"
            await asyncio.sleep(0.01)
        return ""


def _kill_when_closed(pipe: int, pid: int) -> None:
    """Linux does it, so it holds for an engine that is loading or hung, and reads no socket.

    Unlike PR_SET_PDEATHSIG, this follows our process, and not the thread that started theirs.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
