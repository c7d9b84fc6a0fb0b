"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an end that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = False
        self._stops = stops
        self._held = ""
        # Where in the held text each stop may have begun. No place is ruled out twice.
        self._starts = [0] * len(stops)

    def feed(self, piece: str, may_stop: bool = True) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        # A match that ended in earlier text came too soon to count.
        found = map(text.find, self._stops, self._starts)
        if may_stop and (starts := [start for start in found if start >= 0]):
            self.matched, self._held = True, ""
            return text[: min(starts)]
        starts = [open_match(text, *pair) for pair in zip(self._stops, self._starts, strict=True)]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


def open_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest end of `text` that is an unfinished `stop` begins."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
