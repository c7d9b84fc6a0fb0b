"""Prompts and chats become checked requests. The server and `LLM` share this way in."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from depthbatch.engine.requests import another_choice, context_error, make_request
from depthbatch.errors import RequestError
from depthbatch.params import SamplingParams
from depthbatch.protocol import ModelInfo
from depthbatch.text.choice import Choice
from depthbatch.text.messages import plain_messages
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer


def split_prompts(prompts: Any) -> list[Any]:
    """A text, token ids, or a list of either, as a list."""
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple | np.ndarray):
        raise RequestError("prompt must be a string, token ids, or a list of either", "prompt")
    is_one = len(prompts) and isinstance(prompts[0], int | np.integer)
    return [prompts] if is_one else list(prompts)


class Intake:
    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.info, self.tokenizer, self._template = info, tokenizer, template
        self._ids = itertools.count()
        names = [*info.turn_ends, template.special_tokens.get("eos_token", "")]
        self._turn_ends = [token for token in map(tokenizer.token_id, names) if token is not None]

    def completion(self, prompt: Any, params: SamplingParams, first_index: int = 0) -> list[Choice]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, is_chat=False)
        elif not isinstance(prompt, list | tuple | np.ndarray):
            raise RequestError("each prompt must be a string or a list of token ids", "prompt")
        return self._choices(prompt, params, first_index, is_chat=False)

    def chat(
        self, messages: Any, params: SamplingParams, variables: Mapping[str, Any] | None = None
    ) -> list[Choice]:
        text = self._template.render(plain_messages(messages), variables or {})
        return self._choices(self._encode(text, is_chat=True), params, 0, is_chat=True)

    def _encode(self, text: str, is_chat: bool) -> list[int]:
        param = "messages" if is_chat else "prompt"
        if 0 < self.tokenizer.longest_token * self.info.context < len(text):
            problem = f"The prompt has {len(text)} characters, more than that many tokens can hold."
            raise context_error(self.info, problem, param)
        # A template writes its own opening token.
        return self.tokenizer.encode(text, not is_chat, param)

    def _choices(
        self, prompt: Sequence[int], params: SamplingParams, first_index: int, is_chat: bool
    ) -> list[Choice]:
        if params.stop_strings and not self.tokenizer.exists:
            raise RequestError("this model has no tokenizer.json: use stop_token_ids", "stop")
        # Special tokens never reach the text, so a stop string that is one stops by its id.
        ids = map(self.tokenizer.token_id, params.stop_strings)
        if special := sorted(self.tokenizer.special.intersection(ids)):
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *special])
        turn_ends = self._turn_ends if is_chat else ()
        first = make_request(next(self._ids), prompt, params, self.info, turn_ends)
        requests = [first]
        requests += [another_choice(first, next(self._ids), i) for i in range(1, params.n or 1)]
        return [
            Choice(index, request, self.tokenizer, is_chat)
            for index, request in enumerate(requests, first_index)
        ]
