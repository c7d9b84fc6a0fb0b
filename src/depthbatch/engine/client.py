"""The front's handle on the engine's process."""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from depthbatch.engine.messages import LENGTH, Load, Orders, Ready, Start, Step, frame
from depthbatch.errors import ConfigError, EngineError
from depthbatch.protocol import Output, Request


class EngineProcess:
    """Starts loading at once. Use it in a `with`, so that the process always ends."""

    def __init__(self, start: Start) -> None:
        self.load = Load()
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

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    async def ready(self) -> Ready:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        message: Ready | ConfigError = await self._receive()
        if isinstance(message, ConfigError):
            raise message
        return message

    def send(self, submit: Sequence[Request] = (), abort: Sequence[int] = ()) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(Orders(list(submit), list(abort))))

    async def outputs(self) -> AsyncIterator[Output]:
        """Each step's output. Raises `EngineError` when the process has ended."""
        while True:
            step: Step = await self._receive()
            self.load = step.load
            yield step.output

    async def _receive(self) -> Any:
        try:
            [length] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()
            status = await asyncio.to_thread(self._process.wait)
            cause = " (killed, perhaps for lack of memory)" if status == -9 else ""
            raise EngineError(f"the engine's process ended with status {status}{cause}") from None
