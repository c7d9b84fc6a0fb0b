"""What every request passes first: it gets an id, and shows its key."""

import hmac
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.errors import RequestError
from depthbatch.server.wire import error_response

_CALLERS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class Gate:
    """Plain ASGI, since Starlette's middleware class can hide a client's disconnect."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _CALLERS_ID.fullmatch(request_id):
            request_id = f"req-{uuid.uuid4().hex}"
        scope.setdefault("state", {}).update(request_id=request_id, began=time.monotonic())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        app = self._app
        if scope["path"] != "/health" and not self._has_key(headers):
            error = RequestError("the API key is missing or wrong", None, "invalid_api_key", 401)
            app = error_response(error)
        await app(scope, receive, send_with_id)

    def _has_key(self, headers: Headers) -> bool:
        if self._api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(
            key.encode("latin-1"), self._api_key
        )
