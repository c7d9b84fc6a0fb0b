"""What OpenAI's two completion formats share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator

from starlette.responses import Response

from depthbatch.core.results import CompletionOutput, TokenLogprob
from depthbatch.frontend.events import End, Event, Update, Usage, gather
from depthbatch.server.dialects.base import Dialect
from depthbatch.server.dialects.fields import Body, StreamOptions
from depthbatch.server.wire import Json, JsonResponse, error_event, event


class OpenAIDialect(Dialect):
    _body: Body

    def whole(self, update: Update) -> Response:
        assert update.timings
        choices = [self._choice(*each, streamed=False) for each in update.events.items()]
        totals = {"usage": _usage(update.usage), "timings": dataclasses.asdict(update.timings)}
        return JsonResponse(self._envelope(choices, streamed=False) | totals)

    def stream(self, update: Update | Exception) -> Iterator[bytes]:
        if isinstance(update, Exception):
            yield error_event(update, self.exchange.route)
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

    def _envelope(self, choices: list[Json], streamed: bool) -> Json:
        common = {"id": self.exchange.id, "created": self.created, "model": self.model}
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
        if events and isinstance(end := events[-1], End):
            choice |= end.moved_by_overload
        return choice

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
