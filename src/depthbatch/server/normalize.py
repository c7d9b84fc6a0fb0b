"""Gives a request its usual path and an unpacked body, ahead of everything that checks it.

Clients and proxies join a base URL to a path in many ways. We answer each in place, since a
redirect would lead outside a proxy's prefix, and many clients drop a POST's body when they follow.
"""

import asyncio
import itertools
import re
import reprlib
import zlib
from collections.abc import AsyncIterator
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.errors import RequestError

_UNDER_V1 = re.compile(
    r"/(batches|chat|completions|embeddings|files|keys|messages|models|requests|rerank|responses"
    r"|score)\b"
)
_MODEL = re.compile(r"(?:/+v1)*/+models/(/*[^/].*)")  # a name may be a path, so its slashes stay
_REPLICA = re.compile(r"/+replicas/+([^/]+)(.*)")
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # by which zlib knows the format
_PIECE_BYTES = 64 << 10


def usual_path(path: str) -> str:
    """With single slashes, none at the end, and `/v1` just where it belongs."""
    if model := _MODEL.fullmatch(path):
        return f"/v1/models/{model[1]}"
    parts = itertools.dropwhile("v1".__eq__, filter(None, path.split("/")))
    path = "/" + "/".join(parts)
    return f"/v1{path}" if _UNDER_V1.match(path) else path


class Normalize:
    """With `has_replicas`, `/replicas/NAME/PATH` is PATH, and the scope's `replica` is NAME."""

    def __init__(self, app: ASGIApp, root_path: str | None, has_replicas: bool) -> None:
        self._app, self._has_replicas = app, has_replicas
        parts = filter(None, (root_path or "").split("/"))
        self._root = re.compile("^" + "".join(f"/+{re.escape(part)}(?![^/])" for part in parts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, replica = self._root.sub("", scope["path"]), None
        if self._has_replicas and (named := _REPLICA.fullmatch(path)):
            replica, path = named.groups()
        app, path = self._app, usual_path(path)
        # The live page's links are relative, so a browser needs its last slash to be right.
        stem = scope["path"].rstrip("/")
        slashes = len(scope["path"]) - len(stem)
        if path == "/dashboard" and slashes:
            app = RedirectResponse("../" * slashes + "dashboard")
        elif path == "/" and not slashes:
            app = RedirectResponse(f"./{quote(stem.rpartition('/')[2])}/")
        encoding = ", ".join(Headers(scope=scope).getlist("content-encoding")).lower()
        if encoding not in ("", "identity"):
            receive = _unpacking(receive, encoding)
        await app({**scope, "path": path, "replica": replica}, receive, send)


def _unpacking(receive: Receive, encoding: str) -> Receive:
    messages = _unpacked(receive, encoding)

    async def unpacking() -> Message:
        try:
            return await anext(messages, None) or await receive()
        except zlib.error as error:
            raise RequestError(f"the body is not valid {encoding}: {error}") from None

    return unpacking


async def _unpacked(receive: Receive, encoding: str) -> AsyncIterator[Message]:
    """A small piece for each read, so that the reader's limit stops a body that unpacks hugely."""
    inflater, packed, unpacked, more = None, 0, 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            yield message
            return
        body, more = message.get("body", b""), message.get("more_body", False)
        if body and encoding not in _WINDOW_BITS:
            problem = f"the Content-Encoding {reprlib.repr(encoding)} is not implemented"
            raise RequestError(f"{problem}: use gzip, deflate or none", status=415)
        for start in range(0, len(body), _PIECE_BYTES):
            data, piece = body[start : start + _PIECE_BYTES], b""
            packed += len(data)
            while data or len(piece) == _PIECE_BYTES:  # a full piece may have left output behind
                if inflater is None or (inflater.eof and data):  # gzip files may be joined
                    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
                piece = inflater.decompress(data, _PIECE_BYTES)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                unpacked += len(piece)
                yield {"type": "http.request", "body": piece, "more_body": True}
                await asyncio.sleep(0)  # other requests' turn
            if packed > 2 * unpacked + _PIECE_BYTES:  # or padding would never reach a limit
                raise RequestError(f"the {encoding} body is mostly padding", status=413)
    if inflater and not inflater.eof:
        raise zlib.error("it was cut short")
    yield {"type": "http.request", "body": b""}
