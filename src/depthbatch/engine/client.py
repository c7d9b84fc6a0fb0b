"""The front's handle on one engine's process."""

import asyncio
import pickle
import socket
import subprocess
import sys
from typing import Any

import psutil

from depthbatch.engine.messages import LENGTH, Orders, Ready, Start, Step, frame
from depthbatch.errors import ConfigError, EngineError


class EngineProcess:
    def __init__(self, start: Start) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the current folder must not pass for one of our imports.
                [sys.executable, "-P", "-m", "depthbatch.engine.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the front
            )
        self._socket.sendall(frame(start))

    def kill(self) -> None:
        self._process.kill()  # it holds nothing that needs saving

    def end(self) -> None:
        self.kill()
        self._process.wait()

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
            status = await asyncio.to_thread(self._process.wait)
            cause = " (killed, perhaps for lack of memory)" if status == -9 else ""
            raise EngineError(f"the engine's process ended with status {status}{cause}") from None
