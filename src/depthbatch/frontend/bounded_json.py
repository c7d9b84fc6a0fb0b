"""Reads a client's JSON without stalling anyone.

`json.loads` holds the interpreter's lock until it is done, which takes seconds for megabytes of
tiny lists, in a thread too. So the text's shape is measured first, a slice at a time.
"""

import itertools
import json
from typing import Any

from depthbatch.core.errors import RequestError

MAX_NESTING = 100
MAX_ITEMS = 250_000  # strings, lists and objects
MAX_VALUES = 2_000_000  # token ids too

_SLICE = 64 << 10
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_LEVELS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


class NotJson(RequestError):
    """As opposed to JSON that is over a limit."""


class JsonReader:
    """The limits on counts are for all that one reader reads."""

    def __init__(self) -> None:
        self._items = self._commas = 0

    def read(self, data: bytes | str, name: str, param: str | None = None) -> Any:
        try:
            if isinstance(data, bytes):
                data = data.decode(json.detect_encoding(data), "surrogatepass")
            if excess := self._excess(data):
                raise RequestError(f"{name} is over the limit of {excess}", param)
            if len(data) <= _SLICE:
                return json.loads(data)
            # Each call of a Python function lets another thread have its turn.
            return json.loads(data, parse_int=lambda s: int(s), parse_float=lambda s: float(s))
        except RequestError:
            raise
        except ValueError as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError) and "\n" not in error.doc:
                cause = f"{error.msg}: column {error.colno}"  # "line 1" would mislead in JSONL
            raise NotJson(f"{name} is not valid JSON ({cause})", param) from None

    def _excess(self, text: str) -> str | None:
        depth, in_string, escape = 0, False, b""
        for start in range(0, len(text), _SLICE):
            piece = escape + text[start : start + _SLICE].encode(errors="replace")
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if piece.endswith(b"\\") else b""
            parts = piece.translate(None, _NOT_MARKS).split(b'"')
            marks = b"".join(parts[in_string::2])
            self._items += (len(parts) - in_string) // 2 + marks.count(b"[") + marks.count(b"{")
            self._commas += marks.count(b",")
            in_string ^= len(parts) % 2 == 0
            levels = map(_LEVELS.__getitem__, marks.replace(b",", b""))
            depths = list(itertools.accumulate(levels, initial=depth))
            depth = depths[-1]
            if max(depths) > MAX_NESTING:
                return f"{MAX_NESTING} levels of nesting"
            if self._items > MAX_ITEMS:
                return f"{MAX_ITEMS:,} strings, lists and objects"
            if self._commas >= MAX_VALUES:
                return f"{MAX_VALUES:,} values"
            if min(depths) < 0:  # broken, and the parser will stop here
                break
        return None
