"""Where `depthbatch explain` gets its answer: a state folder, or a running server."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from depthbatch.errors import ConfigError, RequestError
from depthbatch.timeline.explanations import Json, explain_many
from depthbatch.timeline.logfiles import LogReader, log_folder
from depthbatch.timeline.lookup import explain_named

Span = tuple[float, float]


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


def from_server(url: str, api_key: str | None, names: Sequence[str], span: Span) -> Json:
    return asyncio.run(_ask(url, api_key, names, span))


async def _ask(address: str, api_key: str | None, names: Sequence[str], span: Span) -> Json:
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
