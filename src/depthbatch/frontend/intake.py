"""Prompts and conversations become checked requests. The server and `LLM` share this way in."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from depthbatch.core.errors import RequestError
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import ModelInfo, Request
from depthbatch.core.requests import another_choice, context_error, make_request
from depthbatch.frontend.choice import Choice
from depthbatch.frontend.constraints import Constraint, read_constraint
from depthbatch.frontend.conversation import Conversation, Ending, read_messages
from depthbatch.frontend.echo import Echo
from depthbatch.frontend.formats.known import THINK
from depthbatch.frontend.grammar import write_grammar
from depthbatch.frontend.prompt import PromptWriter
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.turn import TurnShape

MAX_LENGTH = 1_000_000  # characters or tokens, of input that need not fit the context

Prompt = Conversation | str | Sequence[int]
EchoMode = Literal["before", "alone"] | None  # where the prompt is repeated


def split_prompts(prompts: Any) -> list[Any]:
    """A text, token ids, or a list of either, as a list."""
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple):
        raise RequestError("prompt must be a string, token ids, or a list of either", "prompt")
    return [prompts] if prompts and isinstance(prompts[0], int) else list(prompts)


def read_ending(add_generation_prompt: bool | None, continue_final_message: bool | None) -> Ending:
    if not continue_final_message:
        return "reply" if add_generation_prompt in (None, True) else "closed"
    if add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise RequestError(message, "continue_final_message")
    return "open"


def check_length(param: str, length: int, unit: str = "characters") -> None:
    if length > MAX_LENGTH:
        raise RequestError(f"{param} has {length:,} {unit}, and the limit is {MAX_LENGTH:,}", param)


def turn_end_tokens(info: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    names = [*info.turn_ends, template.special_tokens.get("eos_token", "")]
    return [token for token in map(tokenizer.token_id, names) if token is not None]


class Intake:
    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.info, self.tokenizer, self.template = info, tokenizer, template
        self.writer = PromptWriter(template, tokenizer)
        self._ids = itertools.count()
        self._turn_ends = turn_end_tokens(info, tokenizer, template)
        after_calls = map(tokenizer.added_token, self.writer.formats.calls.turn_ends)
        self._turn_ends += [token for token in after_calls if token is not None]

    def prepare(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        constraint: Constraint | None = None,
        echo: EchoMode = None,
        owner: str = "",
    ) -> list[list[Choice]]:
        """The choices of each prompt of one HTTP request, or of one call of `LLM`."""
        parent_id, groups = next(self._ids), []
        grammars: dict[object, str | None] = {}  # the prompts share one wherever they can
        for prompt, params in prompts:
            turn = echoed = None
            if isinstance(prompt, Conversation):
                tokens, turn = self._chat_tokens(prompt, params)
            else:
                tokens, text = self._completion_tokens(prompt, params)
            shape = turn or TurnShape()
            key = id(params.structured_outputs), id(shape.tools), shape.thinking
            if key not in grammars:
                grammars[key] = write_grammar(_either(constraint, params), shape, self.tokenizer)
            request = self._request(tokens, params, turn, grammars[key])
            if echo and not turn:
                echoed = Echo.of(self.tokenizer, tokens, text, echo == "alone")
            scored = bool(echoed) and params.logprobs is not None
            request = replace(request, owner=owner, parent_id=parent_id, scores_prompt=scored)
            others = [another_choice(request, next(self._ids), i) for i in range(1, params.n or 1)]
            requests = enumerate([request, *others])
            groups.append([Choice(*each, self.tokenizer, turn, echoed) for each in requests])
        return groups

    def completion(self, prompt: Any, params: SamplingParams) -> list[Choice]:
        return self.prepare([(prompt, params)])[0]

    def chat(self, messages: Any, params: SamplingParams) -> list[Choice]:
        return self.completion(Conversation(read_messages(messages)), params)

    def _chat_tokens(
        self, conversation: Conversation, params: SamplingParams
    ) -> tuple[Sequence[int], TurnShape]:
        prompt = self.writer.write(conversation)
        tokens = self._encode(prompt.text, prompt.tokens, params, "messages")
        continued = conversation.messages[-1].content if conversation.ending == "open" else ""
        calls, reasoning = self.writer.formats.calls, self.writer.formats.reasoning
        thinking = Thinking.after(prompt.text, reasoning, continued)
        turn = TurnShape(thinking, conversation.tools, calls, bool(continued), reasoning or THINK)
        return self._truncated(tokens, params), turn

    def _completion_tokens(
        self, prompt: Any, params: SamplingParams
    ) -> tuple[Sequence[int], str | None]:
        """With the text that they spell, if that is the one given."""
        if not isinstance(prompt, str):
            if not isinstance(prompt, list | tuple | np.ndarray):
                raise RequestError("each prompt must be a string or a list of token ids", "prompt")
            return self._truncated(prompt, params), None
        encode = self.tokenizer.encode
        tokens = self._encode(prompt, lambda: encode(prompt, True, "prompt"), params, "prompt")
        if len(kept := self._truncated(tokens, params)) == len(tokens):
            return tokens, prompt
        opening = encode("", True, "prompt")  # models go astray without their opening token
        if tokens[: len(opening)] == opening and len(opening) < len(kept):
            kept = [*opening, *kept[len(opening) :]]
        return kept, None

    def _encode(
        self, text: str, encode: Callable[[], list[int]], params: SamplingParams, param: str
    ) -> list[int]:
        """A text that is far too long is refused without tokenizing it all."""
        too_long = 0 < self.tokenizer.longest_token * self.info.context < len(text)
        if too_long or self.tokenizer.surely_exceeds(text, self.info.context):
            if not params.truncate_prompt_tokens:
                cause = f"The prompt has {len(text)} characters, which make more tokens than that."
                raise context_error(self.info, cause, param)
            check_length(param, len(text))
        return encode()

    def _truncated(self, tokens: Any, params: SamplingParams) -> Sequence[int]:
        count = params.truncate_prompt_tokens
        if count == -1:
            reply = min(max(params.max_tokens or 1, 1), self.info.context - 1)
            count = self.info.context - reply
        kept: Sequence[int] = tokens[-count:] if count else tokens
        return kept

    def _request(
        self,
        tokens: Sequence[int],
        params: SamplingParams,
        turn: TurnShape | None,
        grammar: str | None,
    ) -> Request:
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(params, name):
                message = f"{name} cannot be used with a schema, which decides where a reply ends"
                raise RequestError(message, name)
        if params.stop_strings and not self.tokenizer.exists:
            raise RequestError("this model has no tokenizer.json: use stop_token_ids", "stop")
        # A stop string that is one special token stops by its id, unless reasoning may hold it.
        special = self.tokenizer.special.intersection(
            map(self.tokenizer.token_id, params.stop_strings)
        )
        if special and (not turn or turn.thinking is Thinking.OFF):
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *special])
        if params.structured_outputs is not None:  # the grammar holds it
            params = replace(params, structured_outputs=None)
        turn_ends = self._turn_ends if turn else ()
        request = make_request(next(self._ids), tokens, params, self.info, turn_ends)
        return replace(request, grammar=grammar)


def _either(constraint: Constraint | None, params: SamplingParams) -> Constraint | None:
    own = read_constraint({"structured_outputs": params.structured_outputs})
    if own and constraint:
        raise RequestError(f"give {constraint.param} or structured_outputs, not both", own.param)
    return own or constraint
