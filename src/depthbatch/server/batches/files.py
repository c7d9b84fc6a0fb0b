"""Uploads and result files. A path is made from a row's number, never from what a client sent."""

import contextlib
import io
import json
import logging
import os
import reprlib
import secrets
import sqlite3
import time
from pathlib import Path
from typing import Any

from depthbatch.core.errors import RequestError
from depthbatch.server.batches.database import durably, new_id
from depthbatch.server.batches.disk import Chore, sync_folder

Json = dict[str, Any]

_VISIBLE = "owner = ? AND (expires_at IS NULL OR expires_at > ?)"
_UNREAD = "id IN (SELECT input_file_id FROM jobs WHERE total IS NULL)"


class Draft:
    """A file being written. Unless it has been stored, closing removes it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{secrets.token_hex(8)}.part"
        self.size = 0
        self._file = self.path.open("xb")

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self._file.close()
        self.path.unlink(missing_ok=True)


class Files:
    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self._folder = db, folder
        # A crash leaves drafts, and files that were renamed but whose row was not committed.
        query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'files'"
        [last] = db.execute(query).fetchone()
        for path in [*folder.glob("*.part"), self._path(last + 1), self._path(last + 2)]:
            path.unlink(missing_ok=True)

    def draft(self) -> Draft:
        return Draft(self._folder)

    def store(self, draft: Draft, owner: str, name: str, purpose: str, seconds: int | None) -> str:
        """Give a synced draft an id, for `seconds` or for good. The caller commits."""
        id, now = new_id("file-"), int(time.time())
        number = self._db.execute(
            "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            [id, owner, json.dumps(name), purpose, draft.size, now, seconds and now + seconds],
        ).lastrowid
        assert number
        draft.path.replace(self._path(number))
        sync_folder(self._folder)
        return id

    def upload(self, draft: Draft, owner: str, name: str, seconds: int | None) -> Json:
        with durably(self._db):
            id = self.store(draft, owner, name, "batch", seconds)
        return self.get(owner, id)

    def get(self, owner: str, id: str) -> Json:
        return _describe(self._row(owner, id))

    def page(
        self, owner: str, after: str | None, limit: int, purpose: str | None, oldest_first: bool
    ) -> list[Json]:
        beyond, order = (">", "ASC") if oldest_first else ("<", "DESC")
        rows = self._db.execute(
            f"SELECT * FROM files WHERE {_VISIBLE} AND id {beyond} ?"
            f" AND purpose = coalesce(?, purpose) ORDER BY id {order} LIMIT ?",
            [owner, time.time(), after or ("" if oldest_first else "~"), purpose, limit],
        )
        return [_describe(row) for row in rows]

    def download(self, owner: str, id: str) -> tuple[io.BufferedReader, int]:
        row = self._row(owner, id)
        return self._open(row), row["bytes"]

    def open_input(self, id: str) -> io.BufferedReader:
        """It may have been deleted or have expired since its job was made."""
        if not (row := self._db.execute("SELECT * FROM files WHERE id = ?", [id]).fetchone()):
            raise not_found("file", id)  # lost with a damaged database
        return self._open(row)

    def delete(self, owner: str, id: str) -> None:
        number = self._row(owner, id)["number"]
        if self._db.execute(f"SELECT 1 FROM files WHERE id = ? AND {_UNREAD}", [id]).fetchone():
            with durably(self._db):
                self._db.execute("UPDATE files SET expires_at = 0 WHERE number = ?", [number])
        else:
            self._remove(number)

    def remove_expired(self) -> Chore:
        query = f"SELECT number FROM files WHERE expires_at <= ? AND NOT {_UNREAD}"
        for [number] in self._db.execute(query, [time.time()]).fetchall():
            self._remove(number)
            yield

    def _open(self, row: sqlite3.Row) -> io.BufferedReader:
        path, content = self._path(row["number"]), f"the content of {row['id']}"
        if not path.exists():
            raise RequestError(f"{content} is no longer on disk", None, "file_not_found", 404)
        if (size := path.stat().st_size) != row["bytes"]:
            cause = f"{content} is damaged: it has {size:,} bytes, and {row['bytes']:,} were stored"
            logging.getLogger("depthbatch").error("%s: %s.", path, cause)
            raise RequestError(cause, None, "file_damaged", 410)
        return path.open("rb")

    def _remove(self, number: int) -> None:
        self._path(number).unlink(missing_ok=True)  # first, as a full disk has no room to commit
        with durably(self._db):
            self._db.execute("DELETE FROM files WHERE number = ?", [number])

    def _row(self, owner: str, id: str) -> sqlite3.Row:
        query = f"SELECT * FROM files WHERE {_VISIBLE} AND id = ?"
        row: sqlite3.Row | None = self._db.execute(query, [owner, time.time(), id]).fetchone()
        if row is None:
            raise not_found("file", id)
        return row

    def _path(self, number: int) -> Path:
        return self._folder / str(number)


def not_found(kind: str, id: str) -> RequestError:
    """Also the answer about another key's, which must not be seen to exist."""
    return RequestError(f"there is no {kind} {reprlib.repr(id)}", None, f"{kind}_not_found", 404)


def _describe(row: sqlite3.Row) -> Json:
    plain = {name: row[name] for name in ("id", "bytes", "created_at", "expires_at", "purpose")}
    filename = json.loads(row["filename"])
    return {"object": "file", **plain, "filename": filename, "status": "processed"}
