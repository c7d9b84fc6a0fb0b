"""Counts and times, as spreadsheets and people spell them."""

import math
import re
import unicodedata
from datetime import UTC, datetime
from typing import Any

from depthbatch.bench.files import LineError

MAX_TOKENS = 2_000_000
LATEST_EPOCH_SECONDS = 1e11


def _number(value: Any) -> float:
    """NaN for whatever is not a number."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([, '’]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    try:
        return float(text)
    except ValueError:
        return math.nan


def whole_number(line: int, name: str, value: Any, most: float = MAX_TOKENS) -> int:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        raise LineError(line, f"{name} is {value!r}, which is ambiguous: write it without a point")
    number = _number(value)
    if not number.is_integer() or number < 0:
        raise LineError(line, f"{name} is {value!r:.60}, not a whole number from 0 up")
    if number > most:
        raise LineError(line, f"{name} is {value!r:.60}; the most allowed is {most:,}")
    return value if isinstance(value, int) else int(number)


def offsets(stamps: list[tuple[int, Any]], unit: float) -> list[float]:
    """Seconds since the earliest of a column of dates, or of numbers of `unit` seconds each."""
    if math.isfinite(_clock(stamps[0][1])):
        for line, value in stamps:
            if not math.isfinite(_clock(value)):
                raise LineError(line, f"the timestamp {value!r:.60} is not a number")
        numbers = [_clock(value) for _, value in stamps]
        first = min(numbers)
        while first * unit > LATEST_EPOCH_SECONDS:  # since 1970, in ms, µs or ns
            unit /= 1000
        return [(number - first) * unit for number in numbers]
    readings, faults = [], []
    for day_first in (False, True):
        try:
            dates = [_date(line, str(value), day_first) for line, value in stamps]
        except LineError as fault:
            faults.append(fault)
        else:
            start = min(dates)
            readings.append([(date - start).total_seconds() for date in dates])
    if not readings:
        raise max(faults, key=lambda fault: fault.line)
    for (line, value), one, other in zip(stamps, readings[0], readings[-1], strict=True):
        if one != other:
            raise LineError(line, f"{value!r} may be day or month first: write it year first")
    return readings[0]


def _clock(value: Any) -> float:
    """In a time, a lone comma is a decimal comma."""
    return _number(str(value).replace(",", "."))


def _date(line: int, text: str, day_first: bool) -> datetime:
    try:
        date = datetime.fromisoformat(text) if ":" in text else None
    except ValueError:
        date = _spelled_date(text, day_first)
    if date is None:
        raise LineError(line, f"the timestamp {text!r:.60} is not a number, nor a date and time")
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _spelled_date(text: str, day_first: bool) -> datetime | None:
    from dateutil import parser  # few files need it, and a bare GPU image may lack it

    # Excel shows a time as minutes and seconds, "15:46.7", and saves what it shows.
    if re.fullmatch(r"\d+:\d+[.,]\d+", text):
        return None
    numeric = re.match(r"(\d\d?)[-/.](\d\d?)[-/.]", text)
    if numeric and int(numeric[2 if day_first else 1]) > 12:
        return None  # dateutil would quietly swap day and month for this row alone
    try:
        return parser.parse(text, dayfirst=day_first and bool(numeric))
    except (ValueError, OverflowError):
        return None
