"""Puts a Responses request in the terms of Chat Completions."""

import dataclasses
import json
from typing import Any, Literal

from pydantic import ConfigDict, Field

from depthbatch.core.errors import RequestError
from depthbatch.core.params import check_limit
from depthbatch.core.workloads import BACKGROUND
from depthbatch.server.bodies import Metadata, Strict, checked
from depthbatch.server.dialects.chat import read_chat
from depthbatch.server.dialects.fields import (
    ONLY_WITH_CHOICES,
    refuse,
    with_format_named,
    without_nulls,
)
from depthbatch.server.dialects.responses.items import as_messages, input_items
from depthbatch.server.dialects.responses.tools import ToolSet, read_tool_choice
from depthbatch.server.unsupported import not_implemented, refuse_fields
from depthbatch.server.wire import Json

# The store adds this field to a body: the items that `previous_response_id` stands for.
PREVIOUS_ITEMS = "previous_items"

_LOGPROBS = "message.output_text.logprobs"
_REFUSED: dict[str, tuple[Any, ...]] = ONLY_WITH_CHOICES | {
    "context_management": ([],),
    "conversation": (),
    "messages": (),
    "prompt": (),
}


class Reasoning(Strict):
    model_config = ConfigDict(extra="forbid")  # such as a budget, which we would not keep to

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Strict):
    format: Format | None = None
    verbosity: str | None = None


class StoreFields(Strict):
    """Those that the store reads too."""

    store: bool | None = None
    background: bool | None = None
    stream: bool | None = None
    previous_response_id: str | None = Field(None, max_length=256)


class ResponsesBody(StoreFields):
    input: Any = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    metadata: Metadata | None = None
    truncation: Literal["auto", "disabled"] | None = None
    prompt_cache_options: Json | None = None
    max_tool_calls: int | None = None  # of hosted tools, so it changes nothing
    safety_identifier: str | None = None
    user: str | None = None


class ResponsesRequest:
    def __init__(self, fields: Json) -> None:
        refuse_fields(fields, _REFUSED)
        self.body = body = checked(ResponsesBody, fields)
        self.tools = ToolSet(body.tools or [])
        self._check()
        own = ResponsesBody.model_fields
        chat = {name: value for name, value in fields.items() if name not in own}
        chat |= without_nulls(
            messages=self._messages(fields.get(PREVIOUS_ITEMS)),
            tools=self.tools.functions,
            tool_choice=read_tool_choice(body.tool_choice),
            max_tokens=body.max_output_tokens,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            verbosity=body.text and body.text.verbosity,
            response_format=self._format(),
            logprobs=_LOGPROBS in (body.include or ()) or bool(fields.get("top_logprobs")),
            stream=body.stream or body.background,  # the store follows a background one's events
        )
        chat_body, query = read_chat(chat)
        if chat_body.logprobs and body.tools and body.tool_choice != "none":
            raise not_implemented("include", f" as {_LOGPROBS} beside tools: use Chat Completions")
        query = with_format_named(query, "text.format")
        self.query = dataclasses.replace(query, workload=BACKGROUND) if body.background else query
        self.settings = self._settings() | {
            "parallel_tool_calls": chat_body.parallel_tool_calls is not False,
            "prompt_cache_key": chat_body.prompt_cache_key,
            "top_logprobs": chat_body.top_logprobs or 0,
        }
        for name in ("tools", "tool_choice", "text"):
            try:
                json.dumps(self.settings[name], allow_nan=False)
            except ValueError:
                refuse(name, "holds NaN or an infinity, which is not JSON")

    def _check(self) -> None:
        check_limit("max_output_tokens", self.body.max_output_tokens)
        if self.body.background and self.body.store is False:
            refuse("background", "needs the response to be stored, but store is false")
        if (self.body.prompt_cache_options or {}).get("prewarm"):
            raise not_implemented("prompt_cache_options.prewarm", ": set max_output_tokens to 1")

    def _messages(self, previous: Any) -> list[Json]:
        body = self.body
        items = [(item, f"input[{i}]") for i, item in enumerate(input_items(body.input))]
        if body.previous_response_id:
            if not isinstance(previous, list):
                raise not_implemented("previous_response_id", " without a server to store it")
            items = [(item, "previous_response_id") for item in previous] + items
        messages = as_messages(items)
        if body.reasoning and body.reasoning.context == "current_turn":
            users = [index for index, message in enumerate(messages) if message["role"] == "user"]
            for message in messages[: max(users, default=0)]:
                message.pop("reasoning_content", None)
        if body.instructions:
            messages.insert(0, {"role": "system", "content": body.instructions})
        if not messages:
            raise RequestError("input must be a string or a list of at least one item", "input")
        return messages

    def _format(self) -> Json | None:
        if not (format := self.body.text and self.body.text.format):
            return None
        if format.type != "json_schema":
            return {"type": format.type}
        if format.schema_ is None:
            refuse("text.format", "has the type json_schema, which needs schema, an object")
        return {"type": format.type, "schema": format.schema_, "strict": format.strict}

    def _settings(self) -> Json:
        """What a response repeats of its request."""
        body, text = self.body, self.body.text or TextOptions()
        format = self._format() or {"type": "text"}
        if text.format and "schema" in format:
            format["name"] = text.format.name
        repeated = "instructions", "max_output_tokens", "max_tool_calls", "previous_response_id"
        return {name: getattr(body, name) for name in (*repeated, "safety_identifier", "user")} | {
            "background": bool(body.background),
            "store": body.store is not False,
            "metadata": body.metadata or {},
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "text": without_nulls(format=format, verbosity=text.verbosity),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "truncation": "disabled",
        }
