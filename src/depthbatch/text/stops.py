"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an end that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = False
        self._stops = stops
        self._held = ""

    def feed(self, piece: str, may_stop: bool = True) -> str:
        text = self._held + piece
        # A match that ended in earlier text came too soon to count.
        found = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
        if may_stop and (starts := [start for start in found if start >= 0]):
            self.matched, self._held = True, ""
            return text[: min(starts)]
        safe = min((open_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def open_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that is an unfinished `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
