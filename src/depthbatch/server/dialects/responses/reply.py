"""A response, and the events that stream it."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from depthbatch.core.results import TokenLogprob
from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.events import End, Tokens, Update, Usage
from depthbatch.server.bodies import parse_fields
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.fields import without_nulls
from depthbatch.server.dialects.logprobs import describe
from depthbatch.server.dialects.parts import Part, PartsDialect, measures
from depthbatch.server.dialects.responses.request import ResponsesRequest
from depthbatch.server.dialects.responses.tools import InputReader
from depthbatch.server.wire import Json, describe_error

# For each type of item: its ids' prefix, its own events' name, and the key of its text in those.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def item_id(prefix: str, response_id: str, place: object) -> str:
    """It names its response, so that a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def failed(response: Json, message: str, status: int = 500) -> Json:
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status, "server_error")
    return response | {"status": "failed", "error": {"code": code, "message": message}}


class Responses(PartsDialect):
    def parse(self) -> Query:
        request = ResponsesRequest(parse_fields(self.exchange.body))
        self._settings, self._tools = request.settings, request.tools.by_function
        self.opens_at_once = bool(request.body.background)
        self._logprobs: list[TokenLogprob] = []
        self._logprobs_sent = self._reasoning_tokens = 0
        return request.query

    def stream(self, update: Update | Exception) -> Iterator[bytes]:
        yield from super().stream(update)
        if isinstance(update, Exception):
            body, status = describe_error(update)
            self._reply = failed(self._reply, body["error"]["message"], status)
            yield self._written(self._state("failed"))

    def _written(self, event: Json) -> bytes:
        return super()._written(event | {"sequence_number": self._events_sent})

    def _state(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._reply}

    def _begin(self) -> Iterator[Json]:
        sampling = self.exchange.choices[0].request.sampling
        self._reply = {
            "id": self.exchange.reply_id,
            "object": "response",
            "created_at": self.created,
            "status": "queued" if self._settings["background"] else "in_progress",
            "model": self.model,
            "output": [],
            **self._settings,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "service_tier": "flex" if self.exchange.workload == BACKGROUND else "default",
            # A batch job finds the usage by its last mention, so no client's JSON may follow it.
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        yield self._state("created")
        yield self._state(self._reply["status"])

    def _advance(self, update: Update) -> Iterator[Json]:
        if self._reply["status"] == "queued":
            self._reply["status"] = "in_progress"
            yield self._state("in_progress")
        self._reasoning_tokens = update.usage.reasoning_tokens
        for event in update.events.get(0, ()):
            if isinstance(event, Tokens):
                self._logprobs += event.logprobs or ()
        yield from super()._advance(update)

    def _open(self, part: Part) -> Iterator[Json]:
        own: Json
        if part.call:
            tool = self._tools[part.call.name]
            kind = "custom_tool_call" if tool.is_custom else "function_call"
            own = without_nulls(call_id=part.call.id, name=tool.name, namespace=tool.namespace)
            own[_ITEMS[kind][2]] = ""
        elif part.kind == "text":
            kind, own = "message", {"role": "assistant", "content": []}
        else:
            kind, own = "reasoning", {"summary": [], "content": []}
        id = item_id(_ITEMS[kind][0], self._reply["id"], part.index)
        self._item: Json = {"id": id, "type": kind, "status": "in_progress", **own}
        self._input = InputReader() if kind == "custom_tool_call" else None
        self._item_logprobs: list[Any] = []
        yield {"type": "response.output_item.added", "output_index": part.index, "item": self._item}
        if not part.call:
            yield self._event(part, "content_part.added", part=self._content(part))

    def _add(self, part: Part, text: str) -> Iterator[Json]:
        if text := self._input.feed(text) if self._input else text:
            name, logprobs = _ITEMS[self._item["type"]][1], self._new_logprobs(part)
            yield self._event(part, f"{name}.delta", delta=text, logprobs=logprobs)

    def _close(self, part: Part) -> Iterator[Json]:
        _, name, key = _ITEMS[self._item["type"]]
        text = "".join(self._input.pieces) if self._input else part.text
        if unsent := self._new_logprobs(part):  # of last tokens with no text, as in a stop string
            yield self._event(part, f"{name}.delta", delta="", logprobs=unsent)
        logprobs = None if unsent is None else self._item_logprobs
        yield self._event(part, f"{name}.done", **{key: text}, logprobs=logprobs)
        if not part.call:
            yield self._event(part, "content_part.done", part=self._content(part))
        item = self._item | ({key: text} if part.call else {"content": [self._content(part)]})
        item["status"] = "incomplete" if part.is_cut else "completed"
        self._reply["output"].append(item)
        yield {"type": "response.output_item.done", "output_index": part.index, "item": item}

    def _end(self, end: End, update: Update) -> Iterator[Json]:
        if end.reason == "length":
            details = {"reason": "max_output_tokens"}
            self._reply |= {"status": "incomplete", "incomplete_details": details}
        else:
            self._reply |= {"status": "completed", "completed_at": int(time.time())}
        self._reply |= {"usage": _usage(update.usage), **measures(end, update)}
        yield self._state(self._reply["status"])

    def _event(self, item: Part, name: str, **fields: Any) -> Json:
        place = {"item_id": self._item["id"], "output_index": item.index}
        own = without_nulls(content_index=None if item.call else 0, **fields)
        return {"type": f"response.{name}", **place, **own}

    def _content(self, part: Part) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        extras = {"annotations": [], "logprobs": self._item_logprobs}
        return {"type": "output_text", "text": part.text, **extras}

    def _new_logprobs(self, part: Part) -> list[Any] | None:
        """Those of the text's tokens that have not been sent. None if the part is no text."""
        if part.kind != "text":
            return None
        entries = self._logprobs[max(self._logprobs_sent, self._reasoning_tokens) :]
        self._logprobs_sent = len(self._logprobs)
        stops = self.exchange.choices[0].request.stop_tokens if entries else ()
        new = [partial(describe, self.tokenizer, e) for e in entries if e.token_id not in stops]
        self._item_logprobs += new
        return new


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
