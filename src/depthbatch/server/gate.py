"""What every request passes first: it gets an id, and shows its key."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.errors import RequestError
from depthbatch.core.options import ServerOptions
from depthbatch.server.access import Access, Caller
from depthbatch.server.allowance import Allowance
from depthbatch.server.exchange import (
    GENERATING_ROUTES,
    MESSAGES_ROUTE,
    Exchange,
    is_reply_id,
    new_request_id,
)
from depthbatch.server.normalize import Normalize
from depthbatch.server.wire import error_response

_CALLERS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
# The live page holds no data, and asks for a key.
_OPEN_PATHS = "/", "/dashboard", "/health", "/health/live"
_UPLOAD_PATH = "/v1/files"  # its bodies go to the disk


def guarded(
    app: ASGIApp,
    access: Access,
    on_end: Callable[[Exchange], None],
    options: ServerOptions,
    has_replicas: bool = False,
) -> ASGIApp:
    gate = Normalize(Gate(app, access, on_end), options.root_path, has_replicas)
    if not options.cors_origins:
        return gate
    # Outside the gate, since a browser's preflight carries no key.
    exposed = ["x-request-id", "request-id", "retry-after", "server-timing"]
    return CORSMiddleware(gate, options.cors_origins, ["*"], ["*"], expose_headers=exposed)


class Gate:
    """Plain ASGI, since Starlette's middleware class can hide a client's disconnect."""

    def __init__(self, app: ASGIApp, access: Access, on_end: Callable[[Exchange], None]) -> None:
        self._app, self._access, self._on_end = app, access, on_end
        self._allowance = Allowance()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        request_id = headers.get("x-request-id", "")
        if not _CALLERS_ID.fullmatch(request_id) or is_reply_id(request_id, path):
            request_id = new_request_id(path)
        # Anthropic's clients may send both, one of them a stand-in.
        shown = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
        caller = next(filter(None, map(self._access.identify, shown)), None)
        id_headers = [(b"x-request-id", request_id.encode())]
        if path.startswith(MESSAGES_ROUTE):
            id_headers.append((b"request-id", request_id.encode()))
        exchange = Exchange(request_id, path, caller or Caller())
        scope.setdefault("state", {}).update(exchange=exchange, caller=caller)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        app = self._app
        if caller is None and path not in _OPEN_PATHS:
            message = "the API key is missing or wrong"
            exchange.error = RequestError(message, None, "invalid_api_key", 401)
            app = error_response(exchange.error, path)
        try:
            with self._allowance.metering(exchange.caller.name, receive) as metered:
                await app(scope, receive if path == _UPLOAD_PATH else metered, send_with_id)
        finally:
            if path in GENERATING_ROUTES:
                self._on_end(exchange)
            scope["state"].clear()  # an idle connection keeps its last scope
