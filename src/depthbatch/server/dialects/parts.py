"""What Responses and Messages share: a reply is a list of parts, each opened, filled and closed."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from starlette.responses import Response

from depthbatch.core.results import ToolCall
from depthbatch.frontend.events import End, Reasoning, Text, Update
from depthbatch.server.dialects.base import Dialect
from depthbatch.server.wire import Json, JsonResponse, error_event, named_event

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    index: int
    kind: Kind
    call: ToolCall | None  # its first piece, which has the id and the name
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class PartsDialect(Dialect):
    """A whole reply is what its stream ends in, so the two cannot differ."""

    _reply: Json = field(default_factory=dict)  # as far as it is known
    _part: Part | None = None  # the open one
    _has_opened: bool = False
    _events_sent: int = 0

    def whole(self, update: Update) -> Response:
        for _ in itertools.chain(self._begin(), self._advance(update)):
            pass
        return JsonResponse(self._reply)

    def opening(self) -> Iterator[bytes]:
        if not self._has_opened:
            self._has_opened = True
            yield from map(self._written, self._begin())

    def stream(self, update: Update | Exception) -> Iterator[bytes]:
        yield from self.opening()
        if isinstance(update, Exception):
            yield error_event(update, self.exchange.route, self._events_sent)
            self._events_sent += 1
        else:
            yield from map(self._written, self._advance(update))

    def _written(self, event: Json) -> bytes:
        self._events_sent += 1
        return named_event(event)

    def _advance(self, update: Update) -> Iterator[Json]:
        events = update.events.get(0, [])
        said = (event for event in events if isinstance(event, Reasoning | Text | ToolCall))
        for key, run in itertools.groupby(said, _key):
            part, pieces = self._part, list(run)
            if not part or key != (part.kind, part.call and part.call.index):
                if part:
                    yield from self._close(part)
                call = pieces[0] if isinstance(pieces[0], ToolCall) else None
                self._part = part = Part(part.index + 1 if part else 0, key[0], call)
                yield from self._open(part)
            if text := "".join(p.arguments if isinstance(p, ToolCall) else p.text for p in pieces):
                part.pieces.append(text)
                yield from self._add(part, text)
        if events and isinstance(end := events[-1], End):
            if self._part:
                self._part.is_cut = end.reason == "length"
                yield from self._close(self._part)
            yield from self._end(end, update)

    @abstractmethod
    def _begin(self) -> Iterator[Json]:
        """It also starts `_reply`."""

    @abstractmethod
    def _open(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _add(self, part: Part, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, end: End, update: Update) -> Iterator[Json]:
        """It also completes `_reply`."""


def measures(end: End, update: Update) -> Json:
    """Our additions to a reply that has ended."""
    assert update.timings
    return {**end.moved_by_overload, "timings": dataclasses.asdict(update.timings)}


def _key(event: Reasoning | Text | ToolCall) -> tuple[Kind, int | None]:
    if isinstance(event, ToolCall):
        return "call", event.index
    return "text" if isinstance(event, Text) else "reasoning", None
