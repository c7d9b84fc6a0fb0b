"""An encoder's tokens for a text or a pair. Cutting them to a limit keeps the special ones."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast

import tokenizers
from tokenizers import normalizers

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.encoding import EncoderInfo
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.params import check_text
from depthbatch.frontend.control_tokens import ControlTokens
from depthbatch.frontend.conversation import Conversation, Message, Role
from depthbatch.frontend.template import ChatTemplate, Style
from depthbatch.frontend.tokenizer import Tokenizer

_LONG_TEXT = 64 << 10  # characters; of a longer one, only as much is tokenized as could be used
# The prompt that Qwen3's rerankers were trained on, for checkpoints that don't bring it.
_QWEN3_PAIR = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else"
    " 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] = ()  # of a pair's
    dropped: int = 0
    is_counted: bool = True  # or else more were dropped

    @classmethod
    def cut(
        cls, ids: Sequence[int], limit: int, from_left: bool, ends: tuple[int, int] = (0, 0)
    ) -> Self:
        """`ends` count the tokens at the start and at the end that must stay."""
        if (dropped := len(ids) - limit) <= 0:
            return cls(ids)
        _check_room(limit, sum(ends))
        start = ends[0] if from_left else limit - ends[1]
        return cls([*ids[:start], *ids[start + dropped :]], (), dropped)


class EncoderTokenizer:
    def __init__(self, checkpoint: Checkpoint, info: EncoderInfo, template: Path | None) -> None:
        self.plain = Tokenizer(_with_word_pieces(checkpoint))
        self._template: ChatTemplate | None = None
        if not self.plain.exists:
            return
        inner, settings = self.plain.require(""), checkpoint.tokenizer_settings()
        if isinstance(normalizer := inner.normalizer, normalizers.BertNormalizer):
            # Transformers lets tokenizer_config.json overrule tokenizer.json in these.
            normalizer.lowercase = bool(settings.get("do_lower_case", normalizer.lowercase))
            normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
            normalizer.handle_chinese_chars = bool(
                settings.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
            )
        if info.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
            inner.normalizer = normalizers.Sequence(steps)
        if info.task == "score" and info.is_decoder:
            self._read_template(checkpoint, info, template)
        elif template:
            raise ConfigError("chat_template is set, but this model takes its texts without one")
        # We put a pair together, so a document's "[SEP]" must not pass for one of ours.
        inner.encode_special_tokens = info.task == "score" and not info.is_decoder
        marks = inner.encode("a").special_tokens_mask
        self._ends = marks.index(0) if 0 in marks else 0, marks[::-1].index(0) if 0 in marks else 0

    def texts(
        self, texts: Sequence[str], special: bool, limit: int, from_left: bool, param: str
    ) -> list[Tokens]:
        if not texts:
            return []
        parts = [self._usable(text, limit, from_left, param) for text in texts]
        encodings = self.plain.require(param).encode_batch_fast(parts, add_special_tokens=special)
        ends = self._ends if special else (0, 0)
        return [
            Tokens.cut(encoding.ids, limit, from_left, ends)._replace(is_counted=part is text)
            for encoding, part, text in zip(encodings, parts, texts, strict=True)
        ]

    def pairs(
        self, pairs: Sequence[tuple[str, str]], prompt: str, limit: int, from_left: bool, param: str
    ) -> list[Tokens]:
        tokens = []
        for pair in pairs:
            query, document = (self._usable(text, limit, from_left, param) for text in pair)
            if self._template:
                ids = self._rendered(prompt, query, document)
                own = Tokens.cut(ids, limit, from_left, self._template_ends)
            else:
                own = self._pair(prompt + query, document, limit, from_left, param)
            tokens.append(own._replace(is_counted=(query, document) == pair))
        return tokens

    def start_of(self, text: str, tokens: int, param: str) -> str:
        part = self._usable(text, tokens, False, param)
        offsets = self.plain.encoding(part, False, param, offsets=True).offsets
        return text if len(offsets) <= tokens else text[: offsets[tokens - 1][1]]

    def prompt_length(self, prompt: str, special: bool) -> int:
        return len(self.plain.encode(prompt, False, "prompt_name")) + self._ends[0] * special

    def _usable(self, text: str, limit: int, from_left: bool, param: str) -> str:
        """The text, or enough of it to hold more than `limit` tokens."""
        check_text(param, text)
        size = max(_LONG_TEXT, 8 * limit)
        while size < len(text):
            part = text[-size:] if from_left else text[:size]
            if len(self.plain.encoding(part, False, param)) > 2 * limit:
                return part
            size *= 4
        return text

    def _pair(self, query: str, document: str, limit: int, from_left: bool, param: str) -> Tokens:
        """The longer of the two is cut first."""
        inner = self.plain.require(param)
        first, second = inner.encode_batch_fast([query, document], add_special_tokens=False)
        room = limit - inner.num_special_tokens_to_add(True)
        if (dropped := max(0, len(first) + len(second) - room)) > 0:
            _check_room(limit, limit - room + 1)
            shorter, longer = sorted((first, second), key=len)
            kept = min(len(shorter), room // 2)
            for encoding, length in ((shorter, kept), (longer, room - kept)):
                _truncate(encoding, length, from_left)
        both = inner.post_process(first, second)
        return Tokens(both.ids, both.type_ids, dropped)

    def _read_template(self, checkpoint: Checkpoint, info: EncoderInfo, path: Path | None) -> None:
        template = ChatTemplate(checkpoint, path)
        roles = re.findall(r"""['"](query|document)['"]""", template.source or "")
        if len(set(roles)) < 2 and not path:
            if not info.answers_yes_or_no:  # its callers write the prompt into the two texts
                return
            files = {**checkpoint.files, "chat_template.jinja": _QWEN3_PAIR.encode()}
            template = ChatTemplate(dataclasses.replace(checkpoint, files=files))
        self._template, self._control = template, ControlTokens(self.plain, template)
        try:
            probes = [self._rendered("", text, text) for text in ("a", "1")]
        except RequestError as error:
            raise ConfigError(f"a query and a document cannot be rendered: {error}") from None
        start, end = (_shared_length(*(ids[::step] for ids in probes)) for step in (1, -1))
        self._template_ends = start, end

    def _rendered(self, prompt: str, query: str, document: str) -> list[int]:
        assert self._template
        turns = {"system": prompt, "query": query, "document": document}
        messages = [Message(cast(Role, role), text) for role, text in turns.items() if text]
        chat = self._control.mark_tokens(Conversation(messages))
        return self._control.encode(self._template.render(chat, Style()), False)


