"""OpenAI's Chat Completions."""

from functools import partial
from typing import Any, Literal

from pydantic import ConfigDict

from depthbatch.core.errors import RequestError
from depthbatch.core.params import MAX_TOP_LOGPROBS, check_number
from depthbatch.core.results import CompletionOutput, TokenLogprob, ToolCall
from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.conversation import (
    THINKING_VARIABLES,
    Conversation,
    read_messages,
    with_effort,
)
from depthbatch.frontend.intake import read_ending
from depthbatch.frontend.tools import read_tools
from depthbatch.server.bodies import Strict, checked_body, parse_fields
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.fields import Body, read_query, without_nulls
from depthbatch.server.dialects.logprobs import describe
from depthbatch.server.dialects.openai import OpenAIDialect
from depthbatch.server.wire import Json


class ThinkingOptions(Strict):
    """OpenRouter's `reasoning`, or the `thinking` of Anthropic and DeepSeek."""

    model_config = ConfigDict(extra="forbid")  # such as a budget, which we would not keep to

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    exclude: Literal[False] | None = None


class ChatFields(Strict):
    """The fields that make a chat's prompt. `/tokenize` takes them too."""

    messages: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    verbosity: str | None = None
    reasoning_effort: str | None = None
    # Each provider has its own name for this switch.
    enable_thinking: bool | None = None
    think: bool | None = None
    reasoning: ThinkingOptions | None = None
    thinking: ThinkingOptions | None = None

    @property
    def effort(self) -> str | None:
        nested = (options.effort for options in (self.reasoning, self.thinking) if options)
        return next(filter(None, (self.reasoning_effort, *nested)), None)

    def conversation(self) -> Conversation:
        return Conversation(
            read_messages(self.messages),
            read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            self._variables(),
            read_ending(self.add_generation_prompt, self.continue_final_message),
        )

    def _variables(self) -> dict[str, Any]:
        switches = {self.enable_thinking, self.think}
        for options in filter(None, (self.reasoning, self.thinking)):
            switches |= {options.enabled, options.type and options.type != "disabled"}
        switches.discard(None)
        given = self.chat_template_kwargs or {}
        if switches:
            switches |= {bool(given[name]) for name in THINKING_VARIABLES if name in given}
        if len(switches) > 1:
            raise RequestError("this request turns thinking both on and off", "enable_thinking")
        hints = without_nulls(verbosity=self.verbosity)
        if switches:
            hints |= dict.fromkeys(THINKING_VARIABLES, switches.pop())
        return with_effort(hints | given, self.effort)


class ChatBody(Body, ChatFields):
    add_special_tokens: Literal[False] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


def read_chat(fields: Json) -> tuple[ChatBody, Query]:
    """The other dialects put their requests in these terms, so each rule is the same in all."""
    body = checked_body(ChatBody, fields)
    alternatives = body.top_logprobs or 0
    check_number("top_logprobs", alternatives, 0, MAX_TOP_LOGPROBS, whole=True)
    if alternatives and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    settings = {
        "logprobs": alternatives if body.logprobs else None,
        "reasoning_effort": body.effort,
    }
    return body, read_query(body, fields | settings, [body.conversation()])


class ChatCompletions(OpenAIDialect):
    _has_sent_roles = False

    def parse(self) -> Query:
        self._body, query = read_chat(parse_fields(self.exchange.body))
        return query

    def _opening_choices(self) -> list[Json]:
        if self._has_sent_roles:
            return []
        self._has_sent_roles = True
        delta = {"role": "assistant", "content": "", "refusal": None}
        return [
            self._choice(index, [], streamed=True) | {"delta": delta}
            for index in range(len(self.exchange.choices))
        ]

    def _kind(self, streamed: bool) -> Json:
        return {
            "object": "chat.completion.chunk" if streamed else "chat.completion",
            "service_tier": "flex" if self.exchange.workload == BACKGROUND else "default",
        }

    def _text(self, output: CompletionOutput, streamed: bool) -> Json:
        parts = {
            "content": output.content,
            "reasoning": output.reasoning,
            "reasoning_content": output.reasoning,  # clients are divided between the two names
            "tool_calls": [_call(call, streamed) for call in output.tool_calls],
        }
        said = {name: part for name, part in parts.items() if part}
        if streamed:
            return {"delta": said}
        empty = {"role": "assistant", "content": None if output.tool_calls else "", "refusal": None}
        return {"message": empty | said}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        content = [partial(describe, self.tokenizer, entry) for entry in entries]
        return {"content": content, "refusal": None}


def _call(call: ToolCall, streamed: bool) -> Json:
    index: Json = {"index": call.index} if streamed else {}
    if not call.name:
        return index | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return index | {"id": call.id, "type": "function", "function": function}
