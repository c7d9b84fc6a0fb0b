"""What every request passes first: it gets an id, shows its key, and keeps to its limits."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.errors import RequestError
from depthbatch.core.options import ServerOptions
from depthbatch.server.access import Access, Caller
from depthbatch.server.accounts import Accounts
from depthbatch.server.allowance import Allowance
from depthbatch.server.exchange import (
    MESSAGES_ROUTE,
    MODEL_ROUTES,
    Exchange,
    is_reply_id,
    new_request_id,
)
from depthbatch.server.limits import HEADERS
from depthbatch.server.normalize import Normalize
from depthbatch.server.wire import error_response, is_last

_CALLERS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
# The live page holds no data, and asks for a key.
_OPEN_PATHS = "/", "/dashboard", "/health", "/health/live"
_UPLOAD_PATH = "/v1/files"  # its bodies go to the disk
_TRACE_HEADERS = "traceparent", "tracestate"


def guarded(
    app: ASGIApp,
    access: Access,
    accounts: Accounts,
    on_end: Callable[[Exchange], None],
    options: ServerOptions,
    has_replicas: bool = False,
) -> ASGIApp:
    gate = Normalize(Gate(app, access, accounts, on_end), options.root_path, has_replicas)
    if not options.cors_origins:
        return gate
    # Outside the gate, since a browser's preflight carries no key.
    exposed = ["x-request-id", "request-id", "retry-after", "server-timing", *HEADERS]
    return CORSMiddleware(gate, options.cors_origins, ["*"], ["*"], expose_headers=exposed)


class Gate:
    """Plain ASGI, since Starlette's middleware class can hide a client's disconnect."""

    def __init__(
        self, app: ASGIApp, access: Access, accounts: Accounts, on_end: Callable[[Exchange], None]
    ) -> None:
        self._app, self._access, self._on_end = app, access, on_end
        self._accounts, self._allowance = accounts, Allowance()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        request_id = headers.get("x-request-id", "")
        if not _CALLERS_ID.fullmatch(request_id) or is_reply_id(request_id, path):
            request_id = new_request_id(path)
        # Anthropic's clients may send both, one of them a stand-in.
        shown = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
        caller = next(filter(None, map(self._access.identify, shown)), None)
        id_headers = {"x-request-id": request_id}
        if path.startswith(MESSAGES_ROUTE):
            id_headers["request-id"] = request_id
        exchange = Exchange(request_id, path, caller or Caller())
        exchange.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        limiter = self._accounts.limiter(caller) if caller and path in MODEL_ROUTES else None
        scope.setdefault("state", {}).update(exchange=exchange, caller=caller)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                ours = [*id_headers.items(), *(limiter.headers(exchange) if limiter else ())]
                encoded = [(name.encode(), value.encode()) for name, value in ours]
                message["headers"] = [*message["headers"], *encoded]
            elif limiter and is_last(message) and not exchange.outlives_reply:
                limiter.open.discard(exchange)  # now, since the client's next may come at once
            await send(message)

        app = self._app
        try:
            if caller is None and path not in _OPEN_PATHS:
                raise RequestError("the API key is missing or wrong", None, "invalid_api_key", 401)
            if limiter:
                limiter.admit(exchange)
        except RequestError as error:
            exchange.error, app = error, error_response(error, path)
        try:
            with self._allowance.metering(exchange.caller.name, receive) as metered:
                await app(scope, receive if path == _UPLOAD_PATH else metered, send_with_headers)
        finally:
            if limiter:
                limiter.open.discard(exchange)
            if path in MODEL_ROUTES:
                self._on_end(exchange)
            scope["state"].clear()  # an idle connection keeps its last scope
