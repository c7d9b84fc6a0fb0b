"""The stored format. Every later release must open what this one writes.

To change it, append a script to `_UPGRADES`, and add a file to tests/data/responses.
"""

import contextlib
import logging
import sqlite3
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Literal

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.server.batches.disk import Damaged, is_damage

logger = logging.getLogger("depthbatch")

KEPT_SECONDS = 30 * 86400
MAX_BYTES = 256 << 20  # for each key, so that none can push out another's
IF_DAMAGED = "responses.db is damaged: a restart of the server sets it aside"

_ROW_BYTES = 256  # about what a row and its index entries take besides their content
# The three blobs are compressed with zlib.
_VERSION_1 = """
CREATE TABLE responses (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    response BLOB NOT NULL, -- JSON, as it was sent
    input BLOB NOT NULL, -- a JSON list of items, with those of all earlier turns
    events BLOB NOT NULL -- its stream, if it was streamed in the background
);
CREATE INDEX responses_by_owner ON responses (owner, number, bytes);
CREATE INDEX responses_by_expiry ON responses (expires_at);
"""
_UPGRADES = [_VERSION_1]
VERSION = len(_UPGRADES)

Part = Literal["response", "input", "events"]


class Store:
    """For one thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._bytes: Counter[str] = Counter()  # by key

    def open(self) -> sqlite3.Connection:
        """Every use calls this, so a disk that was full at the start gets another try."""
        if self._db is None:
            try:
                self._db = self._connect()
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                aside = self._path.with_name("responses-damaged.db")
                for suffix in "-wal", "":
                    with contextlib.suppress(FileNotFoundError):
                        Path(f"{self._path}{suffix}").replace(f"{aside}{suffix}")
                logger.error("%s was damaged, and is now %s.", self._path, aside.name)
                self._db = self._connect()
        return self._db

    def close(self) -> None:
        if self._db:
            self._db.close()

    def put(self, owner: str, id: str, response: bytes, input: bytes, events: bytes = b"") -> None:
        """The key's oldest make room for it."""
        db, blobs = self.open(), [zlib.compress(data, 1) for data in (response, input, events)]
        size = _ROW_BYTES + sum(map(len, blobs))
        if size > MAX_BYTES:
            raise RequestError(f"the response is over the limit of {MAX_BYTES:,} stored bytes")
        with db:
            total = self._bytes[owner] + size - self._remove(owner, id)
            while total > MAX_BYTES:
                query = "SELECT id FROM responses WHERE owner = ? ORDER BY number LIMIT 1"
                total -= self._remove(owner, *db.execute(query, (owner,)).fetchone())
            row = id, owner, int(time.time()) + KEPT_SECONDS, size, *blobs
            db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
        self._bytes[owner] = total

    def get(self, owner: str, id: str, part: Part) -> bytes | None:
        query = f"SELECT {part} FROM responses WHERE id = ? AND owner = ? AND expires_at > ?"
        row = id.isascii() and self.open().execute(query, (id, owner, time.time())).fetchone()
        try:
            return zlib.decompress(row[0]) if row else None
        except zlib.error:
            raise Damaged("this response was damaged on the disk") from None

    def delete(self, owner: str, id: str) -> None:
        with self.open():
            size = self._remove(owner, id)
        self._bytes[owner] -= size

    def drop_expired(self, most: int = 100) -> bool:
        """Whether there may be more."""
        query = "SELECT owner, id FROM responses WHERE expires_at <= ? LIMIT ?"
        rows = self.open().execute(query, (time.time(), most)).fetchall()
        for row in rows:
            self.delete(*row)
        return len(rows) == most

    def _remove(self, owner: str, id: str) -> int:
        db, which = self.open(), "FROM responses WHERE id = ? AND owner = ?"
        row = db.execute(f"SELECT bytes {which}", (id, owner)).fetchone()
        db.execute(f"DELETE {which}", (id, owner))
        return int(row[0]) if row else 0

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as on_failure:
            db = on_failure.enter_context(contextlib.closing(sqlite3.connect(self._path)))
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            [version] = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise ConfigError(
                    f"{self._path} was written by a newer depthbatch: its format is version"
                    f" {version}, and this release reads up to {VERSION}. Upgrade, or use another"
                    " --state-dir"
                )
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it failed its check")
            db.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                " PRAGMA journal_size_limit = 8000000; PRAGMA secure_delete = ON;"
            )
            for reached, script in enumerate(_UPGRADES[version:], version + 1):
                db.executescript(f"BEGIN; {script} PRAGMA user_version = {reached}; COMMIT;")
            sizes = db.execute("SELECT owner, sum(bytes) FROM responses GROUP BY owner")
            self._bytes = Counter(dict(sizes))
            on_failure.pop_all()
        return db
