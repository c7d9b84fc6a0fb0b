"""The requests of one workload that wait for a seat, and whose turn it is."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict

from depthbatch.engine.scheduler.sequence import Sequence

_LOOK_AHEAD = 32
_LONGEST_GUESS = 512  # tokens of a reply; a high max_tokens says little
_LEAST_SIZE = 64
_PATIENCE = 8  # a request lets later, shorter ones do this many times its own work first


class WaitingLine:
    """The key with the fewest seats goes next. Within a key, the lowest `priority` does.

    Among equals, short requests pass long ones.
    """

    def __init__(self) -> None:
        self.seats_held: Counter[str] = Counter()  # by key
        self._arrivals: OrderedDict[Sequence, None] = OrderedDict()
        self._by_owner: dict[str, list[Sequence]] = {}  # the key served longest ago is first
        self._served = 0  # tokens; it only grows, which is why no request starves
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, seq: Sequence) -> bool:
        return seq in self._arrivals

    @property
    def oldest(self) -> Sequence:
        return next(iter(self._arrivals))

    def add(self, seq: Sequence, first: bool = False) -> None:
        order = next(self._order)
        turn = (-1, -order) if first else (self._served + _PATIENCE * _size(seq), order)
        seq.turn = seq.request.priority, *turn
        insort(self._by_owner.setdefault(seq.request.owner, []), seq, key=_turn)
        self._arrivals[seq] = None
        self._arrivals.move_to_end(seq, last=not first)

    def next_seqs(self) -> list[Sequence]:
        """The one whose turn it is, and a few behind it. None if all wait for their grammars."""
        for seqs in self._lines():
            compiled = (seq for seq in seqs if seq.is_compiled)
            if first := [*itertools.islice(compiled, 1 + _LOOK_AHEAD)]:
                return first
        return []

    def in_order(self) -> list[Sequence]:
        """As they will be seated, if the keys take turns."""
        return [seq for turn in itertools.zip_longest(*self._lines()) for seq in turn if seq]

    def _lines(self) -> list[list[Sequence]]:
        owners = sorted(self._by_owner, key=self.seats_held.__getitem__)
        return [self._by_owner[owner] for owner in owners]

    def remove(self, seq: Sequence, served: bool) -> None:
        del self._arrivals[seq]
        owner = seq.request.owner
        seqs = self._by_owner[owner]
        del seqs[bisect_left(seqs, seq.turn, key=_turn)]
        if served or not seqs:
            del self._by_owner[owner]
        if served and seqs:
            self._by_owner[owner] = seqs
        self._served += served * _size(seq)


def _size(seq: Sequence) -> int:
    """Rounded up to a power of two, so that requests of about one size keep their order."""
    tokens = len(seq.tokens) + min(seq.tokens_left, _LONGEST_GUESS)
    return max(_LEAST_SIZE, 1 << (tokens - 1).bit_length())


def _turn(seq: Sequence) -> tuple[int, ...]:
    return seq.turn
