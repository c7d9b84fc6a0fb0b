"""OpenAI's Completions."""

import dataclasses
from functools import partial
from typing import Any, Literal

from depthbatch.core.results import CompletionOutput, TokenLogprob
from depthbatch.frontend.intake import EchoMode, split_prompts
from depthbatch.server.bodies import parse_body
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.fields import Body, read_query
from depthbatch.server.dialects.logprobs import spelling
from depthbatch.server.dialects.openai import OpenAIDialect
from depthbatch.server.wire import Json


class CompletionBody(Body):
    prompt: Any
    add_special_tokens: Literal[True] | None = None
    echo: bool | None = None


class Completions(OpenAIDialect):
    def parse(self) -> Query:
        body, fields = parse_body(self.exchange.body, CompletionBody)
        limit = fields.setdefault("max_tokens", 16)  # OpenAI's default; null has no limit
        echo: EchoMode = "before" if body.echo else None
        if echo and type(limit) is int and limit == 0:
            echo, fields["max_tokens"] = "before" if body.max_completion_tokens else "alone", 1
        self._body, query = body, read_query(body, fields, split_prompts(body.prompt))
        return dataclasses.replace(query, echo=echo)

    def _kind(self, streamed: bool) -> Json:
        return {"object": "text_completion"}

    def _text(self, output: CompletionOutput, streamed: bool) -> Json:
        return {"text": output.content}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "tokens": [spelling(self.tokenizer, entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [partial(self._top, entry) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        # Of two that print alike, the better.
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            top.setdefault(spelling(self.tokenizer, token), logprob)
        return top
