"""The stored format. Every later release must open what this one writes.

To change it, append a script to `_UPGRADES` and add a folder to tests/data/batches. Never edit a
script that has been released, nor `backlog.TABLES`, which is part of the first.
"""

import contextlib
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from depthbatch.core.errors import ConfigError
from depthbatch.server.batches import backlog, recovery
from depthbatch.server.batches.disk import sync_folder

# Text that users choose is kept as JSON. A file's bytes are in files/<number>.
_VERSION_1 = """
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER
) STRICT;
CREATE INDEX files_by_owner ON files (owner, id);
CREATE INDEX files_by_expiry ON files (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    model TEXT NOT NULL,
    metadata TEXT NOT NULL,
    output_seconds INTEGER,
    status TEXT NOT NULL DEFAULT 'validating',
    errors TEXT NOT NULL DEFAULT 'null',
    output_file_id TEXT,
    error_file_id TEXT,
    total INTEGER, -- null until the input has been read
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    reasoning_tokens INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    in_progress_at INTEGER,
    finalizing_at INTEGER,
    completed_at INTEGER,
    failed_at INTEGER,
    expired_at INTEGER,
    cancelling_at INTEGER,
    cancelled_at INTEGER
) STRICT;
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE INDEX jobs_unread ON jobs (input_file_id) WHERE total IS NULL;

CREATE TABLE results (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    line BLOB NOT NULL,
    UNIQUE (job, number)
) STRICT;
"""
_UPGRADES = [_VERSION_1 + backlog.TABLES]
VERSION = len(_UPGRADES)


def open_database(folder: Path) -> sqlite3.Connection:
    path, files = folder / "batches.db", folder / "files"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        files.mkdir(exist_ok=True)
        version = _inspect(path, files)
        db = _connect(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(db.close)
            _upgrade(db, version, VERSION)
            on_failure.pop_all()
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        raise ConfigError(
            f"cannot open the batch jobs in {path}: {error}. Its uploads and results are still in"
            f" {files}. If it is damaged, restore it, or move {folder} away to start without jobs"
        ) from None
    db.row_factory = sqlite3.Row
    return db


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=0)
    # With no other reader, the log needs no shared memory, which a full disk can refuse.
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def _inspect(path: Path, files: Path) -> int:
    """Gives its version. A damaged one is set aside, and its whole rows take its place."""
    new_path = path.with_suffix(".new")
    with contextlib.closing(_connect(path)) as db:
        # Without this, SQLite reads none of a file that is cut short.
        db.execute("PRAGMA writable_schema = ON")
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise ConfigError(
                f"{path} was written by a newer depthbatch: its format is version {version},"
                f" and this release reads up to {VERSION}. Upgrade, or use another --state-dir"
            )
        if not version and any(files.iterdir()):
            raise ConfigError(f"{path} is lost or empty: restore it, or move {files} away")
        if not version or recovery.is_whole(db):
            return version
        new_path.unlink(missing_ok=True)
        with contextlib.closing(_connect(new_path)) as new:
            _upgrade(new, 0, version)
            numbers = [int(file.name) for file in files.iterdir() if file.name.isdecimal()]
            recovery.copy_whole_rows(db, new, max(numbers, default=0))
    aside = path.with_name(f"damaged-{time.time_ns()}.db")
    for suffix in "-wal", "":
        with contextlib.suppress(FileNotFoundError):
            os.replace(f"{path}{suffix}", f"{aside}{suffix}")
    new_path.replace(path)
    sync_folder(path.parent)
    logging.getLogger("depthbatch").error(
        "%s was damaged, and is now %s. All that could be read of it is kept. A job that has lost"
        " lines runs the others, and then fails with their results. No file in %s was touched.",
        *(path, aside.name, files),
    )
    return version


def _upgrade(db: sqlite3.Connection, version: int, target: int) -> None:
    if not version:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA journal_size_limit = 8000000")
    db.execute("PRAGMA synchronous = NORMAL")
    for reached, script in enumerate(_UPGRADES[version:target], version + 1):
        script = backlog.for_this_sqlite(script)
        db.executescript(f"BEGIN; {script} PRAGMA user_version = {reached}; COMMIT;")


@contextlib.contextmanager
def durably(db: sqlite3.Connection) -> Iterator[None]:
    """A transaction that outlasts a power cut. A plain `with db` outlasts only our own death."""
    db.execute("PRAGMA synchronous = FULL")
    try:
        with db:
            yield
    finally:
        db.execute("PRAGMA synchronous = NORMAL")


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"
