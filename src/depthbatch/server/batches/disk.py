"""The one thread on which a store touches the disk, so that the event loop never waits for it."""

import asyncio
import contextlib
import errno
import os
import sqlite3
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from depthbatch.core.errors import RequestError

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Long work, which pauses at each `yield` with no transaction open.
Chore = Generator[None, None, None]

_BATCHES_DAMAGED = "batches.db is damaged: a restart of the server keeps all that can still be read"


class StorageError(RequestError):
    """The disk refused. Unless it is `Damaged`, what was stored before is whole."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, None, "storage_error", 507)


class Damaged(StorageError):
    pass


def is_damage(error: sqlite3.Error) -> bool:
    # Python's own error for text that is not UTF-8 has no code.
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextlib.contextmanager
def storage_errors(if_damaged: str = _BATCHES_DAMAGED) -> Iterator[None]:
    """The messages name no path, since clients read them."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError("the disk is full") from error
        raise StorageError(f"the disk failed: {error.strerror}") from error
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.ProgrammingError | sqlite3.IntegrityError):
            raise  # our own mistake
        if is_damage(error):
            raise Damaged(if_damaged) from error
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise StorageError("the disk is full") from error
        raise StorageError(f"the database failed: {error}") from error


class Disk(ThreadPoolExecutor):
    """Calls run one at a time and in order, so they need no lock."""

    def __init__(self, if_damaged: str = _BATCHES_DAMAGED) -> None:
        super().__init__(1, "disk")
        self._if_damaged = if_damaged

    async def call(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        with storage_errors(self._if_damaged):
            return await asyncio.get_running_loop().run_in_executor(self, work, *arguments)

    async def finish(self, chore: Chore) -> None:
        try:
            while await self.call(next, chore, True) is None:
                pass
        finally:
            self.submit(chore.close)


def sync_folder(folder: Path) -> None:
    """Make a new name in it outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
