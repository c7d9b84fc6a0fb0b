"""Hands records to a thread, so that a slow disk or a full pipe never holds up a step."""

import logging
import queue
import threading
import time
from collections.abc import Callable

logger = logging.getLogger("depthbatch")

_BACKLOG_BYTES = 8 << 20
_REST_SECONDS = 0.1  # between writes, so that the thread seldom takes the GIL from the loop
_CLOSING_SECONDS = 3


class BackgroundWriter:
    """What cannot be written is counted and dropped. The next record is tried afresh."""

    def __init__(self, name: str, write: Callable[[bytes], None]) -> None:
        self.name, self._write = name, write
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Each count has one thread that changes it.
        self._put_bytes = self._overflowed = 0
        self._done_bytes = self._failed = 0
        self._thread = threading.Thread(target=self._run, name=f"log to {name}", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._failed

    def put(self, line: bytes) -> None:
        if self._put_bytes - self._done_bytes + len(line) > _BACKLOG_BYTES:
            self._overflowed += 1
        else:
            self._put_bytes += len(line)
            self._lines.put(line)

    def close(self) -> None:
        """Write what waits, unless that takes long."""
        self._lines.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        failing = False
        while True:
            waiting = [self._lines.get() for _ in range(max(1, self._lines.qsize()))]
            lines = [line for line in waiting if line is not None]
            error = self._write_all(lines)
            if error and not failing:
                logger.warning("The request log to %s is dropping records: %s", self.name, error)
            elif failing and lines and not error:
                logger.warning("The request log to %s works again.", self.name)
            failing = error is not None
            if None in waiting:
                return
            time.sleep(_REST_SECONDS)

    def _write_all(self, lines: list[bytes]) -> OSError | None:
        written = 0
        try:
            for line in lines:
                self._write(line)
                written += 1
        except OSError as error:
            return error
        finally:
            self._failed += len(lines) - written
            self._done_bytes += sum(map(len, lines))
        return None
