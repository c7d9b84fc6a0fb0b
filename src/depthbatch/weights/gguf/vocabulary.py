"""A GGUF file's vocabulary, as the tokenizer's files that it came from."""

from typing import Any, NoReturn

from gguf import TokenType

from depthbatch.core.errors import ConfigError
from depthbatch.weights.gguf.header import Header

_Json = dict[str, Any]

_SPACE = "▁"  # as SentencePiece writes it
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(letters: str, digits: int) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{_SPACES}"


def _cased_words(ending: str, digits: int) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# A file only names how its text is cut into words. These patterns cut it as llama.cpp does.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "llama3", "llama-v3", "llama-bpe", "falcon3"
_TEKKEN = "tekken", "pixtral"
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "phi-2"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_words(r"\p{L}", 3),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{L}", 1),)),
    "qwen35": (_words(r"\p{L}\p{M}", 1),),
    **dict.fromkeys(_TEKKEN, (_cased_words("", 1),)),
    "gpt-4o": (_cased_words(f"{_CONTRACTIONS}?", 3),),
}
# A file has room for three stop tokens, and converters often fill in one.
_STOPS = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>",
}  # fmt: skip
# We honour these, or they change no token of a prompt. So do the ids of named tokens.
_KNOWN_KEYS = {
    "model", "pre", "tokens", "token_type", "token_type_count", "scores", "merges", "add_bos_token",
    "add_eos_token", "add_sep_token", "add_space_prefix", "clean_spaces", "suppress_tokens",
    "normalizer.nfc", "metaspace.prepend_scheme",
}  # fmt: skip
_PREFIX = "tokenizer.ggml."
_LONGEST_PIECE = 512  # SentencePiece's own limit
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._path, self._metadata = header.path, header.metadata
        self.tokens: list[str] = self._list("tokens", str)
        self._types = self._list("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        if len(self._types) != len(self.tokens):
            raise ConfigError(f"tokenizer.ggml.token_type in {self._path} does not fit its tokens")

    def stop_tokens(self) -> list[int]:
        # In gpt-oss's format, <|end|> only ends one message of a reply.
        names = _STOPS - ({"<|end|>"} if "<|return|>" in self.tokens else set())
        named = [i for i in self._added() if self.tokens[i] in names]
        declared = [self._id(name) for name in ("eos", "eot", "eom")]
        return sorted({id for id in declared + named if id is not None})

    def settings(self) -> _Json:
        """For tokenizer_config.json."""
        ids = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        found = {f"{ours}_token": self._id(name) for ours, name in ids.items()}
        return {name: self.tokens[id] for name, id in found.items() if id is not None}

    def tokenizer(self) -> _Json:
        """For tokenizer.json."""
        kind, cutter = self._get("model"), self._get("pre")
        if kind == "gpt2" and str(cutter) in _PATTERNS:
            parts = self._byte_level(cutter)
        elif kind in ("llama", "gemma4"):
            parts = self._sentencepiece(kind)
        else:
            self._refuse(f"{_PREFIX}model is {kind!r} and pre is {cutter!r}")
        for key, value in self._metadata.items():
            is_known = key.removeprefix(_PREFIX) in _KNOWN_KEYS or key.endswith("_token_id")
            if key.startswith(_PREFIX) and value and not is_known:
                self._refuse(f"it sets {key}")
        steps = [{"type": "NFC"}] * bool(self._get("normalizer.nfc")) + parts.pop("normalizers", [])
        parts["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None
        vocabulary = {token: id for id, token in enumerate(self.tokens)}
        parts["model"] |= {"type": "BPE", "vocab": vocabulary}
        adds_start = kind != "gpt2" or cutter in _LLAMA3 + _TEKKEN
        # Phi-3's tags swallow the white space that follows them.
        strips = kind == "llama" and self._metadata.get("general.architecture") == "phi3"
        return parts | {
            "added_tokens": [self._added_token(id, strips) for id in self._added()],
            "post_processor": self._post_processor(adds_start),
        }

    def _byte_level(self, cutter: str) -> _Json:
        cuts = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in _PATTERNS[cutter]
        ]
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        octets = {"type": "ByteLevel"} | flags
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, octets]},
            "decoder": octets,
            "model": {"merges": self._merges(), "ignore_merges": cutter in _LLAMA3 + _TEKKEN},
        }

    def _sentencepiece(self, kind: str) -> _Json:
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        parts: _Json = {"normalizers": [_replace(" ", _SPACE)]}
        adds_space = self._get("add_space_prefix", kind == "llama")
        if scheme := self._get("metaspace.prepend_scheme"):
            settings = {"replacement": _SPACE, "prepend_scheme": scheme, "split": False}
            parts, adds_space = (
                {"pre_tokenizer": {"type": "Metaspace"} | settings},
                scheme != "never",
            )
        elif adds_space:
            parts["normalizers"].insert(0, {"type": "Prepend", "prepend": _SPACE})
        if adds_space:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        merges = self._merges() if kind == "gemma4" else self._merges_by_score()
        return parts | {
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"merges": merges, "byte_fallback": True},
        }

    def _refuse(self, cause: str) -> NoReturn:
        raise ConfigError(
            f"the tokenizer of {self._path} is not implemented ({cause}): name the original model"
            " with --tokenizer"
        )

    def _merges(self) -> list[tuple[str, str]]:
        cut = ((merge, merge.find(" ", 1)) for merge in self._list("merges", str))
        return [(merge[:at], merge[at + 1 :]) for merge, at in cut]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins any two pieces that make a token, the best token first."""
        scores, known = self._list("scores", float), set(self.tokens)
        if len(scores) != len(self.tokens):
            raise ConfigError(f"tokenizer.ggml.scores in {self._path} does not fit its tokens")
        ranked = sorted(range(len(scores)), key=lambda id: -scores[id])
        plain = (self.tokens[id] for id in ranked if self._types[id] == TokenType.NORMAL)
        return [
            (token[:at], token[at:])
            for token in plain
            for at in range(min(len(token), _LONGEST_PIECE) - 1, 0, -1)
            if token[:at] in known and token[at:] in known
        ]

    def _added(self) -> list[int]:
        kinds = {*_SPECIAL, TokenType.USER_DEFINED}
        return [id for id, kind in enumerate(self._types) if kind in kinds and self.tokens[id]]

    def _added_token(self, id: int, strips: bool) -> _Json:
        text, special = self.tokens[id], self._types[id] in _SPECIAL
        strips = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return {"id": id, "content": text, "special": special, "rstrip": strips} | flags

    def _post_processor(self, adds_start: bool) -> _Json:
        def added(name: str, default: bool) -> list[int]:
            id = self._id(name)
            return [id] if id is not None and self._get(f"add_{name}_token", default) else []

        start, end = added("bos", adds_start), added("eos", False)
        before, after = (
            [{"SpecialToken": {"id": self.tokens[id], "type_id": 0}} for id in ids]
            for ids in (start, end)
        )
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, *after, second, *after],
            "special_tokens": {
                self.tokens[id]: {"id": self.tokens[id], "ids": [id], "tokens": [self.tokens[id]]}
                for id in start + end
            },
        }

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(_PREFIX + key, default)

    def _id(self, name: str) -> int | None:
        id = self._get(f"{name}_token_id")
        return id if type(id) is int and 0 <= id < len(self.tokens) else None

    def _list(self, key: str, kind: type) -> list[Any]:
        values = self._get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise ConfigError(f"tokenizer.ggml.{key} in {self._path} must list {kind.__name__}s")
        return values


def _replace(old: str, new: str) -> _Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
