"""Made-up prompts of a known length, with shared prefixes where a trace has them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from depthbatch.bench.samples import Sample

Tokens = NDArray[np.uint8]

FIRST_ID = 32  # ids from here to 255 exist in any vocabulary, and are not special in common ones
# Each is one token in common vocabularies, so a prompt's words count its tokens.
WORDS = np.array(
    """the of and to in is that for it as with was on be by at this are from or an not but have
    had they you we all can her his one has there been if more when will would who so no out up
    what about into than them only other new some could time these two may then do first any my
    now such like our over man me even most made after also did many before must through back
    where much your way well down should because each just those people how too little state good
    very make world still own see men work long get here between both life being under never day
    same another know while last might us great old year off come since against go came right used
    take three house use during without again place around home small found thought went say part
    once high school every does got left number course water until always away public put think
    hand enough far head yet system better set told night end why called find going look point
    next city give group""".split(),  # noqa: SIM905
    dtype=object,
)


def made_up(length: int, seed: Sequence[int], index: int, sample: Sample, scale: float) -> Tokens:
    """Random token ids. With one seed, prompts share what their samples say that they do."""
    tokens = _draw(length, [*seed, 0, index])
    size = sample.block_tokens * scale
    for place, block in enumerate(sample.blocks):
        start, end = round(place * size), round((place + 1) * size)
        if start < length:
            tokens[start:end] = _draw(end - start, [*seed, 1, block])[: length - start]
    if opening := min(round(sample.opening * scale), length):
        tokens[:opening] = _draw(opening, [*seed, 2])
    return tokens


def _draw(length: int, seed: list[int]) -> Tokens:
    random = np.random.default_rng(seed)
    return random.integers(FIRST_ID, FIRST_ID + len(WORDS), length, dtype=np.uint8)


def as_text(tokens: Tokens) -> str:
    return " ".join(WORDS[tokens - FIRST_ID])
