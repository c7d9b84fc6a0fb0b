"""OpenAI's shapes for responses and stream chunks."""

import dataclasses
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from depthbatch.errors import EngineError
from depthbatch.results import CompletionOutput, TokenLogprob
from depthbatch.server.bodies import Body
from depthbatch.server.visit import Visit
from depthbatch.text.choice import joint_timings
from depthbatch.text.tokenizer import Tokenizer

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
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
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
        if output.finish_reason == "error":
            raise EngineError("the model's logits were not finite: its weights may be damaged")
        choice = {
            "index": output.index,
            **self._text(output.text, streamed),
            "logprobs": self._logprobs(output.logprobs) if output.logprobs else None,
            "finish_reason": output.finish_reason,
        }
        if self.body.return_token_ids:
            choice |= {"token_ids": output.token_ids, "depths": output.depths}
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
    def _text(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...


class ChatFormat(Format):
    def opening_chunks(self) -> list[Json]:
        chunks = [self.chunk(CompletionOutput(choice.index)) for choice in self.choices]
        for chunk in chunks:
            chunk["choices"][0]["delta"] = {"role": "assistant", "content": ""}
        return chunks

    def _object(self, streamed: bool) -> str:
        return "chat.completion.chunk" if streamed else "chat.completion"

    def _text(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        def item(token: int, logprob: float) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self._spelling(token), "logprob": logprob, "bytes": data}

        def described(entry: TokenLogprob) -> Json:
            top = [item(*pair) for pair in entry.top.items()]
            return item(entry.token_id, entry.logprob) | {"top_logprobs": top}

        return {"content": [partial(described, entry) for entry in entries]}


class CompletionFormat(Format):
    def _object(self, streamed: bool) -> str:
        return "text_completion"

    def _text(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "tokens": [self._spelling(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [partial(self._top, entry) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            top.setdefault(self._spelling(token), logprob)  # of two that print alike, the better
        return top
