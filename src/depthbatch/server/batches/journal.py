"""The output file of `run-batch`, which is also all that it needs to resume."""

import fcntl
import hashlib
import json
import os
import reprlib
import shutil
import sqlite3
import stat
import tempfile
from pathlib import Path

from depthbatch.core.errors import ConfigError
from depthbatch.server.batches.backlog import Backlog, Order
from depthbatch.server.batches.results import Answer, answered

_OUR_START = b'{"id":"batch_req_'


class Journal:
    def __init__(self, path: Path, db: sqlite3.Connection, backlog: Backlog, recipe: str) -> None:
        """`recipe` names all that decides an answer, besides the request."""
        self.completed = self.failed = 0
        self._path, self._db, self._backlog, self._recipe = path, db, backlog, recipe
        db.execute("CREATE TABLE written (number INTEGER PRIMARY KEY, start INTEGER, size INTEGER)")
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} must be an ordinary file, since a run resumes from it")
        self._file = path.open("a+b", buffering=0)
        self._size = 0

    def close(self) -> None:
        self._file.close()

    def resume(self) -> None:
        """Take the lines that have a result out of the backlog."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {self._path}") from None
        with self._path.open("rb") as file, self._db:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _OUR_START.startswith(line[: len(_OUR_START)]):
                    break  # torn by a crash, so its request runs again
                if line.strip() and (cause := self._recognize(line)):
                    raise ConfigError(
                        f"{self._path} line {number} {cause}. Nothing was changed: remove that"
                        " line or the file, or choose another --output-file"
                    )
                self._size += len(line)
        self._file.truncate(self._size)

    def append(self, order: Order, answer: Answer) -> None:
        line = answered(order.custom_id, answer, self._fingerprint(order))
        try:
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._size)
            raise
        start, self._size = self._size, self._size + len(line)
        with self._db:
            self._note(order.number, start, len(line), answer.status)

    def put_in_order(self) -> None:
        """Replace the file with one in the input's order, unless it is so already."""
        query, end = "SELECT start, size FROM written ORDER BY number", 0
        for start, size in self._db.execute(query):
            end = end + size if start == end else -1
        if end == self._size:
            os.fsync(self._file.fileno())
            return
        target = self._path.resolve()
        handle, name = tempfile.mkstemp(".part", f".{target.name}.", target.parent)
        try:
            with open(handle, "wb") as copy:
                for start, size in self._db.execute(query):
                    copy.write(os.pread(self._file.fileno(), size, start))
                copy.flush()
                os.fsync(handle)
            shutil.copymode(target, name)
            os.replace(name, target)
        finally:
            Path(name).unlink(missing_ok=True)

    def _recognize(self, line: bytes) -> str | None:
        """Count an earlier run's result, or say why it is none."""
        try:
            result = json.loads(line)
            id, custom_id = result["id"], result["custom_id"]
            status = result["response"]["status_code"]
        except (ValueError, RecursionError, LookupError, TypeError):
            return "is not a result of run-batch"
        number = self._backlog.find(custom_id)
        if number is None:
            return f"is for {reprlib.repr(custom_id)}, which is repeated or not in the input"
        if id != f"batch_req_{self._fingerprint(self._backlog.order(number))}":
            return f"is for {reprlib.repr(custom_id)}, but with another request, model or settings"
        if not line.endswith(b"\n"):
            return "has no newline at its end"
        self._backlog.remove(number)
        self._note(number, self._size, len(line), status)
        return None

    def _note(self, number: int, start: int, size: int, status: int) -> None:
        self._db.execute("INSERT INTO written VALUES (?, ?, ?)", [number, start, size])
        self.completed += status == 200
        self.failed += status != 200

    def _fingerprint(self, order: Order) -> str:
        """A result's id, by which a later run knows it. Users' files depend on it staying so."""
        head = json.dumps([self._recipe, order.custom_id, order.url]).encode()
        return hashlib.sha256(head + order.body).hexdigest()[:32]
