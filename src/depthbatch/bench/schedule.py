"""One run's clockwork: which requests are due, and the record of what became of each.

It does no I/O and reads no clock, so that every kind of target is driven by the same rules.
"""

import heapq
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from depthbatch.bench.traffic import Request, Traffic, total_width

Status = Literal["ok", "refused", "failed", "cancelled"]

# A stream's first requests are built before the clock starts, up to either of these.
PREPARED_REQUESTS, PREPARED_TOKENS = 2048, 30_000_000
PAUSE_AFTER_FAULT = 0.1  # or a closed loop would spin on a server that refuses it


@dataclass(slots=True, eq=False)
class Record:
    """What happened to one request. Times are seconds into the run."""

    stream: str
    scheduled: float
    sent: float
    planned_input: int | None = None
    planned_output: int | None = None  # only where the length was forced
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))  # of chunks with tokens
    ended: float = 0
    status: Status = "cancelled"
    error: str | None = None
    id: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    texts: int = 0  # to embed
    timings: dict[str, Any] | None = None  # the server's own
    conversation_began: float | None = None  # only in the last of several turns

    @property
    def tokens(self) -> int:
        return len(self.arrivals) if self.output_tokens is None else self.output_tokens


class _Turns(NamedTuple):
    """What is left of a conversation: each request, and what its target sends for it."""

    began: float
    left: list[tuple[Request, Any]]


class Schedule:
    def __init__(
        self,
        traffic: list[Traffic],
        salt: int,
        body: dict[str, Any],
        prepare: Callable[[Request], Any],
        prepare_ahead: bool = True,
    ) -> None:
        """`body` holds the target's fields; `prepare` turns a request into what it sends."""
        self.width = total_width(traffic)
        self.records: list[Record] = []
        self.open: set[Record] = set()
        self.finished: Counter[str] = Counter()
        self._streams = {each.stream.name: each.stream for each in traffic}
        self._waiting: dict[str, Iterator[tuple[Request, Any]]] = {}
        self._due: list[tuple[float, int, _Turns]] = []
        self._later: dict[Record, _Turns] = {}  # the turns that follow an open request
        self._order = itertools.count()
        self._owed = 0  # requests, due or open, that the run must see to their end
        for each in traffic:
            stream = each.stream
            pairs = ((request, prepare(request)) for request in each.requests(salt, body))
            ready, size = [], 0
            for pair in itertools.islice(pairs, PREPARED_REQUESTS * prepare_ahead):
                ready.append(pair)
                if (
                    size := size + len(pair[0].prompt) + sum(map(len, pair[0].texts))
                ) > PREPARED_TOKENS:
                    break
            self._waiting[stream.name] = itertools.chain(ready, pairs)
            for _ in range(stream.concurrency or 1):
                self._queue_next(stream.name, stream.start)

    @property
    def done(self) -> bool:
        return self._owed == 0

    @property
    def next_due(self) -> float:
        return self._due[0][0] if self._due else float("inf")

    def take_due(self, now: float) -> Iterator[tuple[Record, Any]]:
        while self.next_due <= now:
            due, _, turns = heapq.heappop(self._due)
            request, payload = turns.left.pop(0)
            record = Record(request.stream.name, scheduled=due, sent=now, texts=len(request.texts))
            if turns.left:
                self._later[record] = turns
            elif request.stream.turns > 1:
                record.conversation_began = turns.began
            if isinstance(request.prompt, np.ndarray):
                record.planned_input = len(request.prompt)
            if request.body.get("ignore_eos"):
                record.planned_output = request.output_tokens
            self.records.append(record)
            self.open.add(record)
            if request.due is not None:
                self._queue_next(record.stream, now)
            yield record, payload

    def finish(self, record: Record, now: float, status: Status, error: str | None = None) -> None:
        record.ended, record.status, record.error = now, status, error
        self.open.remove(record)
        self.finished[record.stream] += 1
        stream = self._streams[record.stream]
        self._owed -= not stream.until_others_end
        if (turns := self._later.pop(record, None)) and status == "ok":
            self._queue(now + stream.pause, turns)
        elif stream.concurrency:
            self._queue_next(stream.name, now if status == "ok" else now + PAUSE_AFTER_FAULT)

    def cancel_open(self, now: float) -> None:
        for record in self.open:
            record.ended = now
        self.open.clear()

    def _queue_next(self, name: str, free_at: float) -> None:
        stream = self._streams[name]
        if stream.concurrency and stream.duration and free_at >= stream.start + stream.duration:
            return
        if pairs := list(itertools.islice(self._waiting[name], stream.turns)):
            first, _ = pairs[0]
            due = free_at if first.due is None else first.due
            self._queue(due, _Turns(due, pairs))

    def _queue(self, due: float, turns: _Turns) -> None:
        heapq.heappush(self._due, (due, next(self._order), turns))
        request, _ = turns.left[0]
        self._owed += not request.stream.until_others_end
