"""The requests that wait for a seat."""

import itertools
from collections import OrderedDict
from collections.abc import Callable

from depthbatch.scheduler.job import Job

_LOOK_AHEAD = 32
_LEAST_CHARGE = 32  # tokens, since even the shortest prompt's reply takes room


class WaitingLine:
    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job, first: bool = False) -> None:
        self._jobs[job] = None
        self._jobs.move_to_end(job, last=not first)

    def discard(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def admit(self, try_seat: Callable[[Job], bool]) -> None:
        """Seat in order of arrival. Short requests may pass one that waits for cache.

        Together they may be half its length, so it cannot starve.
        """
        while self._jobs and try_seat(head := next(iter(self._jobs))):
            del self._jobs[head]
        for job in list(itertools.islice(self._jobs, 1, 1 + _LOOK_AHEAD)):
            overtaken = head.overtaken_tokens + max(len(job.tokens), _LEAST_CHARGE)
            if 2 * overtaken <= len(head.tokens) and try_seat(job):
                head.overtaken_tokens = overtaken
                del self._jobs[job]
