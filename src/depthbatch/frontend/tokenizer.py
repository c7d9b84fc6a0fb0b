"""A checkpoint's tokenizer, seen as a map between text and the bytes of each token."""

import json
import re
from collections.abc import Sequence

import tokenizers

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.params import check_text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 64 << 10  # characters


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Without a tokenizer.json, prompts must be token ids and every token's text is empty."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._bytes: dict[int, bytes] = {}
        self._inner: tokenizers.Tokenizer | None = None
        self.added: dict[int, tokenizers.AddedToken] = {}
        self.special: frozenset[int] = frozenset()
        self.longest_token = 0  # in characters; 0 if unknown
        if (data := checkpoint.read("tokenizer.json")) is None:
            return
        try:
            self._inner = inner = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises nothing narrower
            path = checkpoint.describe("tokenizer.json")
            raise ConfigError(f"{path} cannot be read: {error}") from None
        inner.no_truncation()
        inner.no_padding()
        try:
            _add_declared_tokens(inner, checkpoint)
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError):
            problem = "must map token ids to objects with a content"
            raise ConfigError(f"added_tokens_decoder in tokenizer_config.json {problem}") from None
        self.added = inner.get_added_tokens_decoder()
        self.special = frozenset(id for id, token in self.added.items() if token.special)
        self.longest_token = max(map(len, inner.get_vocab()), default=0)
        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {}
        kinds = {part.get("type") for part in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds

    @property
    def exists(self) -> bool:
        return self._inner is not None

    def require(self, param: str) -> tokenizers.Tokenizer:
        if self._inner is None:
            raise RequestError("this model has no tokenizer.json: send token ids", param)
        return self._inner

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        return list(self.encoding(text, add_special_tokens, param).ids)

    def encoding(
        self, text: str, add_special_tokens: bool, param: str, offsets: bool = False
    ) -> tokenizers.Encoding:
        inner = self.require(param)
        check_text(param, text)
        # The batch forms are those that let other threads run.
        encode = inner.encode_batch if offsets else inner.encode_batch_fast
        return encode([text], add_special_tokens=add_special_tokens)[0]

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Counts by slices and stops early, since `encode` takes hundreds of bytes a character."""
        if self._inner is None or len(text) <= max(_SLICE, 4 * limit):
            return False
        count, added_by_a_cut = 0, 8 * self.longest_token
        for start in range(0, len(text), _SLICE):
            piece = text[start : start + _SLICE].encode(errors="ignore").decode()
            count += len(self.encode(piece, False, "")) - added_by_a_cut
            if count > limit:
                return True
        return False

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token) if self._inner else None

    def added_token(self, text: str) -> int | None:
        """The id of a token that stands outside the vocabulary's merges, such as a tag."""
        token = self.token_id(text)
        return token if token is not None and token in self.added else None

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens included."""
        if self._inner is None:
            raise RequestError("this model has no tokenizer.json", "tokens")
        [text] = self._inner.decode_batch([list(tokens)], skip_special_tokens=False)
        return str(text)

    def token_bytes(self, token: int, opens_text: bool = False) -> bytes:
        """What a token adds to a text. SentencePiece drops the space that opens one."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        spelled = self._bytes[token]
        if opens_text and spelled.startswith(b" ") and self._inner and not self._byte_level:
            return str(self._inner.decode([token], skip_special_tokens=False)).encode()
        return spelled

    def _spell(self, token: int) -> bytes:
        # A model's vocabulary may be padded past the tokenizer's.
        if self._inner is None or (piece := self._inner.id_to_token(token)) is None:
            return b""
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._byte_level:
            if token in self.added or not _ALPHABET.keys() >= set(piece):
                return str(piece).encode()
            return bytes(_ALPHABET[character] for character in piece)
        once, twice = (self._inner.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return str(twice[len(once) :]).encode()


def _add_declared_tokens(inner: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """Some checkpoints list tokens in tokenizer_config.json alone."""
    declared = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    for key in sorted(declared, key=int):
        if (content := declared[key]["content"]) not in known:
            inner.add_tokens([tokenizers.AddedToken(**declared[key])])
            if (given := inner.token_to_id(content)) != int(key):
                raise ConfigError(
                    f"tokenizer_config.json gives {content!r} the id {key}, but by tokenizer.json"
                    f" it is {given}"
                )
