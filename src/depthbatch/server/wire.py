"""JSON and errors as they go over the wire."""

import json
import logging
import operator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from depthbatch.core.errors import EngineError, RequestError

logger = logging.getLogger("depthbatch")

# ASCII, so that half a surrogate pair encodes, and no client splits a line at U+2028.
# A function stands for its result. Built as it is written, a huge reply is never whole in memory
# as objects, and the encoder lets other threads run meanwhile.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=operator.call).encode


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


def event(content: Any) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


def describe_error(error: Exception) -> tuple[dict[str, Any], int]:
    """OpenAI's error body, and the status that goes with it."""
    param = code = None
    if isinstance(error, RequestError):
        message, status, param, code = str(error), error.status, error.param, error.code
    elif isinstance(error, HTTPException):
        message, status = error.detail, error.status_code
    elif isinstance(error, EngineError):
        message, status = str(error), 503
    else:
        logger.error("a request failed", exc_info=error)
        message, status = "internal error; the server's log has the cause", 500
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}, status


def error_response(error: Exception) -> JsonResponse:
    retry_after = getattr(error, "retry_after", None)
    headers = {"retry-after": str(retry_after)} if retry_after else None
    return JsonResponse(*describe_error(error), headers)
