"""The folder in which a server keeps its request log and batch jobs."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from depthbatch.core.errors import ConfigError


def default_state_dir(port: int) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home) / "depthbatch" / str(port)


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other servers out of it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        message = f"cannot write to the state folder {folder}: {error.strerror}; set --state-dir"
        raise ConfigError(message) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another server is using the state folder {folder}; set --state-dir"
            raise ConfigError(message) from None
        except OSError as error:  # some network file systems have no locks
            message = f"cannot lock the state folder {folder}: {error.strerror}; set --state-dir"
            raise ConfigError(message) from None
        yield
