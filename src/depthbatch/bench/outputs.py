"""The files that a command writes."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from depthbatch.bench.settings import BenchError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Fail before the measurement, not after it."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise BenchError(f"cannot write {path}: this command uses it for something else")
        if path.is_dir() or not path.parent.is_dir():
            raise BenchError(f"cannot write {path}: it is a folder, or its folder does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchError(f"cannot write {path}: permission denied")
        taken.add(path.resolve())


def write(path: Path | None, content: Callable[[], str], private: bool = False) -> None:
    try:
        if path and private and (path.is_file() or not path.exists()):
            path.touch(0o600)
            path.chmod(0o600)  # it may have been there
        if path:
            path.write_text(content(), encoding="utf-8")
    except OSError as error:
        raise BenchError(f"cannot write the report: {error}") from None


def write_json(path: Path | None, report: dict[str, Any]) -> None:
    write(path, lambda: json.dumps(report, default=str) + "\n")
