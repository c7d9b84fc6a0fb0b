"""Batch jobs as they are stored. Each change is one transaction, so a crash splits none.

A line is in `lines` or in `results`, never both. That is why it ends with exactly one result.
"""

import contextlib
import json
import sqlite3
import time
from typing import Any

from depthbatch.core.errors import RequestError
from depthbatch.server.batches import results
from depthbatch.server.batches.backlog import SLICE_SECONDS, Backlog, Order
from depthbatch.server.batches.bodies import NewBatch
from depthbatch.server.batches.database import durably, new_id
from depthbatch.server.batches.disk import Chore
from depthbatch.server.batches.files import Files, Json, not_found
from depthbatch.server.batches.reader import Problem, read_lines

MAX_LINES = 50_000

Job = sqlite3.Row

_OPEN = "status IN ('validating', 'in_progress', 'finalizing', 'cancelling')"
_SHOWN = ("id", "status", "endpoint", "completion_window", "model")
_ROWS = 64  # that long work takes at once


class Jobs:
    def __init__(self, db: sqlite3.Connection, files: Files) -> None:
        self._db, self._files = db, files

    def create(self, owner: str, model: str, new: NewBatch) -> Job:
        if self._files.get(owner, new.input_file_id)["purpose"] != "batch":
            raise RequestError("the input file's purpose must be batch", "input_file_id")
        id, now = new_id("batch_"), int(time.time())
        row = {
            "id": id,
            "owner": owner,
            "input_file_id": new.input_file_id,
            "endpoint": new.endpoint,
            "completion_window": new.completion_window,
            "model": model,
            "metadata": json.dumps(new.metadata),
            "output_seconds": new.output_expires_after and new.output_expires_after.seconds,
            "created_at": now,
            "expires_at": now + new.window_seconds,
        }
        with durably(self._db):
            query = f"INSERT INTO jobs ({', '.join(row)}) VALUES (:{', :'.join(row)})"
            self._db.execute(query, row)
        return self.get(owner, id)

    def get(self, owner: str | None, id: str) -> Job:
        query = f"SELECT * FROM jobs WHERE {_owned(owner)} AND id = ?"
        job: Job | None = self._db.execute(query, [owner, id]).fetchone()
        if job is None:
            raise not_found("batch", id)
        return job

    def page(self, owner: str | None, after: str | None, limit: int) -> list[Job]:
        query = f"SELECT * FROM jobs WHERE {_owned(owner)} AND id < ? ORDER BY id DESC LIMIT ?"
        return self._db.execute(query, [owner, after or "~", limit]).fetchall()

    def unfinished(self) -> list[Job]:
        return self._db.execute(f"SELECT * FROM jobs WHERE {_OPEN} ORDER BY number").fetchall()

    def cancel(self, owner: str | None, id: str) -> Job:
        job = self.get(owner, id)
        if job["status"] in ("validating", "in_progress"):
            with durably(self._db):
                self._update(job, "cancelling")
        elif job["status"] not in ("cancelling", "cancelled"):
            message = f"a batch whose status is {job['status']} cannot be cancelled"
            raise RequestError(message, code="batch_not_cancellable")
        return self.refresh(job)

    def refresh(self, job: Job) -> Job:
        return self.get(job["owner"], job["id"])

    def backlog(self, job: Job) -> Backlog:
        return Backlog(self._db, job["number"])

    def validate(self, job: Job) -> Chore:
        """Read the input. A cancelled job's too, since each of its lines is owed a result."""
        yield from self._clear(job["number"])  # of an attempt that was cut short
        backlog = self.backlog(job)
        problems: list[Problem] = []
        try:
            with self._files.open_input(job["input_file_id"]) as file:
                yield from backlog.fill(read_lines(file, [job["endpoint"]]), problems, MAX_LINES)
        except RequestError as error:
            problems.append(Problem(str(error.code), str(error), "input_file_id"))
        with durably(self._db):
            if problems:
                self._update(job, "failed", total=0, errors=_errors(problems))
            else:
                cancelled = self.refresh(job)["status"] == "cancelling"
                self._update(job, None if cancelled else "in_progress", total=backlog.count())

    def save(self, job: Job, order: Order, answer: results.Answer) -> None:
        succeeded = answer.status == 200
        with self._db:
            if not self.backlog(job).remove(order.number):
                return
            row = job["number"], order.number, succeeded, results.answered(order.custom_id, answer)
            self._db.execute("INSERT INTO results VALUES (?, ?, ?, ?)", row)
            self._db.execute(
                "UPDATE jobs SET completed = completed + ?, failed = failed + ?,"
                " input_tokens = input_tokens + ?, cached_tokens = cached_tokens + ?,"
                " output_tokens = output_tokens + ?, reasoning_tokens = reasoning_tokens + ?"
                " WHERE number = ?",
                [succeeded, not succeeded, *answer.usage(), job["number"]],
            )

    def finalize(self, job: Job) -> Chore:
        """Write the result files, in the input's order. Lines that never ran count as failed."""
        job = self.refresh(job)
        if job["status"] == "in_progress":
            with durably(self._db):
                self._update(job, "finalizing")
        ending = "expired" if job["completed"] + job["failed"] < job["total"] else "completed"
        ending = "cancelled" if job["status"] == "cancelling" else ending
        with (
            contextlib.closing(self._files.draft()) as output,
            contextlib.closing(self._files.draft()) as errors,
        ):
            last = count = completed = 0
            while count < job["total"]:
                deadline = time.monotonic() + SLICE_SECONDS
                with contextlib.closing(self._outcomes(job, last)) as rows:
                    for number, succeeded, line, custom_id in rows:
                        line = line or results.not_run(json.loads(custom_id), ending)
                        (output if succeeded else errors).write(line)
                        last, count, completed = number, count + 1, completed + succeeded
                        if time.monotonic() > deadline:
                            break
                    else:
                        break
                yield
            drafts = {"output": output, "error": errors}
            for draft in drafts.values():
                draft.sync()
            with durably(self._db):
                ids = {
                    f"{kind}_file_id": self._files.store(
                        draft,
                        job["owner"],
                        f"{job['id']}_{kind}.jsonl",
                        "batch_output",
                        job["output_seconds"],
                    )
                    for kind, draft in drafts.items()
                    if draft.size
                }
                if lost := job["total"] - count:
                    message = (
                        f"batches.db was damaged, and {lost:,} of the {job['total']:,} lines were"
                        " lost. Submit those that are in neither result file again"
                    )
                    ending = "failed"
                    ids["errors"] = _errors([Problem("database_damaged", message)])
                self._update(job, ending, completed=completed, failed=count - completed, **ids)

    def tidy(self) -> Chore:
        """Give back the room of jobs that have ended, and of files that have expired."""
        yield from self._files.remove_expired()
        leftovers = self._db.execute(
            f"SELECT number FROM jobs WHERE NOT {_OPEN} AND ("
            " EXISTS (SELECT 1 FROM lines WHERE job = jobs.number)"
            " OR EXISTS (SELECT 1 FROM results WHERE job = jobs.number))"
        ).fetchall()
        for [number] in leftovers:
            yield from self._clear(number)
        while leftovers and self._db.execute("PRAGMA freelist_count").fetchone()[0]:
            self._db.executescript("PRAGMA incremental_vacuum(512)")
            yield
        if leftovers:
            self._db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")

    def _outcomes(self, job: Job, after: int) -> sqlite3.Cursor:
        return self._db.execute(
            "SELECT number, succeeded, line, NULL FROM results WHERE job = :job AND number > :after"
            " UNION ALL SELECT number, 0, NULL, custom_id FROM lines"
            " WHERE job = :job AND number > :after ORDER BY number",
            {"job": job["number"], "after": after},
        )

    def _clear(self, job: int) -> Chore:
        for table in "lines", "results":
            some = f"SELECT rowid FROM {table} WHERE job = ? LIMIT {_ROWS}"
            removed = _ROWS
            while removed == _ROWS:
                with self._db:
                    query = f"DELETE FROM {table} WHERE rowid IN ({some})"
                    removed = self._db.execute(query, [job]).rowcount
                yield

    def _update(self, job: Job, status: str | None, **values: Any) -> None:
        if status:
            values |= {"status": status, f"{status}_at": int(time.time())}
        changes = ", ".join(f"{name} = ?" for name in values)
        query = f"UPDATE jobs SET {changes} WHERE number = ?"
        self._db.execute(query, [*values.values(), job["number"]])


def _owned(owner: str | None) -> str:
    """A condition that takes the owner as its parameter. None stands for anyone."""
    return "? IS NULL" if owner is None else "owner = ?"


def _errors(problems: list[Problem]) -> str:
    return json.dumps({"object": "list", "data": [problem._asdict() for problem in problems]})


def describe(job: Job) -> Json:
    """OpenAI's batch object."""
    row = dict(job)
    return {
        "object": "batch",
        **{name: row[name] for name in row if name in _SHOWN or name.endswith(("_at", "_file_id"))},
        "errors": json.loads(row["errors"]),
        "metadata": json.loads(row["metadata"]),
        "request_counts": {name: row[name] or 0 for name in ("total", "completed", "failed")},
        "usage": {
            "input_tokens": row["input_tokens"],
            "input_tokens_details": {"cached_tokens": row["cached_tokens"]},
            "output_tokens": row["output_tokens"],
            "output_tokens_details": {"reasoning_tokens": row["reasoning_tokens"]},
            "total_tokens": row["input_tokens"] + row["output_tokens"],
        },
    }
