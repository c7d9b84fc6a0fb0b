"""The operator's file becomes passages: a prompt, and the tokens that are to follow it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from depthbatch.bench.datasets import read_dataset
from depthbatch.bench.samples import Sample
from depthbatch.bench.settings import BenchError
from depthbatch.bench.traffic import is_chat
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import RequestError
from depthbatch.core.protocol import ModelInfo
from depthbatch.frontend.conversation import Conversation, read_messages
from depthbatch.frontend.intake import turn_end_tokens
from depthbatch.frontend.prompt import PromptWriter
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer

FEWEST_PASSAGES = 8
_MOST_READ = 100_000
_PROMPT_SHARE = 4  # a text that is scored on its own words gives a quarter of them as the prompt
_LONGEST_CUT_PROMPT = 256
_CHARACTERS_PER_TOKEN = 64  # more than any token has, so a cut text still fills the context


@dataclass(frozen=True)
class Passage:
    prompt: tuple[int, ...]
    scored: tuple[int, ...]  # empty until the model replies, if the file has no answer


class Reader:
    """It needs no weights, so a bad file is refused before the wait for them."""

    def __init__(self, path: Path, checkpoint: Checkpoint, own_words: bool = False) -> None:
        self._path, self._own_words = path, own_words
        dataset = read_dataset(path, _MOST_READ)
        self._samples = dataset.samples
        if any(sample.prompt is None for sample in self._samples):
            raise BenchError(f"{path} holds lengths ({dataset.kind}), and calibration needs text")
        self._tokenizer, self._template = Tokenizer(checkpoint), ChatTemplate(checkpoint)
        self._writer = PromptWriter(self._template, self._tokenizer)
        self.notes: list[str] = []

    def turn_ends(self, info: ModelInfo) -> list[int]:
        return turn_end_tokens(info, self._tokenizer, self._template)

    def passages(
        self, most: int, max_tokens: int, context: int, vocabulary: int, seed: int
    ) -> list[Passage]:
        """Up to `most` different ones, in random order."""
        found: dict[Passage, None] = {}
        left_out: Counter[str] = Counter()
        for index in np.random.default_rng(seed).permutation(len(self._samples)):
            sample = self._samples[index]
            try:
                passage = self._passage(sample, max_tokens, context)
                if not all(0 <= token < vocabulary for token in passage.prompt + passage.scored):
                    raise RequestError(f"token ids must be from 0 to {vocabulary - 1}")
                if passage in found:
                    raise RequestError("it repeats another")
            except RequestError as error:
                left_out[str(error)] += 1
                continue
            found[passage] = None
            if len(found) == most:
                break
        if len(found) + left_out.total() < (count := len(self._samples)):
            self.notes.append(f"A random {most:,} of the file's {count:,} texts are used.")
        causes = [f"{count:,} left out: {cause}." for cause, count in left_out.most_common(5)]
        if len(found) < FEWEST_PASSAGES:
            raise BenchError(
                f"{self._path} has {len(found)} usable texts, and a held-out check needs"
                f" {FEWEST_PASSAGES} or more. {' '.join(causes)}".strip()
            )
        self.notes += causes
        if unanswered := sum(not passage.scored for passage in found):
            self.notes.append(
                f"{unanswered:,} prompts have no answer, so the model's replies are scored: those"
                " of full depth, at temperature 1."
            )
        return list(found)

    def _passage(self, sample: Sample, max_tokens: int, context: int) -> Passage:
        longest = context * _CHARACTERS_PER_TOKEN
        too_long = RequestError(f"the prompt fills the context of {context:,} tokens")
        prompt = sample.prompt or ""
        if is_chat(prompt):
            chat = self._writer.write(Conversation(read_messages(prompt)))
            if len(chat.text) > longest:
                raise too_long
            tokens = chat.tokens()
        elif isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt[:longest], True, "prompt")
        else:
            tokens = [token for token in prompt if isinstance(token, int)]
        scored = []
        if sample.answer:
            scored = self._tokenizer.encode(sample.answer[:longest], False, "answer")
        elif self._own_words:
            cut = max(1, min(min(len(tokens), context) // _PROMPT_SHARE, _LONGEST_CUT_PROMPT))
            tokens, scored = tokens[:cut], tokens[cut:]
        if len(tokens) >= context:
            raise too_long
        if not tokens or (self._own_words and not scored):
            raise RequestError("it is too short to score")
        return Passage(tuple(tokens), tuple(scored[: min(max_tokens, context - len(tokens))]))
