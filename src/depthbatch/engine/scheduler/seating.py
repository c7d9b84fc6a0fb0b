"""The requests that hold a seat, and the cache that goes with it."""

import numpy as np

from depthbatch.core.host import lazy_zeros
from depthbatch.core.sampling import MAX_CHAIN
from depthbatch.engine.cache.manager import KVCacheManager, Prefix
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.steps import Join, Layout, NewTokens, StateStart

# Tokens of room for each seated request, so that a newcomer is not preempted right away.
_HEADROOM = 8


class Seating:
    def __init__(self, layout: Layout, cache: KVCacheManager, share_prefixes: bool) -> None:
        self.seqs: dict[int, Sequence] = {}  # by seat, oldest first
        self.prefilling: dict[int, Sequence] = {}  # those with known tokens yet to plan
        self.generating = np.zeros(layout.seats, np.bool_)
        self.request_ids = np.zeros(layout.seats, np.int64)
        self.changes = 0  # counts them, so that what was worked out for a batch can be kept
        self._cache = cache
        self._layout = layout
        self._free_seats = list(reversed(range(layout.seats)))
        self._promised = 0
        self._share_prefixes = share_prefixes
        self.lengths = np.zeros(layout.seats, np.int64)
        # Each token made since its sequence sat down, with its depth in the high half. A step
        # touches a page for each seat, and two arrays would double that.
        self._made = lazy_zeros((layout.seats, layout.max_length), np.int64)

    @property
    def has_free_seat(self) -> bool:
        return bool(self._free_seats)

    def try_seat(self, seq: Sequence) -> bool:
        """Seat a sequence if its known tokens fit in the cache, beside what others are owed."""
        if not self._free_seats:
            return False
        seq.seat = self._free_seats[-1]
        request = seq.request
        owner = None if self._share_prefixes else request.owner
        kind = request.random_state, request.long_context, owner, request.cache_salt
        self._cache.open(seq.seat, kind, request.depth, seq.worth)
        self.match_prefix(seq)
        owed = sum(map(self._owed, self.prefilling.values())) + self._owed(seq)
        fits = not self.seqs or owed + self._promised + self._headroom(seq) <= self._cache.available
        if not fits or (self._cache.states and not self._cache.states.reserve(seq.seat)):
            self._cache.close(seq.seat, seq.tokens[:0], 0)
            seq.seat = -1
            return False
        self.seqs[self._free_seats.pop()] = self.prefilling[seq.seat] = seq
        self.changes += 1
        self._promised += self._headroom(seq)
        self.request_ids[seq.seat], self.lengths[seq.seat] = request.id, len(seq.tokens)
        return True

    def would_fit_without(self, seq: Sequence, others: list[Sequence]) -> bool:
        """Errs towards yes, so that it only spares those whose going could not help."""
        if len(others) == len(self.seqs):
            return True
        room = self._cache.available - self._promised
        room -= sum(map(self._owed, self.prefilling.values()))
        for other in others:
            held = self._layout.slots_for(int(self.lengths[other.seat]), other.request.depth)
            room += held + self._headroom(other)
        return room >= self._owed(seq) + self._headroom(seq)

    def match_prefix(self, seq: Sequence) -> None:
        """Skip what the cache holds. One known token always runs, to make a chunk."""
        seq.computed = len(seq.depths) - 1
        if seq.request.scores_prompt and seq.scored < len(seq.request.prompt):
            seq.computed = seq.scored - 1
        seq.skip_to(self._cache.match(seq.seat, seq.shareable, len(seq.depths)), self._layout)

    def join(self, seq: Sequence) -> Join:
        seq.joined = True
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.cursor
        slots = self._cache.matched_slots(seq.seat)
        limit = len(seq.tokens) + seq.tokens_left
        if self._layout.short_context and not seq.request.long_context:
            limit = min(limit, self._layout.short_context + 1)
        state = self._cache.states.start(seq.seat) if self._cache.states else StateStart()
        return Join(seq.seat, seq.request, seq.tokens, seq.depths, slots, limit, state)

    def start_generating(self, seq: Sequence) -> None:
        del self.prefilling[seq.seat]
        self.generating[seq.seat] = True
        self.changes += 1

    def stop_planning(self, seq: Sequence) -> None:
        self.prefilling.pop(seq.seat, None)
        self.generating[seq.seat] = False
        self.changes += 1

    def record(self, new: NewTokens) -> None:
        made = np.left_shift(new.depths, 32, dtype=np.int64) | new.samples.tokens
        self._made.put(new.seats * self._made.shape[1] + new.positions, made)
        self.lengths[new.seats] = new.positions + 1

    def unseat(self, seq: Sequence) -> Prefix:
        """Free a sequence's seat and slots. It keeps what it needs to be resumed exactly."""
        seat, length = seq.seat, int(self.lengths[seq.seat])
        self._promised -= self._headroom(seq)
        if length > len(seq.tokens):
            depths = self._made[seat, len(seq.depths) + 1 : length] >> 32
            tokens = self._made[seat, len(seq.tokens) : length] & 0xFFFFFFFF
            seq.tokens = np.append(seq.tokens, tokens.astype(np.int32))
            seq.depths = np.append(seq.depths, depths.astype(np.int16))
            seq.computed = length - 1
        prefix = self._cache.close(seat, seq.shareable, length + MAX_CHAIN)
        del self.seqs[seat]
        self.stop_planning(seq)
        self._free_seats.append(seat)
        seq.seat, seq.joined = -1, False
        seq.chunk = seq.chunk_loop = seq.chunk_sublayer = 0
        return prefix

    def _headroom(self, seq: Sequence) -> int:
        return min(_HEADROOM, seq.tokens_left) * self._layout.planes(seq.request.depth)

    def _owed(self, seq: Sequence) -> int:
        """The slots that its prefill may still take. Windowed layers give theirs back meanwhile."""
        return min(seq.owed_slots, self._layout.slots_for(seq.unplanned, seq.request.depth))
