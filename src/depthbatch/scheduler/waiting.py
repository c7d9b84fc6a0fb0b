"""The requests of one workload that wait for a seat, and whose turn it is."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict

from depthbatch.scheduler.job import Job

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
        self._arrivals: OrderedDict[Job, None] = OrderedDict()
        self._by_owner: dict[str, list[Job]] = {}  # the key served longest ago is first
        self._served = 0  # tokens; it only grows, which is why no request starves
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, job: Job) -> bool:
        return job in self._arrivals

    @property
    def oldest(self) -> Job:
        return next(iter(self._arrivals))

    def add(self, job: Job, first: bool = False) -> None:
        order = next(self._order)
        turn = (-1, -order) if first else (self._served + _PATIENCE * _size(job), order)
        job.turn = job.request.priority, *turn
        insort(self._by_owner.setdefault(job.request.owner, []), job, key=_turn)
        self._arrivals[job] = None
        self._arrivals.move_to_end(job, last=not first)

    def next_jobs(self) -> list[Job]:
        """The one whose turn it is, and a few behind it. None if all wait for their grammars."""
        for jobs in self._lines():
            compiled = (job for job in jobs if job.is_compiled)
            if first := [*itertools.islice(compiled, 1 + _LOOK_AHEAD)]:
                return first
        return []

    def in_order(self) -> list[Job]:
        """As they will be seated, if the keys take turns."""
        return [job for turn in itertools.zip_longest(*self._lines()) for job in turn if job]

    def _lines(self) -> list[list[Job]]:
        owners = sorted(self._by_owner, key=self.seats_held.__getitem__)
        return [self._by_owner[owner] for owner in owners]

    def remove(self, job: Job, served: bool) -> None:
        del self._arrivals[job]
        owner = job.request.owner
        jobs = self._by_owner[owner]
        del jobs[bisect_left(jobs, job.turn, key=_turn)]
        if served or not jobs:
            del self._by_owner[owner]
        if served and jobs:
            self._by_owner[owner] = jobs
        self._served += served * _size(job)


def _size(job: Job) -> int:
    """Rounded up to a power of two, so that requests of about one size keep their order."""
    tokens = len(job.tokens) + min(job.tokens_left, _LONGEST_GUESS)
    return max(_LEAST_SIZE, 1 << (tokens - 1).bit_length())


def _turn(job: Job) -> tuple[int, ...]:
    return job.turn
