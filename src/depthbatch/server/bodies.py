"""The bodies of requests. Ranges are checked by `SamplingParams`."""

import dataclasses
import math
import reprlib
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from depthbatch.errors import RequestError
from depthbatch.intake import split_prompts
from depthbatch.params import MAX_TOP_LOGPROBS, SamplingParams, check_number
from depthbatch.text.bounded_json import JsonReader

MAX_BODY_BYTES = 16 << 20

# Fields that would change the answer, with the values at which they don't. Others are ignored.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": (),
    "web_search_options": (),
}
# The same, of fields that some routes have.
_ELSEWHERE: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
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
        limit = getattr(self, "max_tokens", None)
        return "alone" if type(limit) is int and limit == 0 else "before"

    def _own_sampling(self, given: dict[str, Any]) -> dict[str, Any]:
        limit = given.get("max_tokens", 16)  # OpenAI's default; null has no limit
        return {"max_tokens": 1 if self.echo_mode == "alone" else limit}


class ChatBody(Body):
    messages: Any
    add_special_tokens: Literal[False] | None = None
    max_completion_tokens: int | None = None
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
        own: dict[str, Any] = {"logprobs": self.top_logprobs or 0 if self.logprobs else None}
        if self.max_completion_tokens is not None:
            check_number("max_completion_tokens", self.max_completion_tokens, 1, math.inf, True)
            own["max_tokens"] = self.max_completion_tokens
        return own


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
    fields = JsonReader().read(data, "the body")
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    for name, harmless in (_NOT_IMPLEMENTED | _ELSEWHERE).items():
        if name not in kind.model_fields and fields.get(name) not in (None, *harmless):
            where = " on this route" if name in _ELSEWHERE else ""
            raise RequestError(f"{name} is not implemented{where}", name, "unsupported_parameter")
    known = fields.keys() & {*kind.model_fields, *_SAMPLING_FIELDS}
    try:
        return kind.model_validate({name: fields[name] for name in known})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        raise RequestError(f"{param or 'the body'}: {first['msg']}", param or None) from None


def _token(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError(f"logit_bias key {reprlib.repr(key)} is not a token id", "logit_bias")
    return int(key)
