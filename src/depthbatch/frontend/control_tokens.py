"""Keeps what a client wrote from becoming a control token, such as one that ends a turn.

A template mixes its own text with the client's, and the tokenizer cannot tell them apart. So
before rendering, a mark is put after each of the client's characters that could help to spell a
control token. The template's own tokens are then those that hold no marked character.
"""

import bisect
import functools
import itertools
import json
import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import tokenizers

from depthbatch.frontend.conversation import Conversation, Message
from depthbatch.frontend.formats.known import HERMES, THINK
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer

_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_ALWAYS_CONTROL = re.compile(r"<[|\uff5c].*>|</?(think|tool_call|tool_response)>")
_SPLIT_ON = re.compile(r"""split\(\s*['"](.+?)['"]""")  # in a template's source


def new_mark() -> str:
    """Random, so no client can write it. Ideographs pass through `repr` and changes of case."""
    return "".join(chr(0x4E00 + secrets.randbelow(0x5000)) for _ in range(4))


_MARK = new_mark()
_ESCAPED_MARK = json.dumps(_MARK).strip('"')  # as tojson(ensure_ascii=true) writes it


def unmarked(text: str) -> str:
    return text.replace(_ESCAPED_MARK, "").replace(_MARK, "")


class ControlTokens:
    """The special tokens, and the other added tokens that are tags of the chat format."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._unknown = tokenizer, template.special_tokens.get("unk_token")
        self._texts = {
            id: text
            for id, token in tokenizer.added.items()
            if _ALWAYS_CONTROL.fullmatch(text := token.content)
            or token.special
            or (_TAG.fullmatch(text) and text in template.all_sources)
        }
        texts = set(self._texts.values())
        # The model wrote these in its past turns, and templates look for them there.
        own = {*THINK.tags, *HERMES.tags}
        own |= {text for text in texts if "think" in text.lower()}
        own |= texts.intersection(_SPLIT_ON.findall(template.all_sources))
        # A system message may teach the tags of the format, if they are not special tokens.
        taught = own - {tokenizer.added[id].content for id in tokenizer.special}
        self._allowed = {"assistant": tuple(own), "system": tuple(taught)}

        starts = re.escape("".join({text[0] for text in texts if not text[0].isalnum()}) or "<")
        words = _any_of({word[0] for text in texts if (word := re.search(r"\w+", text))})
        # Each pattern matches one character. One that opens with a set is searched for fastest.
        firsts = re.escape("".join({text[0] for text in texts}) or "<")
        self._whole_token = re.compile(f"[{firsts}](?<=(?={_any_of(texts)}).)", re.DOTALL)
        # A template may also splice a token together: from two messages, or as in `<{{ name }}>`.
        start = f"{self._whole_token.pattern}|[{starts}]"
        middle = rf"^\s*+(?=[^\w\s{starts}]*+{words}\b)."
        self._parts_of_tokens = [re.compile(p, re.DOTALL) for p in (f"{middle}|{start}", start)]

    def mark_tokens(self, chat: Conversation) -> Conversation:
        return self._marked(chat, self._whole_token)

    def mark_parts_of_tokens(self, chat: Conversation) -> Iterable[Conversation]:
        """The most cautious marking first. These marks may change what a template does."""
        return (self._marked(chat, pattern) for pattern in self._parts_of_tokens)

    def encode(self, marked: str, add_special_tokens: bool) -> list[int]:
        """A control token that holds a marked character is encoded as ordinary text."""
        pieces = marked.replace(_ESCAPED_MARK, _MARK).split(_MARK)
        text, marks = "".join(pieces), [*itertools.accumulate(map(len, pieces[:-1]))]
        encoding = self._tokenizer.encoding(text, add_special_tokens, "messages", offsets=True)
        ids, is_added = encoding.ids, encoding.special_tokens_mask

        aliased, done, all_genuine = [], 0, True
        for index, id in enumerate(ids):
            if id in self._texts and not is_added[index]:
                spelling = self._texts[id]
                # It is not found if only the normalizer made it, as from full-width letters.
                start = text.find(spelling, *encoding.token_to_chars(index) or ())
                end = start + len(spelling)
                if start >= 0 and bisect.bisect(marks, start) == bisect.bisect(marks, end):
                    aliased += [text[done:start], _alias(id)]
                    done = end
                else:
                    all_genuine = False
        if all_genuine:
            return list(ids)
        first, last = is_added.index(0), len(ids) - is_added[::-1].index(0)
        return [*ids[:first], *self._encode_aliased("".join([*aliased, text[done:]])), *ids[last:]]

    def _marked(self, chat: Conversation, pattern: re.Pattern[str]) -> Conversation:
        def mark(value: Any, but: tuple[str, ...] = ()) -> Any:
            if isinstance(value, str):
                return pattern.sub(
                    lambda found: found[0] + _MARK * (not value.startswith(but, found.start())),
                    value,
                )
            if isinstance(value, dict):
                return {mark(key): mark(item) for key, item in value.items()}
            return [mark(item) for item in value] if isinstance(value, list | tuple) else value

        def mark_message(message: Message) -> Message:
            own = self._allowed.get(message.role, ())
            calls = [replace(call, **mark(vars(call))) for call in message.calls]
            return Message(
                message.role,
                mark(message.content, own),
                mark(message.reasoning, own),
                tuple(calls),
                mark(message.call_id),
                mark(message.sent),
            )

        tools = chat.tools and replace(chat.tools, definitions=mark(chat.tools.definitions))
        messages = tuple(map(mark_message, chat.messages))
        return Conversation(messages, tools, mark(dict(chat.variables)), chat.ending)

    def _encode_aliased(self, text: str) -> list[int]:
        twin, real_ids = self._twin
        [encoding] = twin.encode_batch_fast([text], add_special_tokens=False)
        ids = []
        for id in encoding.ids:
            if id in real_ids:
                ids.append(real_ids[id])
            elif self._texts.get(id) not in (None, self._unknown):
                # The vocabulary has it as a piece too, as Unigram's does.
                ids += [piece.id for c in self._texts[id] for piece in twin.model.tokenize(c)]
            else:
                ids.append(id)
        return ids

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer, but it knows control tokens only by their aliases.

        Encoding the text between them piece by piece would not do: SentencePiece puts a space
        before each piece, and some tokens swallow the whitespace beside them.
        """
        original = self._tokenizer.require("messages")
        twin, names = tokenizers.Tokenizer(original.model), {}
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        for id, token in self._tokenizer.added.items():
            content = _alias(id) if id in self._texts else token.content
            names[id] = tokenizers.AddedToken(**token.__getstate__() | {"content": content})
        twin.add_tokens([*names.values()])
        return twin, {twin.token_to_id(token.content) or 0: id for id, token in names.items()}


def _alias(id: int) -> str:
    return f"{_MARK}{id}{_MARK}"


def _any_of(texts: Collection[str]) -> str:
    """A pattern in the shape of a trie, since `re` would try thousands of tokens one by one."""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group]) if first else ""
        for first, group in itertools.groupby(sorted(texts), lambda text: text[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
