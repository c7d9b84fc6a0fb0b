"""One sequence's tokens become its text. Streamed or not, the same pieces are joined."""

import codecs
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from depthbatch.errors import RequestError
from depthbatch.kernels.sampling import Samples
from depthbatch.protocol import Finished, Output, PromptScores, Request
from depthbatch.results import CompletionOutput, TokenLogprob
from depthbatch.text.echo import Echo
from depthbatch.text.reasoning import ReasoningReader, Thinking
from depthbatch.text.stops import StopFilter
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.text.turn import TurnShape
from depthbatch.timeline.timings import Timings

_LOGPROB_FLOOR = -9999.0


class Choice:
    """A chat's choice has a `turn`, and a completion's may have an `echo`."""

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer,
        turn: TurnShape | None = None,
        echo: Echo | None = None,
    ) -> None:
        self.index, self.request, self.turn, self.echo = index, request, turn, echo
        self.token_count = self.reasoning_tokens = 0
        self.finished: Finished | None = None
        self.first_token_at: float | None = None
        self._tokenizer = tokenizer
        self._tags = set(map(tokenizer.added_token, turn.tags if turn else ()))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(request.sampling.stop_strings)
        self._reasoning = ReasoningReader(turn.thinking if turn else Thinking.OFF)
        self._characters = self.loops = 0
        self._pieces: list[str] = []
        self._pieces_read = 0
        self._unread = self._empty()
        if echo:
            self._unread.text, self._characters = echo.text, len(echo.text)
            if self._unread.logprobs is not None:
                self._unread.logprobs.append(TokenLogprob(int(request.prompt[0]), None, {}, 0))

    @property
    def text(self) -> str:
        """The whole reply so far, read or not."""
        return "".join(self._pieces)

    @property
    def stopped(self) -> bool:
        """A stop string was met. The engine runs on until it is told."""
        return self._stops.matched

    @property
    def cached_tokens(self) -> int:
        return self.finished.cached_tokens if self.finished else 0

    @property
    def overload_threshold(self) -> float | None:
        """The exit threshold that it ran with, if overload moved that."""
        if not (self.finished and self.request.overload):
            return None
        usual, _ = self.request.overload
        threshold = self.finished.exit_threshold
        return None if threshold == usual.threshold else threshold

    @property
    def failure(self) -> RequestError | None:
        """Why the engine could not go on: the client's schema, or the server's model."""
        if self.stopped or not self.finished or self.finished.reason != "error":
            return None
        if self.finished.error:
            message = f"the schema could not be followed: {self.finished.error[:400]}"
            return RequestError(message, code="grammar_failed")
        message = "the model's logits were not finite: its weights may be damaged"
        return RequestError(message, code="logits_not_finite", status=500)

    @property
    def has_news(self) -> bool:
        return bool(self._unread.token_ids or self._unread.finish_reason)

    def add_scores(self, scores: PromptScores) -> None:
        assert self.echo
        for row in range(len(scores.samples.tokens)):
            self._add_logprob(scores.samples, row, self.echo.offsets[scores.first_position + row])

    def add(self, output: Output, row: int) -> None:
        if self.stopped or (self.echo and self.echo.alone):
            return
        request, samples = self.request, output.samples
        token, depth = int(samples.tokens[row]), int(output.depths[row])
        self.first_token_at = self.first_token_at or time.monotonic()
        self.token_count += 1
        self.loops += depth
        self._unread.token_ids.append(token)
        self._unread.depths.append(depth)
        self._add_logprob(samples, row, self._characters)
        is_text = token not in self._tokenizer.special or token in self._tags
        if is_text and token not in request.stop_tokens:
            opens_text = self.turn is not None and self.token_count == 1
            self._write(self._decoder.decode(self._tokenizer.token_bytes(token, opens_text)))

    def finish(self, finished: Finished) -> None:
        self.finished = finished
        if not self.stopped:
            self._write(self._decoder.decode(b"", final=True))
            self._pieces.append(self._stops.flush())
        self._unread.finish_reason = "stop" if self.stopped else finished.reason
        if failure := self.failure:
            self._unread.error = str(failure)
        if self.echo and self.echo.alone and finished.reason == "stop":
            self._unread.finish_reason = "length"

    def read(self) -> CompletionOutput:
        """What is new since the last read."""
        news, self._unread = self._unread, self._empty()
        news.text += "".join(self._pieces[self._pieces_read :])
        self._pieces_read = len(self._pieces)
        return news

    def _add_logprob(self, samples: Samples, row: int, offset: int) -> None:
        if self._unread.logprobs is not None:
            best = slice(self.request.sampling.logprobs)
            values = samples.top_logprobs[row, best].clip(_LOGPROB_FLOOR).tolist()
            top = dict(zip(samples.top_tokens[row, best].tolist(), values, strict=True))
            own = max(float(samples.logprobs[row]), _LOGPROB_FLOOR)
            self._unread.logprobs.append(TokenLogprob(int(samples.tokens[row]), own, top, offset))

    def _write(self, text: str) -> None:
        self._characters += len(text)
        if not self._reasoning.is_at_answer:
            self._reasoning.feed(text)
            if self._reasoning.has_thought:
                self.reasoning_tokens = self.token_count
        may_stop = self.token_count >= (self.request.sampling.min_tokens or 0)
        self._pieces.append(self._stops.feed(text, may_stop))

    def _empty(self) -> CompletionOutput:
        wanted = self.request.sampling.logprobs is not None
        return CompletionOutput(self.index, logprobs=[] if wanted else None)


def _raise(choice: Choice, error: Exception) -> None:
    raise error


def deliver(
    output: Output,
    choices: Mapping[int, Choice],
    on_error: Callable[[Choice, Exception], None] = _raise,
) -> Iterator[Choice]:
    """Hand a step's output to the choices that are still wanted, and yield each that changed."""
    for scores in output.prompt_scores:
        if choice := choices.get(scores.id):
            try:
                choice.add_scores(scores)
            except Exception as error:
                on_error(choice, error)
    for row, request_id in enumerate(output.request_ids.tolist()):
        if choice := choices.get(request_id):
            try:
                choice.add(output, row)
            except Exception as error:
                on_error(choice, error)
            yield choice
    for finished in output.finished:
        if choice := choices.get(finished.id):
            try:
                choice.finish(finished)
            except Exception as error:
                on_error(choice, error)
            yield choice


def joint_timings(choices: Sequence[Choice], began: float, ended: float) -> Timings:
    """The parts are those of the choice that took longest."""
    parts = max((c.finished.timings for c in choices if c.finished), key=lambda t: t.total_ms)
    first_token = min(choice.first_token_at or ended for choice in choices)
    depth = sum(c.loops for c in choices) / max(1, sum(c.token_count for c in choices))
    parts = dataclasses.replace(parts, mean_depth=round(depth, 3))
    return parts.seen_from_outside(ended - began, first_token - began)
