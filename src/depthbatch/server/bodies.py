"""Reads a request's body within its limits, and checks its fields."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from depthbatch.core.errors import RequestError
from depthbatch.frontend.bounded_json import JsonReader
from depthbatch.server.unsupported import refuse_unsupported

MAX_BODY_BYTES = 16 << 20

AnyBody = TypeVar("AnyBody", bound=BaseModel)
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    too_large = RequestError(f"the body is over the limit of {limit:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return bytes(data)


def parse_body(data: bytes, kind: type[AnyBody]) -> tuple[AnyBody, dict[str, Any]]:
    """The fields that `kind` declares, and all of them."""
    fields = parse_fields(data)
    return checked_body(kind, fields), fields


def parse_fields(data: bytes) -> dict[str, Any]:
    return {name: _whole_if_it_is(value) for name, value in parse_object(data).items()}


def checked_body(kind: type[AnyBody], fields: Mapping[str, Any]) -> AnyBody:
    refuse_unsupported(fields, kind.model_fields)
    return checked(kind, fields)


def parse_object(data: bytes) -> dict[str, Any]:
    fields = JsonReader().read(data, "the body")
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return fields


def checked(kind: type[AnyBody], fields: Mapping[str, Any]) -> AnyBody:
    """From the fields of a body, a form or a query."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(str(part)[:80] for part in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{param or 'the body'}: {cause}", param or None) from None


def _whole_if_it_is(value: Any) -> Any:
    """Data frames write 3 as 3.0."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value
