"""A message, and the events that stream it."""

import json
from collections.abc import Iterator

from pydantic_core import from_json

from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.events import End, Update, Usage
from depthbatch.server.bodies import parse_fields
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.messages.request import read_messages_request, signature
from depthbatch.server.dialects.parts import Part, PartsDialect, measures
from depthbatch.server.wire import Json

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(PartsDialect):
    def parse(self) -> Query:
        query = read_messages_request(fields := parse_fields(self.exchange.body))
        self._hides_thinking = (fields.get("thinking") or {}).get("display") == "omitted"
        self._max_tokens = query.params.max_tokens
        return query

    def _begin(self) -> Iterator[Json]:
        # What came from the cache is known only at the end, when clients take the counts again.
        usage = Usage(len(self.exchange.choices[0].request.prompt), 0, 0, 0)
        self._reply = {
            "id": self.exchange.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
        }
        yield {"type": "message_start", "message": self._reply}

    def _open(self, part: Part) -> Iterator[Json]:
        block = self._block(part)
        yield {"type": "content_block_start", "index": part.index, "content_block": block}

    def _add(self, part: Part, text: str) -> Iterator[Json]:
        if not (part.kind == "reasoning" and self._hides_thinking):
            yield _delta(part, *_DELTAS[part.kind], text)

    def _close(self, part: Part) -> Iterator[Json]:
        self._reply["content"].append(block := self._block(part))
        if part.kind == "reasoning":
            block["signature"] = signature(part.text if self._hides_thinking else "")
            yield _delta(part, "signature_delta", "signature", block["signature"])
        yield {"type": "content_block_stop", "index": part.index}

    def _end(self, end: End, update: Update) -> Iterator[Json]:
        stop = self.exchange.choices[0].stop_string if end.reason == "stop" else None
        if end.reason == "length":
            is_at_limit = update.usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif end.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        delta = {"stop_reason": reason, "stop_sequence": stop}
        totals = {"usage": self._usage(update.usage), **measures(end, update)}
        self._reply |= delta | totals
        yield {"type": "message_delta", "delta": delta, **totals}
        yield {"type": "message_stop"}

    def _block(self, part: Part) -> Json:
        if part.call:
            call = {"id": part.call.id, "name": part.call.name, "input": _input(part)}
            return {"type": "tool_use", **call}
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        thinking = "" if self._hides_thinking else part.text
        return {"type": "thinking", "thinking": thinking, "signature": ""}

    def _usage(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            "service_tier": "batch" if self.exchange.workload == BACKGROUND else "standard",
        }


def _delta(part: Part, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}


def _input(part: Part) -> Json:
    """Always an object, though a model may be cut short or write what is not JSON."""
    try:
        arguments = from_json(part.text or "{}", allow_partial=part.is_cut)
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": part.text}
