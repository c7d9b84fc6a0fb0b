"""A job's lines that have no result yet. They wait in SQLite, so memory is the same for any job."""

import json
import reprlib
import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

from depthbatch.server.batches.reader import Line, Problem

MAX_PROBLEMS = 100
SLICE_SECONDS = 0.02  # of long work, before others get their turn on the disk's thread

_PAGE = 64

# A custom_id is kept as JSON, which can spell half a surrogate pair.
TABLES = """
CREATE TABLE lines (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    custom_id TEXT NOT NULL,
    url TEXT NOT NULL,
    places INTEGER NOT NULL,
    sort_key BLOB NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (job, number),
    UNIQUE (job, custom_id)
) STRICT;
CREATE INDEX lines_by_prefix ON lines (job, sort_key, number, places);
"""


def for_this_sqlite(script: str) -> str:
    """Python uses the system's SQLite, and one before 3.37, as in RHEL 9, has no strict tables."""
    return script if sqlite3.sqlite_version_info >= (3, 37) else script.replace(") STRICT;", ");")


class Ticket(NamedTuple):
    """A line's place in the order of running."""

    sort_key: bytes
    number: int
    places: int


class Order(NamedTuple):
    number: int
    custom_id: str
    url: str
    body: bytes


class Backlog:
    def __init__(self, db: sqlite3.Connection, job: int) -> None:
        self._db, self._job = db, job

    def fill(
        self, entries: Iterator[Line | Problem], problems: list[Problem], limit: int | None = None
    ) -> Iterator[None]:
        """Add a file's lines, a slice at a time, and what is wrong with it to `problems`."""
        count, more = 0, True
        while more:
            deadline, more = time.monotonic() + SLICE_SECONDS, False
            with self._db:
                for entry in entries:
                    count += 1
                    if limit and count > limit:
                        message = f"the file is over the limit of {limit:,} requests: split it"
                        problems.append(Problem("too_many_tasks", message))
                        return
                    if problem := self._add(entry) if isinstance(entry, Line) else entry:
                        problems.append(problem)
                    if len(problems) == MAX_PROBLEMS:
                        return
                    if more := time.monotonic() > deadline:
                        break
            yield
        if not count:
            problems.append(Problem("empty_file", "the file holds no requests"))

    def count(self) -> int:
        query = "SELECT count(*) FROM lines WHERE job = ?"
        return int(self._db.execute(query, [self._job]).fetchone()[0])

    def tickets(self, after: Ticket | None) -> list[Ticket]:
        """The next few to run."""
        rows = self._db.execute(
            "SELECT sort_key, number, places FROM lines WHERE job = ?"
            " AND (sort_key, number) > (?, ?) ORDER BY sort_key, number LIMIT ?",
            [self._job, *(after[:2] if after else (b"", 0)), _PAGE],
        )
        return [Ticket(*row) for row in rows]

    def order(self, number: int) -> Order:
        query = "SELECT custom_id, url, body FROM lines WHERE job = ? AND number = ?"
        custom_id, url, body = self._db.execute(query, [self._job, number]).fetchone()
        return Order(number, json.loads(custom_id), url, body)

    def find(self, custom_id: str) -> int | None:
        query = "SELECT number FROM lines WHERE job = ? AND custom_id = ?"
        row = self._db.execute(query, [self._job, json.dumps(custom_id)]).fetchone()
        return row[0] if row else None

    def remove(self, number: int) -> bool:
        """Whether it was there. The caller commits."""
        query = "DELETE FROM lines WHERE job = ? AND number = ?"
        return self._db.execute(query, [self._job, number]).rowcount > 0

    def _add(self, line: Line) -> Problem | None:
        if first := self.find(line.custom_id):
            message = f"custom_id {reprlib.repr(line.custom_id)} is also on line {first}"
            return Problem("duplicate_custom_id", message, "custom_id", line.number)
        row = line.number, json.dumps(line.custom_id), line.url, line.places, line.sort_key
        self._db.execute(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", [self._job, *row, line.body]
        )
        return None
