"""The requests that hold a seat, and the cache that goes with it."""

import numpy as np

from depthbatch.cache.ledger import Ledger
from depthbatch.host import lazy_zeros
from depthbatch.scheduler.job import Job
from depthbatch.steps import MAX_CHAIN, Join, Layout, NewTokens

# Tokens of room for each seated request, so that a newcomer is not preempted right away.
_HEADROOM = 8


class Seating:
    def __init__(self, layout: Layout, ledger: Ledger, share_prefixes: bool) -> None:
        self.jobs: dict[int, Job] = {}  # by seat, oldest first
        self.prefilling: dict[int, Job] = {}  # those with settled tokens yet to plan
        self.generating = np.zeros(layout.seats, np.bool_)
        self.request_ids = np.zeros(layout.seats, np.int64)
        self._ledger = ledger
        self._outer_planes = layout.outer_planes
        self._free_seats = list(reversed(range(layout.seats)))
        self._promised = 0
        self._share_prefixes = share_prefixes
        self.lengths = np.zeros(layout.seats, np.int64)
        # Each token made since its job sat down, and in the high half the depth behind it. A step
        # touches a page for each seat, and two arrays would double that.
        self._made = lazy_zeros((layout.seats, layout.max_length), np.int64)

    @property
    def has_free_seat(self) -> bool:
        return bool(self._free_seats)

    def try_seat(self, job: Job) -> bool:
        """Seat a job if there is room for all its settled tokens, beside what others are owed."""
        if not self._free_seats:
            return False
        job.seat = self._free_seats[-1]
        request = job.request
        owner = None if self._share_prefixes else request.owner
        kind = request.depth, request.random_state, owner, request.cache_salt
        self._ledger.open(job.seat, kind, self._outer_planes + request.depth)
        self.match_prefix(job)
        owed = sum(other.owed_slots for other in self.prefilling.values()) + job.owed_slots
        if self.jobs and owed + self._promised + self._headroom(job) > self._ledger.available:
            self._ledger.close(job.seat, job.tokens[:0], 0)
            job.seat = -1
            return False
        self.jobs[self._free_seats.pop()] = self.prefilling[job.seat] = job
        self._promised += self._headroom(job)
        self.request_ids[job.seat], self.lengths[job.seat] = request.id, len(job.tokens)
        return True

    def would_fit_without(self, job: Job, others: list[Job]) -> bool:
        """Errs towards yes, so that it only spares those whose going could not help."""
        if len(others) == len(self.jobs):
            return True
        room = self._ledger.available - self._promised
        room -= sum(other.owed_slots for other in self.prefilling.values())
        for other in others:
            planes = self._outer_planes + other.request.depth
            room += int(self.lengths[other.seat]) * planes + self._headroom(other)
        return room >= job.owed_slots + self._headroom(job)

    def match_prefix(self, job: Job) -> None:
        """Skip what the cache holds. One settled token always runs, to make a span."""
        job.computed = len(job.depths) - 1
        if job.request.scores_prompt and job.scored < len(job.request.prompt):
            job.computed = job.scored - 1
        job.skip_to(self._ledger.match(job.seat, job.shareable), self._outer_planes)

    def join(self, job: Job) -> Join:
        job.joined = True
        if job.cached_tokens is None:
            job.cached_tokens = job.cursor
        slots = self._ledger.matched_slots(job.seat)
        return Join(job.seat, job.request, job.tokens, job.depths, slots)

    def start_generating(self, job: Job) -> None:
        del self.prefilling[job.seat]
        self.generating[job.seat] = True

    def stop_planning(self, job: Job) -> None:
        self.prefilling.pop(job.seat, None)
        self.generating[job.seat] = False

    def record(self, new: NewTokens) -> None:
        made = np.left_shift(new.depths, 32, dtype=np.int64) | new.samples.tokens
        self._made.put(new.seats * self._made.shape[1] + new.positions, made)
        self.lengths[new.seats] = new.positions + 1

    def unseat(self, job: Job) -> None:
        """Free a job's seat and slots. It keeps what it needs to be resumed exactly."""
        seat, length = job.seat, int(self.lengths[job.seat])
        self._promised -= self._headroom(job)
        if length > len(job.tokens):
            depths = self._made[seat, len(job.depths) + 1 : length] >> 32
            tokens = self._made[seat, len(job.tokens) : length] & 0xFFFFFFFF
            job.tokens = np.append(job.tokens, tokens.astype(np.int32))
            job.depths = np.append(job.depths, depths.astype(np.int16))
            job.computed = length - 1
        self._ledger.close(seat, job.shareable, length + MAX_CHAIN)
        del self.jobs[seat]
        self.stop_planning(job)
        self._free_seats.append(seat)
        job.seat, job.joined, job.span, job.span_loop = -1, False, 0, 0

    def _headroom(self, job: Job) -> int:
        return min(_HEADROOM, job.tokens_left) * (self._outer_planes + job.request.depth)
