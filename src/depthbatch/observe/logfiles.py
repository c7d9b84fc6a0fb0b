"""The request log on disk: numbered files of JSON lines, of which the oldest are deleted first."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from depthbatch.observe.record import Record, parse_record

_FILES = 16  # so a full log forgets a sixteenth at a time
_MAX_FILE_BYTES = 4 << 20  # a file is read whole


def log_folder(state_dir: Path) -> Path:
    return state_dir / "requests"


def _files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("[0-9]" * 8 + ".jsonl"))


class LogWriter:
    """It keeps no file open, so the folder may be emptied or removed at any time."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit = folder, limit_bytes
        self._file_bytes = min(limit_bytes // _FILES, _MAX_FILE_BYTES)
        self._path: Path | None = None
        self._size = 0

    def write(self, line: bytes) -> None:
        """Raises `OSError` if the line was not written, and leaves no part of it."""
        if len(line) > self._limit:
            raise OSError("a record is larger than the whole log may be")
        try:
            if self._path is None or not self._fits(len(line)):
                self._path = self._choose_file(len(line))
            self._append(self._path, line)
        except FileNotFoundError:
            self._path = self._choose_file(len(line))
            self._append(self._path, line)

    def _fits(self, length: int) -> bool:
        return self._size + length <= self._file_bytes

    def _choose_file(self, length: int) -> Path:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        older = _files(self._folder)
        self._size = _cut_torn_line(older[-1]) if older else 0
        if older and (not self._size or self._fits(length)):
            path = older.pop()
        else:
            number = int(older[-1].stem) + 1 if older else 1
            path, self._size = self._folder / f"{number:08}.jsonl", 0
            path.touch(0o600)
        room = self._limit - max(self._file_bytes, length)
        for each in reversed(older):
            room -= each.stat().st_size
            if room < 0:
                each.unlink()
        return path

    def _append(self, path: Path, line: bytes) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            self._size = os.fstat(descriptor).st_size
            write_whole(descriptor, line)
            self._size += len(line)
        except OSError:
            self._path = None  # should this cut fail too, the next write makes it
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._size)
            raise
        finally:
            os.close(descriptor)


def write_whole(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _cut_torn_line(path: Path) -> int:
    """Returns the file's size."""
    data = path.read_bytes()
    if (size := data.rfind(b"\n") + 1) < len(data):
        os.truncate(path, size)
    return size


class LogReader:
    """Safe beside a writer. Records come in the order in which their requests ended."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unreadable = 0  # lines that are damaged, or of another version

    def between(self, since: float = 0, until: float = math.inf) -> Iterator[Record]:
        """The requests that arrived in this time."""
        for path in _files(self._folder):
            for record in self.parse(_read(path, since).split(b"\n")[:-1]):
                if since <= record.time <= until:
                    yield record

    def with_id(self, request_id: str) -> Iterator[Record]:
        """The last to end comes first."""
        quoted = json.dumps(request_id).encode()
        for path in reversed(_files(self._folder)):
            if quoted in (data := _read(path)):
                lines = [line for line in reversed(data.split(b"\n")[:-1]) if quoted in line]
                yield from (record for record in self.parse(lines) if record.id == request_id)

    def parse(self, lines: Sequence[bytes]) -> Iterator[Record]:
        for line in filter(bytes.strip, lines):
            try:
                yield parse_record(line)
            except ValueError:
                self.unreadable += 1


def _read(path: Path, changed_since: float = 0) -> bytes:
    try:
        # Some file systems round their times down, by up to two seconds.
        return path.read_bytes() if path.stat().st_mtime + 2 >= changed_since else b""
    except FileNotFoundError:  # the writer has just deleted it
        return b""
