"""Prompts and chats become checked requests. The server and `LLM` share this way in."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from depthbatch.engine.requests import another_choice, context_error, make_request
from depthbatch.errors import RequestError
from depthbatch.params import SamplingParams
from depthbatch.protocol import ModelInfo, Request
from depthbatch.text.choice import Choice
from depthbatch.text.conversation import Conversation, read_messages
from depthbatch.text.echo import Echo
from depthbatch.text.grammar import Schema, write_grammar
from depthbatch.text.prompt import ChatPrompt, PromptWriter
from depthbatch.text.reasoning import END_THINK, Thinking
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.text.tools import Tools
from depthbatch.text.turn import TurnShape


def split_prompts(prompts: Any) -> list[Any]:
    """A text, token ids, or a list of either, as a list."""
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple | np.ndarray):
        raise RequestError("prompt must be a string, token ids, or a list of either", "prompt")
    is_one = len(prompts) and isinstance(prompts[0], int | np.integer)
    return [prompts] if is_one else list(prompts)


def turn_end_tokens(info: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    names = [*info.turn_ends, template.special_tokens.get("eos_token", "")]
    return [token for token in map(tokenizer.token_id, names) if token is not None]


class Intake:
    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.info, self.tokenizer, self.template = info, tokenizer, template
        self.writer = PromptWriter(template, tokenizer)
        has_tag = tokenizer.added_token(END_THINK) is not None
        self._thinks = has_tag or END_THINK in (template.source or "")
        self._ids = itertools.count()
        self._turn_ends = turn_end_tokens(info, tokenizer, template)

    def completion(
        self,
        prompt: Any,
        params: SamplingParams,
        first_index: int = 0,
        grammar: str | None = None,
        echo: Literal["before", "alone"] | None = None,
    ) -> list[Choice]:
        text = prompt if isinstance(prompt, str) else None
        if text is not None:
            self._check_length(text, "prompt")
            prompt = self.tokenizer.encode(text, True, "prompt")
        elif not isinstance(prompt, list | tuple | np.ndarray):
            raise RequestError("each prompt must be a string or a list of token ids", "prompt")
        scored = bool(echo) and params.logprobs is not None
        requests = self._requests(prompt, params, (), grammar, scored)
        echoed = Echo.of(self.tokenizer, prompt, text, echo == "alone") if echo else None
        return [
            Choice(index, request, self.tokenizer, echo=echoed)
            for index, request in enumerate(requests, first_index)
        ]

    def chat(
        self,
        messages: Any,
        params: SamplingParams,
        variables: Mapping[str, Any] | None = None,
        schema: Schema | None = None,
        tools: Tools | None = None,
    ) -> list[Choice]:
        written = self.render(messages, variables, tools)
        self._check_length(written.text, "messages")
        prompt = written.tokens()
        turn = TurnShape(Thinking.after(written.text, self._thinks), tools, self.writer.call_format)
        grammar = write_grammar(schema, turn, self.tokenizer)
        return [
            Choice(index, request, self.tokenizer, turn)
            for index, request in enumerate(
                self._requests(prompt, params, self._turn_ends, grammar)
            )
        ]

    def grammar(self, schema: Schema | None) -> str | None:
        """For `completion`, made once for all of a request's prompts."""
        return write_grammar(schema, TurnShape(), self.tokenizer)

    def render(
        self, messages: Any, variables: Mapping[str, Any] | None, tools: Tools | None
    ) -> ChatPrompt:
        return self.writer.write(Conversation(read_messages(messages), tools, variables or {}))

    def _check_length(self, text: str, param: str) -> None:
        too_long = 0 < self.tokenizer.longest_token * self.info.context < len(text)
        if too_long or self.tokenizer.surely_exceeds(text, self.info.context):
            problem = f"The prompt has {len(text)} characters, which make more tokens than that."
            raise context_error(self.info, problem, param)

    def _requests(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        turn_ends: Sequence[int],
        grammar: str | None,
        scores_prompt: bool = False,
    ) -> list[Request]:
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(params, name):
                message = f"{name} cannot be used with a schema, which decides where a reply ends"
                raise RequestError(message, name)
        if params.stop_strings and not self.tokenizer.exists:
            raise RequestError("this model has no tokenizer.json: use stop_token_ids", "stop")
        # Special tokens never reach the text, so a stop string that is one stops by its id.
        ids = map(self.tokenizer.token_id, params.stop_strings)
        if special := sorted(self.tokenizer.special.intersection(ids)):
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *special])
        first = make_request(next(self._ids), prompt, params, self.info, turn_ends)
        first = replace(first, grammar=grammar, scores_prompt=scores_prompt)
        return [
            first,
            *(another_choice(first, next(self._ids), i) for i in range(1, params.n or 1)),
        ]
