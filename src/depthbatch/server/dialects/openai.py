"""What OpenAI's two completion formats share."""

import dataclasses
import reprlib
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.responses import Response

from depthbatch.core.errors import RequestError
from depthbatch.core.params import SamplingParams, check_limit
from depthbatch.core.results import CompletionOutput, TokenLogprob
from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.constraints import read_constraint
from depthbatch.frontend.events import End, Event, Update, Usage, gather
from depthbatch.frontend.intake import Prompt
from depthbatch.server.bodies import Strict
from depthbatch.server.dialects.base import Dialect, Query
from depthbatch.server.wire import JsonResponse, describe_error, error_response, event

Json = dict[str, Any]

# A body has these under the same names, and `SamplingParams` checks them.
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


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


class OpenAIDialect(Dialect):
    def whole(self, update: Update) -> Response:
        assert update.timings
        choices = [self._choice(*each, streamed=False) for each in update.events.items()]
        totals = {"usage": _usage(update.usage), "timings": dataclasses.asdict(update.timings)}
        return JsonResponse(self._envelope(choices, streamed=False) | totals)

    def stream(self, update: Update | Exception) -> Iterator[bytes]:
        if isinstance(update, Exception):
            yield event(describe_error(update)[0])
            return
        choices = self._opening_choices()
        choices += [self._choice(*each, streamed=True) for each in update.events.items()]
        options, usage = self._body.stream_options or StreamOptions(), {}
        if options.continuous_usage_stats or options.include_usage:
            usage = {"usage": _usage(update.usage) if options.continuous_usage_stats else None}
        chunks = [self._envelope([choice], streamed=True) | usage for choice in choices]
        if update.timings:
            if options.include_usage:
                chunks.append(self._envelope([], streamed=True) | {"usage": _usage(update.usage)})
            chunks[-1]["timings"] = dataclasses.asdict(update.timings)
        yield from map(event, chunks)
        if update.timings:
            yield b"data: [DONE]\n\n"

    def error(self, error: Exception) -> Response:
        return error_response(error)

    def _query(self, body: Body, fields: Json, prompts: Sequence[Prompt]) -> Query:
        self._body, self._created = body, int(time.time())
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

    def _envelope(self, choices: list[Json], streamed: bool) -> Json:
        common = {"id": self.exchange.id, "created": self._created, "model": self.model}
        return common | self._kind(streamed) | {"choices": choices}

    def _choice(self, index: int, events: list[Event], streamed: bool) -> Json:
        output = gather(index, events)
        choice = {
            "index": index,
            "logprobs": self._logprobs(output.logprobs) if output.logprobs else None,
            "finish_reason": output.finish_reason,
            **self._text(output, streamed),
        }
        if self._body.return_token_ids:
            choice |= {"token_ids": output.token_ids, "depths": output.depths}
        if events and isinstance(end := events[-1], End) and end.exit_threshold is not None:
            choice["exit_threshold"] = end.exit_threshold  # so that the answer can be reproduced
        return choice

    def _spelling(self, token: int) -> str:
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _opening_choices(self) -> list[Json]:
        return []

    @abstractmethod
    def _kind(self, streamed: bool) -> Json: ...

    @abstractmethod
    def _text(self, output: CompletionOutput, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _token(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError(f"logit_bias key {reprlib.repr(key)} is not a token id", "logit_bias")
    return int(key)
