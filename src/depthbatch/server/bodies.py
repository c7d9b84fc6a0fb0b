"""The bodies of requests. Ranges are checked by `SamplingParams`."""

import dataclasses
import math
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from depthbatch.errors import RequestError
from depthbatch.intake import split_prompts
from depthbatch.params import MAX_TOP_LOGPROBS, SamplingParams, check_number
from depthbatch.server.unsupported import refuse_unsupported
from depthbatch.text.bounded_json import JsonReader

MAX_BODY_BYTES = 16 << 20

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """The fields of `SamplingParams` arrive as extras, under their own names."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    service_tier: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    ignore_eos: bool | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[str, Any] | None = None
    response_format: Any = None

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def may_need_a_grammar(self) -> bool:
        return self.response_format is not None

    def sampling(self) -> SamplingParams:
        given = {name: value for name, value in self if name in _SAMPLING_FIELDS}
        given["logit_bias"] = {_token(key): bias for key, bias in (self.logit_bias or {}).items()}
        given["ignore_eos"] = bool(self.ignore_eos)
        if self.max_completion_tokens is not None:
            check_number("max_completion_tokens", self.max_completion_tokens, 1, math.inf, True)
            given["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**given | self._own_sampling(given))

    def _own_sampling(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that a route spells in its own way."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: Any
    add_special_tokens: Literal[True] | None = None
    echo: bool | None = None

    @property
    def prompt_count(self) -> int:
        return len(split_prompts(self.prompt))

    @property
    def echo_mode(self) -> Literal["before", "alone"] | None:
        if not self.echo:
            return None
        limit = self.max_completion_tokens or getattr(self, "max_tokens", None)
        return "alone" if type(limit) is int and limit == 0 else "before"

    def _own_sampling(self, given: dict[str, Any]) -> dict[str, Any]:
        limit = given.get("max_tokens", 16)  # OpenAI's default; null has no limit
        return {"max_tokens": 1 if self.echo_mode == "alone" else limit}


class ChatBody(Body):
    messages: Any
    add_special_tokens: Literal[False] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    @property
    def may_need_a_grammar(self) -> bool:
        return super().may_need_a_grammar or bool(self.tools)

    def _own_sampling(self, given: dict[str, Any]) -> dict[str, Any]:
        check_number("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS, whole=True)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs or 0 if self.logprobs else None}


class TokenizeBody(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None
    prompt: str | None = None
    messages: Any = None
    tools: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None
    tokens: list[Any]


AnyBody = TypeVar("AnyBody", bound=BaseModel)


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


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    fields = parse_object(data)
    refuse_unsupported(fields, kind.model_fields)
    known = fields.keys() & {*kind.model_fields, *_SAMPLING_FIELDS}
    return checked(kind, {name: _whole_if_it_is(fields[name]) for name in known})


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


def _token(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError(f"logit_bias key {reprlib.repr(key)} is not a token id", "logit_bias")
    return int(key)
