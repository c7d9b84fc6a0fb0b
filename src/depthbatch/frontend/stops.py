"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an end that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self.matched = False
        self.held = ""  # after a match, the text that it cut off
        self._includes_stop = includes_stop
        # For each stop: the end of the text that could begin it, and a byte for each of those
        # characters, which is 0 if it is hidden.
        self._begun = dict.fromkeys(stops, ("", b""))

    def names(self, token: str) -> bool:
        return any(token in stop for stop in self._begun)

    def feed(self, piece: str, may_stop: bool = True, hidden: bool = False) -> str:
        """A `hidden` piece is a token that is never shown. Only stops that spell it out see it."""
        if not self._begun:
            return piece
        matches = []  # how many shown characters follow each one's start, and its end
        for stop, (text, shown) in self._begun.items():
            if hidden and piece not in stop:
                continue
            text, shown = text + piece, shown + bytes([not hidden]) * len(piece)
            if may_stop and (start := text.find(stop)) >= 0:
                matches.append((shown.count(1, start), shown.count(1, start + len(stop))))
            start = _open_match(text, stop)
            self._begun[stop] = text[start:], shown[start:]
        if matches:
            self.matched, unsent = True, max(matches)[self._includes_stop]
        elif self._includes_stop:
            unsent = 0
        else:
            unsent = max(shown.count(1) for _, shown in self._begun.values())
        text = self.held + ("" if hidden else piece)
        self.held = text[len(text) - unsent :]
        return text[: len(text) - unsent]

    def flush(self) -> str:
        if self.matched:
            return ""
        held, self.held = self.held, ""
        return held


def _open_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that is an unfinished `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
