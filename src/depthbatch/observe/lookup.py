"""Finds the requests to explain, in a state folder or on a running server.

Callers may reuse an id: ID is its last use, and ID~1 the one before.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.observe.explanations import Json, explain_many, explain_one, explain_two
from depthbatch.observe.logfiles import LogReader, log_folder
from depthbatch.observe.record import Record

Span = tuple[float, float]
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


def from_folder(state_dir: Path, names: Sequence[str], span: Span) -> tuple[Json, int]:
    """The explanation, and how many lines could not be read."""
    folder = log_folder(state_dir.expanduser())
    log = LogReader(folder)
    try:
        next(folder.iterdir(), None)  # a search would pass over a folder that it cannot read
        if names:
            return explain_named(names, log.with_id), log.unreadable
        return explain_many(log.between(*span), *span), log.unreadable
    except RequestError as error:
        if error.code != "request_not_found":
            raise
        raise ConfigError(f"{error}. This is the log in {folder}") from None
    except OSError as error:
        raise ConfigError(
            f"cannot read a request log at {error.filename}: {error.strerror}. Give the server's"
            " --state-dir or --port, or its --url"
        ) from None


async def from_server(address: str, api_key: str | None, names: Sequence[str], span: Span) -> Json:
    import aiohttp  # slow to load, and a folder does not need it
    from yarl import URL

    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        url = URL(address if "://" in address else f"http://{address}")
        url = url.with_path(url.path.rstrip("/").removesuffix("/v1") + "/v1/requests")
        if names:
            url = (url / names[0]).with_query([("against", name) for name in names[1:]])
        else:
            url = url.with_query(since=f"{span[0]:.6f}", until=f"{span[1]:.6f}")
        async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as reply:
            answer = await reply.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ConfigError(f"no explanation came from --url: {error or 'it timed out'}") from None
    match answer:
        case {"verdict": _} | {"workloads": _}:
            return dict(answer)
        case {"error": {"message": message}}:
            raise ConfigError(f"{message}{'; give --api-key' * (reply.status == 401)}")
    raise ConfigError(f"--url gave status {reply.status} and no explanation: is it our server?")
