"""The fields that every dialect takes."""

import dataclasses
import reprlib
from collections.abc import Sequence
from typing import Any, NoReturn

from depthbatch.core.errors import RequestError
from depthbatch.core.params import SamplingParams, check_limit
from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.constraints import read_constraint
from depthbatch.frontend.intake import Prompt
from depthbatch.server.bodies import Strict
from depthbatch.server.dialects.base import Query
from depthbatch.server.wire import Json

# A body has these under the same names, and `SamplingParams` checks them.
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
# What only a reply with `choices` has room for, with the values that change nothing.
ONLY_WITH_CHOICES = {"n": (1,), "logprobs": (False,), "return_token_ids": (False,)}


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Strict):
    model: str | None = None
    service_tier: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    max_completion_tokens: int | None = None
    truncate_prompt_tokens: int | None = None
    logit_bias: dict[str, Any] | None = None
    prompt_cache_key: str | None = None


def read_query(body: Body, fields: Json, prompts: Sequence[Prompt]) -> Query:
    given = {name: fields[name] for name in _SAMPLING_FIELDS & fields.keys()}
    given.pop("structured_outputs", None)  # it is read with the other constraints
    given["logit_bias"] = {_token(key): bias for key, bias in (body.logit_bias or {}).items()}
    if body.max_completion_tokens is not None:
        check_limit("max_completion_tokens", body.max_completion_tokens)
        given["max_tokens"] = body.max_completion_tokens
    return Query(
        prompts,
        SamplingParams(**given),
        read_constraint(fields),
        model=body.model,
        workload=BACKGROUND if body.service_tier == "flex" else None,
        streamed=bool(body.stream),
    )


def with_format_named(query: Query, param: str) -> Query:
    """So that a schema's errors name the dialect's own field."""
    if not query.constraint or query.constraint.param != "response_format":
        return query
    return dataclasses.replace(query, constraint=dataclasses.replace(query.constraint, param=param))


def without_nulls(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Json:
    function = without_nulls(
        name=name, description=description, parameters=parameters, strict=strict
    )
    return {"type": "function", "function": function}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def refuse(where: str, problem: str) -> NoReturn:
    raise RequestError(f"{where} {problem}", where)


def entry_error(where: str, entry: Any, needs: dict[str, str]) -> RequestError:
    """Why an entry was not understood. `needs` has what each known type must hold."""
    kind, known = entry.get("type") if isinstance(entry, dict) else None, ", ".join(needs)
    if not isinstance(kind, str):
        return RequestError(f"{where} must be an object whose type is one of {known}", where)
    if kind in needs:
        return RequestError(f"{where} has the type {kind}, which needs {needs[kind]}", where)
    message = f"{where} has the type {kind[:80]!r}, which is not implemented here: use {known}"
    return RequestError(message, where, "unsupported_parameter")


def _token(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError(f"logit_bias key {reprlib.repr(key)} is not a token id", "logit_bias")
    return int(key)
