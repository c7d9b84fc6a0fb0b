"""The records of ended requests: the latest in memory, and the rest in the log."""

import asyncio
import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from depthbatch.core.errors import RequestError
from depthbatch.observe.explanations import Json, explain_many
from depthbatch.observe.logfiles import LogReader, LogWriter, write_whole
from depthbatch.observe.lookup import explain_named
from depthbatch.observe.record import Record
from depthbatch.server.access import may_see
from depthbatch.server.monitoring.writer import BackgroundWriter

MAX_RANGE = 100_000  # records, which bounds the memory and time that one question takes
_RECENT = 1000
_STDOUT = 1  # not sys.stdout, whose lock a blocked thread would hold at exit


class RecentRecords:
    """The last records, in memory. A replica keeps only these, since the front has the log."""

    def __init__(self) -> None:
        self._recent: deque[Record] = deque(maxlen=_RECENT)
        self.writers: list[BackgroundWriter] = []

    def add(self, record: Record) -> None:
        self._recent.append(dataclasses.replace(record, text=None) if record.text else record)

    def recent(self, key: str) -> list[Record]:
        """The last to end comes first. Here and below, `key` is a caller's `view`."""
        return list(_visible(reversed(self._recent), key))


class Journal(RecentRecords):
    def __init__(self, folder: Path, limit_bytes: int, to_stdout: bool) -> None:
        super().__init__()
        self._folder = folder
        self._searching = asyncio.Lock()  # one search at a time leaves the threads to requests
        if limit_bytes:
            self.writers.append(BackgroundWriter("disk", LogWriter(folder, limit_bytes).write))
        if to_stdout:
            self.writers.append(BackgroundWriter("stdout", functools.partial(write_whole, _STDOUT)))

    def add(self, record: Record) -> None:
        super().add(record)
        if self.writers:
            line = record.to_line()
            for writer in self.writers:
                writer.put(line)

    def close(self) -> None:
        for writer in self.writers:
            writer.close()

    async def explain_named(self, names: Sequence[str], key: str) -> Json:
        recent = self.recent(key)

        def find(request_id: str) -> Iterator[Record]:
            logged = _visible(LogReader(self._folder).with_id(request_id), key)
            return _merged([record for record in recent if record.id == request_id], logged)

        return await self._search(lambda: explain_named(names, find))

    async def explain_range(self, since: float, until: float, key: str) -> Json:
        recent = [record for record in self.recent(key) if since <= record.time <= until]
        logged = _visible(_yielding_the_gil(LogReader(self._folder).between(since, until)), key)
        records = _not_too_many(_merged(recent, logged))
        return await self._search(lambda: explain_many(records, since, until))

    async def _search(self, search: Callable[[], Json]) -> Json:
        async with self._searching:
            return await asyncio.to_thread(search)


def _visible(records: Iterable[Record], key: str) -> Iterator[Record]:
    return (record for record in records if may_see(key, record.key))


def _merged(recent: list[Record], logged: Iterable[Record]) -> Iterator[Record]:
    """Most of the recent ones are in the log too."""
    known = {(record.id, record.time) for record in recent}
    return itertools.chain(recent, (r for r in logged if (r.id, r.time) not in known))


def _not_too_many(records: Iterator[Record]) -> Iterator[Record]:
    yield from itertools.islice(records, MAX_RANGE)
    if next(records, None):
        raise RequestError(
            f"this range holds over {MAX_RANGE:,} requests: narrow it, or run depthbatch explain"
            " on the server's state folder",
            "since",
        )


def _yielding_the_gil(records: Iterable[Record]) -> Iterator[Record]:
    for count, record in enumerate(records):
        if count % 16 == 0:
            time.sleep(0)  # or the event loop waits 5 ms for the GIL at every turn
        yield record