def _truncate(encoding: tokenizers.Encoding, length: int, from_left: bool) -> None:
    """The library keeps what is cut off in pieces, and pairs each with each of the other text's.

    A second cut replaces those pieces, so this leaves only one.
    """
    for step in (length + 1, length):
        encoding.truncate(step, direction="left" if from_left else "right")


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _check_room(limit: int, needed: int) -> None:
    if limit <= needed:
        message = f"truncate_prompt_tokens must be over {needed}, or no text would be left"
        raise RequestError(message, "truncate_prompt_tokens")


def _with_word_pieces(checkpoint: Checkpoint) -> Checkpoint:
    """Many of BERT's checkpoints have only a vocab.txt."""
    if checkpoint.read("tokenizer.json") or not checkpoint.read("vocab.txt"):
        return checkpoint
    names = "unk_token", "sep_token", "cls_token", "pad_token", "mask_token"
    special = {k: v for k, v in ChatTemplate(checkpoint).special_tokens.items() if k in names}
    try:
        built = tokenizers.BertWordPieceTokenizer(str(checkpoint.folder / "vocab.txt"), **special)
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"{checkpoint.describe('vocab.txt')} cannot be read: {error}") from None
    files = {**checkpoint.files, "tokenizer.json": built.to_str().encode()}
    return dataclasses.replace(checkpoint, files=files)
