"""Times as an operator types them."""

import re
import time
from datetime import datetime, timedelta

from depthbatch.core.errors import RequestError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_AGO = re.compile(r"(\d+(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?)(?: ago)?")
_DAY_AND_CLOCK = re.compile(r"(today|yesterday)? *(?:(\d?\d):(\d\d(?::\d\d)?))?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*")


def parse_moment(name: str, text: str) -> float:
    """Unix seconds. A time with no zone is local."""
    words = text.strip().lower()
    try:
        if words == "now":
            return time.time()
        if re.fullmatch(r"(0|\d{9,10})(\.\d+)?", words):
            return float(words)
        if match := _AGO.fullmatch(words):
            return max(0, time.time() - float(match[1]) * _SECONDS[match[2][0]])
        if words and (match := _DAY_AND_CLOCK.fullmatch(words)):
            day = datetime.now().date() - timedelta(days=match[1] == "yesterday")
            clock = f"{match[2] or 0:0>2}:{match[3] or '00'}"
            return datetime.fromisoformat(f"{day} {clock}").timestamp()
        if _DATE.fullmatch(words):  # other orders of day and month are ambiguous
            return datetime.fromisoformat(words.upper()).timestamp()
    except (ValueError, OverflowError):
        pass
    raise RequestError(
        f"{name} takes a time such as 15m, 14:30, 'yesterday 09:00', 2026-03-01T14:30Z or Unix"
        f" seconds, not {text[:40]!r}",
        name,
    )


def parse_range(since: str | None, until: str | None) -> tuple[float, float]:
    """From the log's start and up to now, unless told otherwise."""
    start, end = parse_moment("since", since or "0"), parse_moment("until", until or "now")
    if start > end:
        raise RequestError(f"since ({local(start)}) is after until ({local(end)})", "since")
    return start, end


def local(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
