"""Ends a JSON number that a model would go on writing until max_tokens.

llguidance has no setting for this, and a schema can't bound the digits of a fraction.
"""

from typing import TYPE_CHECKING

import numpy as np

from depthbatch.core.arrays import Ints

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_DIGITS = 24  # in a row: a 64-bit integer has up to 20, and a double as printed up to 22
_DIGITS = b"0123456789"


class DigitCap:
    def __init__(self, tokenizer: "LLTokenizer") -> None:
        from llguidance import LLMatcher

        def tokens(characters: bytes) -> list[int]:
            return [tokenizer.tokenize_bytes(bytes([each]))[-1] for each in characters]

        self._tokenizer = tokenizer
        self._digits, self._only_in_strings = tokens(_DIGITS), tokens(b'"aA')
        self._endings = [*tokens(b",]}"), tokenizer.eos_token]
        digit_first = LLMatcher(tokenizer, "start: /[0-9](?s:.*)/", log_level=0)
        self._digit_first = np.frombuffer(digit_first.compute_bitmask(), np.uint32)

    def run_after(self, run: int, token: int) -> int:
        """How many digits a reply ends with, if it ended with `run` of them before `token`."""
        text = self._tokenizer.decode_bytes([token])
        rest = text.rstrip(_DIGITS)
        return len(text) - len(rest) + (0 if rest else run)

    def apply(self, matcher: "LLMatcher", mask: Ints) -> None:
        """Call after `MAX_DIGITS` digits. Those in a string or in free text may go on."""
        if any(matcher.validate_tokens([token]) for token in self._only_in_strings):
            return
        if self._may_end(matcher):
            mask &= ~self._digit_first[: len(mask)]
        # A rule such as multipleOf may need one more digit.
        elif last_digits := [digit for digit in self._digits if self._may_end(matcher, digit)]:
            mask[:] = 0
            for token in last_digits:
                mask[token >> 5] |= 1 << (token & 31)

    def _may_end(self, matcher: "LLMatcher", *after: int) -> bool:
        return any(matcher.validate_tokens([*after, end]) > len(after) for end in self._endings)
