"""One job from a file to a file, with no server."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.core.workloads import BACKGROUND
from depthbatch.server.batches.backlog import (
    MAX_PROBLEMS,
    TABLES,
    Backlog,
    Order,
    Ticket,
    for_this_sqlite,
)
from depthbatch.server.batches.disk import Disk
from depthbatch.server.batches.journal import Journal
from depthbatch.server.batches.reader import Line, Problem, read_lines
from depthbatch.server.batches.results import Answer

logger = logging.getLogger("depthbatch")

_PROBLEMS_SHOWN = 10
# A run does not resume from results that were made with other values of these.
_ANSWER_OPTIONS = (
    "revision",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "tokenizer",
    "convert",
    "depth",
    "exit_criterion",
    "exit_threshold",
    "min_depth",
    "random_weights",
    "replay_depths",
    "replay_acceptance",
)


@dataclasses.dataclass
class FileJob:
    model: str
    total: int
    backlog: Backlog
    journal: Journal
    disk: Disk
    on_result: Callable[[], None] = lambda: None

    @property
    def done(self) -> int:
        return self.journal.completed + self.journal.failed

    async def tickets(self, after: Ticket | None) -> list[Ticket]:
        return await self.disk.call(self.backlog.tickets, after)

    async def order(self, number: int) -> Order:
        return await self.disk.call(self.backlog.order, number)

    async def save(self, order: Order, answer: Answer) -> None:
        await self.disk.call(self.journal.append, order, answer)
        self.on_result()


@contextlib.contextmanager
def open_job(
    source: Path, target: Path, model: str | None, settings: Settings
) -> Iterator[FileJob]:
    """Checks the whole input, and what an earlier run has left, before any model is loaded."""
    # With no name, SQLite makes a temporary file that goes when we do.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as db:
        db.executescript(for_this_sqlite(TABLES))
        backlog = Backlog(db, 0)
        named = _read_input(source, backlog)
        model = _choose_model(model, named)
        total, recipe = backlog.count(), _recipe(model, settings)
        try:
            if target.exists() and target.samefile(source):
                raise ConfigError("the output file is the input file: choose another")
            journal = Journal(target, db, backlog, recipe)
        except OSError as error:
            raise ConfigError(f"cannot write {target}: {error.strerror}") from None
        with contextlib.closing(journal), Disk() as disk:
            journal.resume()
            yield FileJob(model, total, backlog, journal, disk)


def _read_input(path: Path, backlog: Backlog) -> dict[str, int]:
    """Gives the first two models that it names, and where."""
    named: dict[str, int] = {}
    problems: list[Problem] = []

    def noted(entry: Line | Problem) -> Line | Problem:
        if isinstance(entry, Line) and entry.model and len(named) < 2:
            named.setdefault(entry.model, entry.number)
        return entry

    try:
        with path.open("rb") as file:
            for _ in backlog.fill(map(noted, read_lines(file, keep_model=False)), problems):
                pass
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if problems:
        shown = [f"{path} is not valid, so nothing was run", *map(str, problems[:_PROBLEMS_SHOWN])]
        if hidden := len(problems[_PROBLEMS_SHOWN:]):
            shown.append(f"and {'at least ' * (len(problems) == MAX_PROBLEMS)}{hidden} more")
        raise ConfigError("\n  ".join(shown))
    return named


def _choose_model(given: str | None, named: dict[str, int]) -> str:
    places = [f"{name[:200]!r} on line {number}" for name, number in named.items() if name != given]
    if given:
        if places:
            logger.warning("The input names %s. All lines run on %s.", places[0], given)
        return given
    if len(named) != 1:
        found = " and ".join(places) or "no model"
        raise ConfigError(f"the input names {found}: choose one with --model")
    [name] = named
    if not name.isprintable() or len(name) > 200:
        raise ConfigError(f"the input names {places[0]}, which is no model's name: pass --model")
    return name


def _recipe(model: str, settings: Settings) -> str:
    # Defaults are left out, so that a release with more options still knows older results.
    chosen = {}
    for name in _ANSWER_OPTIONS:
        value = getattr(settings.file.workloads[BACKGROUND], name, None)
        value = getattr(settings.engine, name) if value is None else value
        if value != getattr(EngineOptions, name):
            chosen[name] = value
    if template := settings.server.chat_template:
        try:
            chosen["chat_template"] = hashlib.sha256(template.read_bytes()).hexdigest()
        except OSError as error:
            raise ConfigError(f"cannot read {template}: {error.strerror}") from None
    return json.dumps([model, chosen])
