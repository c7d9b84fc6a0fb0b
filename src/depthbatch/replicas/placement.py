"""Which replica gets a request: the one that holds its prefix, unless that one is overloaded."""

import bisect
import itertools
import json
import random
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from depthbatch.server.dialects.messages.request import without_billing_line
from depthbatch.server.dialects.responses.request import PREVIOUS_ITEMS

MAX_MARKED_BYTES = 1 << 20  # a larger body is placed by load alone
_PIECE = 128  # characters, or about as much in token ids
_MOST_MARKS = 1024  # of one request
_REMEMBERED_MARKS = 1 << 15  # for each replica: about a million tokens
_SAID = "content", "text", "tool_calls", "function", "name", "arguments", "output"


def prefix_marks(body: bytes, owner: str) -> list[int]:
    """A checksum of each beginning of the prompt, shortest first.

    Text stands in for tokens, so that the front needs no tokenizer. A wrong match costs only time.
    """
    if len(body) > MAX_MARKED_BYTES:
        return []
    try:
        pieces = itertools.islice(_pieces(json.loads(body)), _MOST_MARKS)
        marks = itertools.accumulate(pieces, _chain, initial=_chain(0, owner))
        return list(marks)[1:]
    except (ValueError, RecursionError):  # the replica will say what is wrong
        return []


def _chain(mark: int, piece: str) -> int:
    return zlib.crc32(piece.encode(errors="replace"), mark)


def _pieces(fields: Any) -> Iterator[str]:
    match fields:
        case {"prompt_cache_key": str(key)} if key:
            yield key  # so requests with one key have a mark in common, whatever their prompts
    match fields:
        case {"messages": list()} | {"input": str() | list()}:
            # A message ends a piece, so that a later turn matches all of an earlier one.
            yield from _cut(without_billing_line(_text(fields.get("system"))), _PIECE)
            for name in ("instructions", PREVIOUS_ITEMS, "input", "messages"):
                given = fields.get(name)
                for message in given if isinstance(given, list) else [given]:
                    yield from _cut(_text(message), _PIECE)
        case {"prompt": [str() | list() as prompt, *_] | (str() | list() as prompt)}:
            yield from _cut(prompt, _PIECE if isinstance(prompt, str) else _PIECE // 4)


def _text(value: Any) -> str:
    """Only what was said: ids, cache marks and a message's form may change from turn to turn."""
    if isinstance(value, dict):
        value = [value[key] for key in _SAID if key in value]
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    return value if isinstance(value, str) else ""


def _cut(whole: Sequence[Any], size: int) -> Iterator[str]:
    return (str(whole[start : start + size]) for start in range(0, len(whole), size))


class Placement:
    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._held: defaultdict[str, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, marks: Sequence[int], loads: Mapping[str, int]) -> str:
        """`loads` are the open requests of the replicas to choose from."""
        least = min(loads.values())
        fit = [name for name, load in loads.items() if not self._is_overloaded(load, least)]
        return max(fit, key=lambda name: (self._match(name, marks), -loads[name], random.random()))

    def remember(self, name: str, marks: Sequence[int]) -> None:
        held = self._held[name]
        for mark in reversed(marks):  # so that a prefix outlasts all that begins with it
            held[mark] = None
            held.move_to_end(mark)
        while len(held) > _REMEMBERED_MARKS:
            held.popitem(last=False)

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._held.keys() - names:
            del self._held[name]

    def _is_overloaded(self, load: int, least: int) -> bool:
        would_queue_needlessly = load >= self._seats > least
        return would_queue_needlessly or load - least > max(2, min(least, self._seats // 4))

    def _match(self, name: str, marks: Sequence[int]) -> int:
        held = self._held[name]
        return bisect.bisect_left(marks, True, key=lambda mark: mark not in held)
