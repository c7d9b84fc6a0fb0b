"""One sequence's tokens become events. Streamed or not, a reply is made of the same ones."""

import codecs
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from depthbatch.core.errors import RequestError
from depthbatch.core.params import MAX_STOP_LENGTH
from depthbatch.core.protocol import Finished, Output, PromptScores, Request
from depthbatch.core.results import TokenLogprob
from depthbatch.core.sampling import Samples
from depthbatch.core.timings import Timings
from depthbatch.frontend.echo import Echo
from depthbatch.frontend.events import End, Event, Text, Tokens
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.turn import TurnReader, TurnShape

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
        self.token_count = self.reasoning_tokens = self.loops = 0
        self.finished: Finished | None = None
        self.ended_in_call = False
        self.first_token_at: float | None = None
        self._tokenizer = tokenizer
        self._tags = set(map(tokenizer.added_token, turn.tags if turn else ()))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reader = TurnReader(turn or TurnShape(), request.sampling)
        self._characters = len(echo.text) if echo else 0
        self._events: list[Event] = [Text(echo.text)] if echo else []
        self._tokens = self._no_tokens()
        self._recent = self._latest = ""  # the text's end, and the last piece of that
        self.has_news = False
        if echo and self._tokens.logprobs is not None:
            self._tokens.logprobs.append(TokenLogprob(int(request.prompt[0]), None, {}, 0))

    @property
    def text(self) -> str:
        """The whole reply so far, read or not."""
        return self._reader.text

    @property
    def stopped(self) -> bool:
        """A stop string was met. The engine runs on until it is told."""
        return self._reader.stopped

    @property
    def stop_string(self) -> str | None:
        """The one that was met: the first to begin, of those that the last piece completed."""
        if not self.stopped:
            return None
        text, old = self._recent, len(self._recent) - len(self._latest)

        def place(stop: str) -> tuple[int, int]:
            start = text.find(stop, max(0, old - len(stop) + 1))
            return (0, start) if start >= 0 else (1, -text.rfind(stop))  # or text was held back

        return min(self.request.sampling.stop_strings, key=place)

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

    def add_scores(self, scores: PromptScores) -> None:
        assert self.echo
        for row in range(len(scores.samples.tokens)):
            self._add_logprob(scores.samples, row, self.echo.offsets[scores.first_position + row])

    def add(self, output: Output, row: int) -> None:
        if self.stopped or (self.echo and self.echo.alone):
            return
        params, token = self.request.sampling, int(output.samples.tokens[row])
        self.first_token_at = self.first_token_at or time.monotonic()
        self.has_news = True
        self.token_count += 1
        self.loops += (depth := int(output.depths[row]))
        self._tokens.ids.append(token)
        self._tokens.depths.append(depth)
        self._add_logprob(output.samples, row, self._characters)
        opens_text = self.token_count == 1 and self.turn is not None and not self.turn.continues
        data = self._tokenizer.token_bytes(token, opens_text)
        may_stop = self.token_count >= (params.min_tokens or 0)
        is_special = token in self._tokenizer.special and token not in self._tags
        is_cut = token in self.request.stop_tokens and not params.include_stop_str_in_output
        if is_cut or (is_special and params.skip_special_tokens):
            hidden = data.decode(errors="replace")
            if any(hidden in stop for stop in params.stop_strings):
                self._remember(hidden)
            self._events += self._reader.feed_hidden(hidden, may_stop)
        else:
            self._write(self._decoder.decode(data), may_stop)

    def finish(self, finished: Finished) -> None:
        self.finished, self.has_news = finished, True
        if not self.stopped:
            self._write(self._decoder.decode(b"", final=True), may_stop=True)
        self._events += self._reader.finish()
        reason: str = "stop" if self.stopped else finished.reason
        if reason == "stop" and self.echo and self.echo.alone:
            reason = "length"
        elif reason == "stop" and self._reader.has_whole_calls:
            reason, self.ended_in_call = "tool_calls", True
        error = str(self.failure) if self.failure else None
        self._events.append(End(reason, error, self.overload_threshold, finished.lowered_depth))

    def read(self) -> list[Event]:
        """What is new since the last read."""
        events = [self._tokens, *self._events]
        self._tokens, self._events, self.has_news = self._no_tokens(), [], False
        return events

    def _add_logprob(self, samples: Samples, row: int, offset: int) -> None:
        if self._tokens.logprobs is not None:
            best = slice(self.request.sampling.logprobs)
            values = samples.top_logprobs[row, best].clip(_LOGPROB_FLOOR).tolist()
            top = dict(zip(samples.top_tokens[row, best].tolist(), values, strict=True))
            own = max(float(samples.logprobs[row]), _LOGPROB_FLOOR)
            self._tokens.logprobs.append(TokenLogprob(int(samples.tokens[row]), own, top, offset))

    def _write(self, text: str, may_stop: bool) -> None:
        self._characters += len(text)
        if self.request.sampling.stop:
            self._remember(text)
        reasoning = self._reader.reasoning
        before_answer = reasoning.thinking is not Thinking.OFF
        self._events += self._reader.feed(text, may_stop)
        if before_answer and reasoning.has_thought:
            self.reasoning_tokens = self.token_count

    def _remember(self, piece: str) -> None:
        self._recent, self._latest = self._recent[-MAX_STOP_LENGTH:] + piece, piece

    def _no_tokens(self) -> Tokens:
        return Tokens(logprobs=None if self.request.sampling.logprobs is None else [])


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
