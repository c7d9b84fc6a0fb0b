"""Keeps packed weights on disk, a file for each model, so that a later start only maps them.

A file is the packed bytes and then their checksum, and is named for the hash of its key. Nothing
depends on the folder: whatever is wrong with it, the weights are packed again.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import math
import mmap
import os
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.errors import ConfigError

logger = logging.getLogger("depthbatch")

Bytes = NDArray[np.uint8]

BLOCK_BYTES = 4096  # sizes are multiples of it
_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "DEPTHBATCH_WEIGHT_CACHE_GB", "32"
_CHECKSUM_BYTES = 32


class WeightCache:
    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(home) / "depthbatch" / "weights"
        limit = os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB)
        try:
            self._limit = float(limit) * 1e9
        except ValueError:
            self._limit = math.nan
        if not self._limit >= 0:
            raise ConfigError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {limit!r}")

    def find(self, key: str, size: int) -> Bytes | None:
        if size > self._limit:
            return None
        path = self._path(key)
        try:
            stored = _map(path)
        except OSError:
            return None
        except ValueError:  # an empty file cannot be mapped
            stored = np.empty(0, np.uint8)
        # Checking reads every page, which the first request would otherwise wait for.
        data, checksum = stored[:size], stored[size:].tobytes()
        if len(data) < size or checksum != _checksum(data):
            logger.warning("%s is damaged, so the weights are packed again.", path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used go first
        return data

    def keep(self, key: str, data: Bytes) -> Bytes | None:
        """Returns the stored copy, whose pages other processes share."""
        if len(data) + _CHECKSUM_BYTES > self._limit:
            return None
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self.folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._write(self._path(key), data)
                return _map(self._path(key))[: len(data)]
        except BlockingIOError:  # another process is writing, most likely the same weights
            return None
        except OSError as error:
            message = "The packed weights cannot be kept in %s (%s), so every start packs them."
            logger.warning(message, self.folder, error.strerror)
            return None

    def _write(self, path: Path, data: Bytes) -> None:
        # One name for all writers, so that what a killed one leaves is removed by the next.
        partial = self.folder / "partial"
        for stale in (partial, path):
            stale.unlink(missing_ok=True)
        self._evict(self._limit - len(data) - _CHECKSUM_BYTES)
        if shutil.disk_usage(self.folder).free < 2 * len(data):  # logs and jobs need room too
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        try:
            with partial.open("wb") as file:  # no fsync: the checksum finds what a crash loses
                file.write(data.data)
                file.write(_checksum(data))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _evict(self, room: float) -> None:
        """A process that has mapped a removed file keeps its pages."""
        files = [(path.stat(), path) for path in self.folder.glob("*.packed")]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.packed"


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with contextlib.suppress(OSError, AttributeError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _checksum(data: Bytes) -> bytes:
    """Hashes each block's sum, which goes at the speed of memory. Hashing all is far slower."""
    sums = data.view(np.uint64).reshape(-1, BLOCK_BYTES // 8).sum(axis=1)
    return hashlib.sha256(sums.tobytes()).digest()
