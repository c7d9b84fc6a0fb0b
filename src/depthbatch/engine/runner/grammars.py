"""Which tokens a request's grammar allows next."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import FAILED, MAX_CHAIN, SamplingTable
from depthbatch.engine.runner.digits import MAX_DIGITS, DigitCap

if TYPE_CHECKING:  # the engine also runs without it, on a bare PyTorch image
    from llguidance import LLMatcher, LLTokenizer


class Guided(NamedTuple):
    """A row whose token is drawn under a mask."""

    row: int
    seat: int
    position: int


class _Guide:
    """A request's matcher, which goes back and forth along its reply and its drafts."""

    def __init__(self, matcher: "LLMatcher", digit_cap: DigitCap) -> None:
        self._fresh, self.matcher, self._digit_cap = matcher, matcher.deep_copy(), digit_cap
        self._tokens: list[int] = []
        self.digit_runs = [0]  # after each of those: the digits that the reply ends with
        self.error: str | None = None

    def has_failed(self) -> bool:
        if failed := self.matcher.is_error():
            self.error = self.matcher.get_error()
        return failed

    def follow(self, reply: Ints, *drawn: int) -> None:
        """Only its last few tokens can differ from those followed before."""
        same = max(0, min(len(self._tokens), len(reply)) - MAX_CHAIN)
        new = [*reply[same:].tolist(), *drawn]
        while new and same < len(self._tokens) and self._tokens[same] == new[0]:
            same, new = same + 1, new[1:]
        if same < len(self._tokens):
            self.matcher.rollback(len(self._tokens) - same)
        del self._tokens[same:], self.digit_runs[same + 1 :]
        # An error lasts, though it may have been a wrong draft's. Some grammars can't go back.
        if self.matcher.is_error():
            self.matcher = self._fresh.deep_copy()
            self.matcher.consume_tokens(self._tokens)
        for token in new:
            self.matcher.consume_token(token)
            self._tokens.append(token)
            self.digit_runs.append(self._digit_cap.run_after(self.digit_runs[-1], token))


class Grammars:
    """A matcher belongs to its request, not to a seat, so it outlasts a preemption."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: int,
        eos_tokens: Sequence[int],
        drafts: bool = False,
    ) -> None:
        """With `drafts`, it tells the runner which tokens a grammar forces."""
        self._drafts = drafts
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._eos = next((token for token in eos_tokens if token < vocabulary), None)
        self._guides: dict[int, _Guide] = {}  # by request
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
        self._guides[request_id] = _Guide(matcher, self._digit_cap)

    def remove(self, request_id: int) -> str | None:
        """Forget a request's matcher, and give its latest error, which a draft may have met."""
        guide = self._guides.pop(request_id, None)
        return guide.error if guide else None

    def clear(self) -> None:
        self._guides.clear()
        self._seated.clear()

    def seat(self, seat: int, request: Request) -> None:
        self._seated.pop(seat, None)
        if request.grammar is not None:
            self._seated[seat] = request

    def mask(self, table: SamplingTable, seats: Ints, positions: Ints) -> list[Guided]:
        """Write the masks of the rows that are about to draw a token."""
        if not self._guides:
            return []
        guided, last_seat, is_possible = [], -1, True
        for row, (seat, position) in enumerate(
            zip(seats.tolist(), positions.tolist(), strict=True)
        ):
            if not (request := self._seated.get(seat)) or position < len(request.prompt):
                continue
            guide, masks = self._guides[request.id], table.masks[seat]
            if seat != last_seat:
                last_seat, is_possible = seat, True
            elif is_possible:  # it follows a draft
                draft = int(table.tokens[seat, position - 1])
                is_allowed = masks[(position - 1) % MAX_CHAIN, draft >> 5] >> (draft & 31) & 1
                is_possible = is_allowed and draft not in request.stop_tokens
            if is_possible:  # or else the row is going to be dropped
                guide.follow(table.tokens[seat, len(request.prompt) : position])
                self._write_mask(request, guide, masks[position % MAX_CHAIN])
                table.settings["masked"][seat] = True
                guided.append(Guided(row, seat, position))
        return guided

    def advance(self, table: SamplingTable, guided: list[Guided], tokens: Ints) -> None:
        """Take in the tokens drawn. One that breaks its matcher becomes `FAILED`."""
        ended = -1  # the seat whose chain has
        for index, (row, seat, position) in enumerate(guided):
            if seat == ended:
                continue
            request, token = self._seated[seat], int(tokens[row])
            guide, goes_on = self._guides[request.id], token not in (FAILED, *request.stop_tokens)
            if goes_on:
                guide.follow(table.tokens[seat, len(request.prompt) : position], token)
            table.complete[seat, position % MAX_CHAIN] = goes_on and guide.matcher.is_stopped()
            if guide.has_failed():
                tokens[row] = FAILED
            has_next = index + 1 < len(guided) and guided[index + 1].seat == seat
            if not has_next or table.tokens[seat, position] != token:
                ended = seat
                if self._drafts and request.depth == 1 and goes_on:
                    forced = guide.matcher.compute_ff_tokens()[: MAX_CHAIN - 1]
                    table.forced[seat, : len(forced) + 2] = position + 1, len(forced), *forced

    def _write_mask(self, request: Request, guide: _Guide, mask: Ints) -> None:
        matcher = guide.matcher
        mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(mask))
        # The matcher knows one end token, and a request may have several.
        if matcher.is_accepting():
            for token in request.stop_tokens:
                mask[token >> 5] |= 1 << (token & 31)
        if guide.digit_runs[-1] >= MAX_DIGITS and "%json" in (request.grammar or ""):
            self._digit_cap.apply(matcher, mask)
        if guide.has_failed():
            mask[:] = 0  # from which the sampler draws `FAILED`
