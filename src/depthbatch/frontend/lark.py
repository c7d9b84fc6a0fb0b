"""Collects the rules of a grammar in llguidance's Lark."""

import re

from depthbatch.frontend.formats.description import PLACEHOLDER, tags_in, to_json
from depthbatch.frontend.tokenizer import Tokenizer

_PLACEHOLDERS = {"$id": "/[A-Za-z0-9]{9}/", "$gap": r"/[ \n]/?", "$any": ""}


class Rules:
    """Each method that takes text returns a piece of a rule's right side."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        """Without a tokenizer, tags are spelled out."""
        self._tokenizer = tokenizer
        self._lines = ["TEXT: /(?s:.+)/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self.work = 0  # in characters, with those of rules that were there already

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def define(self, name: str, *branches: str) -> str:
        self._lines.append(f"{name}: " + " | ".join(b.strip() or '""' for b in branches))
        return name

    def rule(self, *branches: str) -> str:
        return self._named("rule", " | ".join(branch.strip() or '""' for branch in branches))

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def lazy(self, body: str) -> str:
        """It ends at its first match."""
        return self._named("lazy", body, "[lazy]")

    def pattern(self, pattern: str, **values: str) -> str:
        """A format's pattern, with these pieces of rules for its placeholders."""
        known = _PLACEHOLDERS | {f"${name}": value for name, value in values.items()}
        parts = PLACEHOLDER.split(pattern)
        return " ".join(known[part] if part in known else self.markup(part) for part in parts)

    def markup(self, text: str) -> str:
        """A format's own text, whose tags are tokens where the tokenizer has them."""
        found: list[str] = []
        for part in self._split(text):
            # The lexer never backs up, so whitespace must not begin a longer lexeme.
            runs = map(to_json, re.findall(r"\s+|\S+", part))
            found += runs if (token := self.token(part)) is None else [f"<[{token}]>"]
        return " ".join(found)

    def through(self, marker: str, text: str = "TEXT?", barred: str = "") -> str:
        """The terminals `text`, and then a marker, which counts when it is spelled out too."""
        unless = f" & ~({barred})" if barred else ""
        spelled = self.lazy(f"({text} {to_json(marker)}){unless}")
        lead, *rest = self._split(marker)
        if not rest:
            return spelled
        if lead or text != "TEXT?":
            text = self.terminal(f"({text} {to_json(lead)}){unless}")
        return self.rule(spelled, f"{text} {self.markup(''.join(rest))}")

    def opens_with_a_token(self, text: str) -> bool:
        return not self._split(text)[0]

    def token(self, tag: str) -> int | None:
        is_tag = self._tokenizer and tag and tag in tags_in(tag)
        return self._tokenizer.added_token(tag) if self._tokenizer and is_tag else None

    def _split(self, text: str) -> list[str]:
        """Text and tokens in turn, beginning with text."""
        tokens = [re.escape(tag) for tag in tags_in(text) if self.token(tag) is not None]
        return re.split(f"({'|'.join(tokens)})", text) if tokens else [text]

    def _named(self, prefix: str, body: str, attributes: str = "") -> str:
        self.work += len(body)
        if (key := (prefix, body, attributes)) not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self.define(self._names[key] + attributes, body)
        return self._names[key]
