"""A prompt as a completion repeats it."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from depthbatch.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each of the prompt's tokens starts in it
    alone: bool  # no reply is wanted, so the one token that the engine must make is dropped

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, tokens: Sequence[int], given: str | None, alone: bool
    ) -> "Echo":
        """`given` is the text that the tokens came from, which is repeated as it was."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces, offsets, length = [], [], 0
        for token in tokens:
            offsets.append(length if given is None else min(length, len(given)))
            piece = decoder.decode(tokenizer.token_bytes(token, opens_text=not length))
            added = given is not None and not given.startswith(piece, length)
            if not (added and token in tokenizer.special):  # such as an opening token
                pieces.append(piece)
                length += len(piece)
        pieces.append(decoder.decode(b"", final=True))
        return cls("".join(pieces) if given is None else given, offsets, alone)
