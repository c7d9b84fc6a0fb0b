"""Finds a tag in text that arrives in pieces."""

from depthbatch.text.stops import open_match


class TagFinder:
    """Passes text on, but for an end that could still be the tag or the whitespace before it."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._blank = self._begun = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text before the tag, and what follows the tag once it is met."""
        text = self._begun + piece
        start = text.find(self._tag)
        if start >= 0:
            self._begun, after = self._tag, text[start + len(self._tag) :]
        else:
            start = open_match(text, self._tag)
            self._begun, after = text[start:], None
        if before := text[:start].rstrip():
            before, self._blank = self._blank + before, text[len(before) : start]
        else:
            self._blank += text[:start]
        return before, after

    def flush(self) -> str:
        """What was held back, with the tag if it was met."""
        held, self._blank, self._begun = self._blank + self._begun, "", ""
        return held
