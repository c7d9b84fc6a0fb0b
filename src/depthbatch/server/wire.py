"""JSON and errors as they go over the wire."""

import json
import logging
import operator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Message

from depthbatch.core.errors import EngineError, RequestError
from depthbatch.server.exchange import MESSAGES_ROUTE, RESPONSES_ROUTE

logger = logging.getLogger("depthbatch")

# ASCII, so that half a surrogate pair encodes, and no client splits a line at U+2028.
# A function stands for its result. Built as it is written, a huge reply is never whole in memory
# as objects, and the encoder lets other threads run meanwhile.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=operator.call).encode

# Checks that all dialects share name a field as Chat Completions does.
_OWN_NAMES = {
    RESPONSES_ROUTE: {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"},
    MESSAGES_ROUTE: {"prompt": "messages", "stop": "stop_sequences"},
}
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}

Json = dict[str, Any]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode_json(content)


def encode_json(content: Any) -> bytes:
    return _encode(content).encode()


def event(content: Any) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + event(content)


def count_events(data: bytes) -> int:
    """Of those that have a name."""
    return data.count(b"\ndata: ")


def is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def describe_error(error: Exception, route: str = "") -> tuple[Json, int]:
    """The error body of the route's dialect, and the status that goes with it."""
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
    param = _OWN_NAMES.get(route, {}).get(param or "", param)
    if route.startswith(MESSAGES_ROUTE):
        if code == "context_length_exceeded" and param == "messages":
            message = f"prompt is too long. {message}"  # Anthropic's clients know it by these words
        kind, outer = _ANTHROPIC_ERRORS.get(status, "invalid_request_error"), {"type": "error"}
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
        kind, outer = "rate_limit_error" if status == 429 else kind, {}
    inner = {"message": message, "type": kind, "param": param, "code": code}
    return {**outer, "error": inner}, status


def error_response(error: Exception, route: str = "") -> JsonResponse:
    retry_after = getattr(error, "retry_after", None)
    headers = {"retry-after": str(retry_after)} if retry_after else None
    return JsonResponse(*describe_error(error, route), headers)


def error_event(error: Exception, route: str, events_before: int = 0) -> bytes:
    body, _ = describe_error(error, route)
    if route == RESPONSES_ROUTE:
        # The official type has the fields at the top, but its client raises only for `error`.
        body = body["error"] | {"type": "error", "sequence_number": events_before} | body
    return named_event(body) if "type" in body else event(body)


def page_of(items: list[Json], limit: int) -> JsonResponse:
    """`items` go on past the limit if there are more."""
    data = items[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit}
    return JsonResponse({"object": "list", **page})
