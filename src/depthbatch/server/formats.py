"""OpenAI's shapes for responses and stream chunks."""

import dataclasses
import time
import uuid
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from depthbatch.results import CompletionOutput, TokenLogprob
from depthbatch.server.bodies import Body
from depthbatch.server.visit import Visit
from depthbatch.text.calls import CallPiece
from depthbatch.text.choice import joint_timings
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.text.turn import TurnReader, TurnShape

Json = dict[str, Any]


@dataclasses.dataclass
class Format(ABC):
    visit: Visit
    body: Body
    model: str
    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        self.choices = self.visit.choices
        self._created = int(time.time())

    def whole(self) -> Json:
        choices = [self._choice(choice.read(), streamed=False) for choice in self.choices]
        return self._envelope(choices, streamed=False) | self.usage() | self.timings()

    def opening_chunks(self) -> list[Json]:
        return []

    def chunk(self, news: CompletionOutput | None) -> Json:
        return self._envelope([self._choice(news, streamed=True)] if news else [], streamed=True)

    def usage(self) -> Json:
        prompt = sum(len(first.request.prompt) for first, *_ in self.visit.prompts)
        cached = sum(first.cached_tokens for first, *_ in self.visit.prompts)
        completion = sum(choice.token_count for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        return {"usage": usage}

    def timings(self) -> Json:
        timings = self.visit.timings = joint_timings(
            self.choices, self.visit.began, time.monotonic()
        )
        return {"timings": dataclasses.asdict(timings)}

    def _envelope(self, choices: list[Json], streamed: bool) -> Json:
        return {
            "id": self.visit.id,
            "object": self._object(streamed),
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }

    def _choice(self, output: CompletionOutput, streamed: bool) -> Json:
        source = self.choices[output.index]
        if failure := source.failure:
            raise failure
        choice = {
            "index": output.index,
            "logprobs": self._logprobs(output.logprobs) if output.logprobs else None,
            "finish_reason": output.finish_reason,
            **self._text(output, streamed),
        }
        if self.body.return_token_ids:
            choice |= {"token_ids": output.token_ids, "depths": output.depths}
        if output.finish_reason and (threshold := source.overload_threshold) is not None:
            choice["exit_threshold"] = threshold  # so that the answer can be reproduced
        return choice

    def _spelling(self, token: int) -> str:
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _object(self, streamed: bool) -> str: ...

    @abstractmethod
    def _text(self, output: CompletionOutput, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...


class ChatFormat(Format):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._readers = [TurnReader(choice.turn or TurnShape()) for choice in self.choices]

    def opening_chunks(self) -> list[Json]:
        chunks = [self.chunk(CompletionOutput(choice.index)) for choice in self.choices]
        for chunk in chunks:
            chunk["choices"][0]["delta"] = {"role": "assistant", "content": ""}
        return chunks

    def _object(self, streamed: bool) -> str:
        return "chat.completion.chunk" if streamed else "chat.completion"

    def _text(self, output: CompletionOutput, streamed: bool) -> Json:
        turn = self._readers[output.index].feed(output.text, output.finish_reason)
        parts = {
            "content": turn.content,
            "reasoning": turn.reasoning,
            "reasoning_content": turn.reasoning,  # clients are divided between the two names
            "tool_calls": [_call(piece, streamed) for piece in turn.calls],
        }
        said = {name: part for name, part in parts.items() if part}
        if streamed:
            return {"delta": said, "finish_reason": turn.finish_reason}
        message = {"role": "assistant", "content": None if turn.calls else ""} | said
        return {"message": message, "finish_reason": turn.finish_reason}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        def item(token: int, logprob: float | None) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self._spelling(token), "logprob": logprob, "bytes": data}

        def described(entry: TokenLogprob) -> Json:
            top = [item(*pair) for pair in entry.top.items()]
            return item(entry.token_id, entry.logprob) | {"top_logprobs": top}

        return {"content": [partial(described, entry) for entry in entries]}


class CompletionFormat(Format):
    def _object(self, streamed: bool) -> str:
        return "text_completion"

    def _text(self, output: CompletionOutput, streamed: bool) -> Json:
        return {"text": output.text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "tokens": [self._spelling(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [partial(self._top, entry) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            top.setdefault(self._spelling(token), logprob)  # of two that print alike, the better
        return top


def _call(piece: CallPiece, streamed: bool) -> Json:
    call: Json = {"index": piece.index} if streamed else {}
    if piece.name is None:
        return call | {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return call | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
