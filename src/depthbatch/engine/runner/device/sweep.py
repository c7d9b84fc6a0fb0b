"""A core that is queued a group of layers at a time, so that rows can join it and be parked.

    host     queue 0 | ask, queue 1 | wait for 0, ask, queue 2 | wait for 1, ask, queue 3 ...
    device           | group 0                  | group 1                   | group 2 ...

One group waits behind the one that runs. So the device never waits for the host, and a stop takes
effect after two groups at most.
"""

from collections import deque
from collections.abc import Callable, Iterable

from depthbatch.core.arrays import Flags, Ints
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.runner.device.interface import QueuedStages


class Sweep:
    def __init__(
        self,
        stages: QueuedStages,
        rows: RowBatch,
        conditions: Ints,
        slots: Ints,
        spans: Iterable[tuple[int, int, Flags]],
    ) -> None:
        """Queues the first group. Each span has its first group, its end, and the rows it runs."""
        self._left: deque[tuple[int, Callable[[int], Callable[[], None]]]] = deque()
        for first, end, running in spans:
            queue = stages.layer_groups(rows[running], conditions[running], slots[running])
            self._left += ((group, queue) for group in range(first, end))
        self._waits: deque[Callable[[], None]] = deque(maxlen=2)  # for the last groups queued
        self._queue_next()

    def queue_all(self) -> None:
        while self._left:
            self._queue_next()

    def queue_second(self, should_stop: Callable[[], bool]) -> None:
        """Once the first runs. It gives the host time to hand on the last step's tokens."""
        if self._left and not should_stop():
            self._queue_next()

    def queue_until(self, should_stop: Callable[[], bool]) -> int:
        """Returns the group before which it stopped, or 0 if it has queued them all."""
        while self._left:
            if len(self._waits) == 2:
                self._waits[0]()
            if should_stop():
                return self._left[0][0]
            self._queue_next()
        return 0

    def _queue_next(self) -> None:
        group, queue = self._left.popleft()
        self._waits.append(queue(group))
