"""Finds a request by name. Callers may reuse an id: ID is its last use, ID~1 the one before."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from depthbatch.errors import RequestError
from depthbatch.timeline.explanations import Json, explain_one, explain_two
from depthbatch.timeline.record import Record

# Gives the records that have an id, the last to end first.
Finder = Callable[[str], Iterable[Record]]

_LISTED_USES = 10


def explain_named(names: Sequence[str], find: Finder) -> Json:
    """One name or two. The same name twice means its last two uses."""
    if len(names) == 1:
        record, earlier = _find(names[0], find)
        return explain_one(record) | {"earlier": earlier}
    first, second = names
    if first == second:
        request_id, back = _split(first)
        first = f"{request_id}~{back + 1}"
    return explain_two(_find(first, find)[0], _find(second, find)[0])


def _find(name: str, find: Finder) -> tuple[Record, list[Json]]:
    request_id, back = _split(name)
    uses = list(itertools.islice(find(request_id), back, back + 1 + _LISTED_USES))
    if not uses:
        message = (
            f"there is no request {name[:160]!r}: it has not ended yet, or the log no longer"
            " reaches back to it"
        )
        raise RequestError(message, "id", "request_not_found", 404)
    return uses[0], [
        {"name": f"{request_id}~{n}", "time": r.time, "status": r.status, "total_ms": r.total_ms}
        for n, r in enumerate(uses[1:], back + 1)
    ]


def _split(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)~([0-9]{1,6})", name)
    return (match[1], int(match[2])) if match else (name, 0)
