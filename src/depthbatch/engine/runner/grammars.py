"""Which tokens a request's grammar allows next."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import FAILED, SamplingTable
from depthbatch.engine.runner.digits import MAX_DIGITS, DigitCap

if TYPE_CHECKING:  # the engine also runs without it, on a bare PyTorch image
    from llguidance import LLMatcher, LLTokenizer

_Guided = list[tuple[int, int]]  # rows and their seats


class Grammars:
    """A matcher belongs to its request, not to a seat, so it outlasts a preemption."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, eos_tokens: Sequence[int]) -> None:
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._eos = next((token for token in eos_tokens if token < vocabulary), None)
        self._matchers: dict[int, LLMatcher] = {}
        self._digit_runs: dict[int, int] = {}  # by request: the digits that its reply ends with
        self._seated: dict[int, Request] = {}
        # Now, since building it stops every thread. If it fails, so does each grammar.
        with contextlib.suppress(ImportError, ConfigError, ValueError):
            _ = self._digit_cap

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if (data := self._checkpoint.read("tokenizer.json")) is None:
            raise ValueError("this model has no tokenizer.json")
        return LLTokenizer(data.decode(), self._vocabulary, self._eos)

    @functools.cached_property
    def _digit_cap(self) -> DigitCap:
        return DigitCap(self._tokenizer)

    def compile(self, grammar: str) -> "LLMatcher":
        """Slow, and safe in another thread."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # or errors would quote the user's text
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def add(self, request_id: int, matcher: "LLMatcher") -> None:
        self._matchers[request_id], self._digit_runs[request_id] = matcher, 0

    def remove(self, request_id: int) -> str | None:
        """Forget a request's matcher, and say what went wrong with it, if anything did."""
        self._digit_runs.pop(request_id, None)
        matcher = self._matchers.pop(request_id, None)
        return matcher.get_error() if matcher and matcher.is_error() else None

    def clear(self) -> None:
        self._matchers.clear()
        self._digit_runs.clear()
        self._seated.clear()

    def seat(self, seat: int, request: Request) -> None:
        self._seated.pop(seat, None)
        if request.grammar is not None:
            self._seated[seat] = request

    def mask(self, table: SamplingTable, seats: Ints, positions: Ints) -> _Guided:
        """Write the masks of the seats that are about to draw a token."""
        if not self._matchers:
            return []
        guided = []
        for row, (seat, position) in enumerate(
            zip(seats.tolist(), positions.tolist(), strict=True)
        ):
            if (request := self._seated.get(seat)) and position >= len(request.prompt):
                self._write_mask(request, table.masks[seat])
                table.settings["masked"][seat] = True
                guided.append((row, seat))
        return guided

    def advance(self, table: SamplingTable, guided: _Guided, tokens: Ints) -> None:
        """Take in the tokens drawn. One that breaks its matcher becomes `FAILED`."""
        for row, seat in guided:
            request, token = self._seated[seat], int(tokens[row])
            matcher = self._matchers[request.id]
            if token != FAILED and token not in request.stop_tokens:
                matcher.consume_token(token)
                table.complete[seat] = matcher.is_stopped()
                run = self._digit_runs[request.id]
                self._digit_runs[request.id] = self._digit_cap.run_after(run, token)
            if matcher.is_error():
                tokens[row] = FAILED

    def _write_mask(self, request: Request, mask: Ints) -> None:
        matcher = self._matchers[request.id]
        mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(mask))
        # The matcher knows one end token, and a request may have several.
        if matcher.is_accepting():
            for token in request.stop_tokens:
                mask[token >> 5] |= 1 << (token & 31)
        if self._digit_runs[request.id] >= MAX_DIGITS and "%json" in (request.grammar or ""):
            self._digit_cap.apply(matcher, mask)
