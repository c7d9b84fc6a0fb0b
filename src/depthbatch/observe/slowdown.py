"""Measures the time that the engine loses to its machine, so that no request is blamed for it.

There are three signs. The engine's thread had no CPU. It was silent for long when it had work. Or
the layers took much longer than they usually do for the same rows, as when another program takes
the memory's bandwidth or the GPU. The scheduler's own cost model can't tell: it must follow the
machine's present speed, and does so within a few steps.
"""

from collections import deque
from collections.abc import Callable

_STALL_SECONDS = 0.1
_TOLERANCE = 1.5  # times the usual cost; steps of one size class differ by up to a quarter
_WARM_STEPS = 4  # of a size class, before its cost is known
_MEMORY_STEPS = 16
_ACCEPT_SECONDS = 600  # a machine that stays slow for about this long sets the new usual
_MOST_CLASSES = 16_384


class Slowdown:
    def __init__(self, now: float, cpu_clock: Callable[[], float] | None) -> None:
        """`cpu_clock` is the calling thread's, if that thread computes all through a step."""
        self.lost = 0.0  # seconds, ever
        self._cpu_clock, self._cpu = cpu_clock, 0.0
        self._marks = deque([(now, 0.0)], maxlen=64)  # times, and what was lost by then
        self._usual: dict[tuple[int, ...], tuple[int, float]] = {}  # steps seen, and seconds

    def woke(self, now: float, due: float) -> None:
        """The engine had nothing to do before `due`."""
        due = min(now, max(due, self._marks[-1][0]))
        self._marks.append((due, self.lost))
        self._cpu = self._cpu_clock() if self._cpu_clock else 0.0
        self._lose(now, now - due if now - due > _STALL_SECONDS else 0.0)

    def worked(self, now: float, step_seconds: float = 0.0, excess: float = 0.0) -> None:
        """The engine has had work since the last call. A step may have run, `excess` too long."""
        elapsed = now - self._marks[-1][0]
        if self._cpu_clock:
            before, self._cpu = self._cpu, self._cpu_clock()
            excess = max(excess, elapsed - (self._cpu - before))
        elif elapsed - step_seconds > _STALL_SECONDS:
            excess += elapsed - step_seconds
        self._lose(now, min(excess, elapsed))

    def excess(self, seconds: float, rows: int, decode_rows: int, context: int) -> float:
        """How much of this pass through the layers was over the usual, if it was clearly slow."""
        key = _size_class(rows), _size_class(decode_rows), _size_class(context // rows >> 6)
        if len(self._usual) >= _MOST_CLASSES:
            self._usual.clear()
        steps, usual = self._usual.get(key, (0, seconds))
        if steps < _WARM_STEPS:
            self._usual[key] = steps + 1, min(usual, seconds)
            return 0.0
        is_slow = seconds > _TOLERANCE * usual
        rate = min(1, usual / _ACCEPT_SECONDS) if is_slow else 1 / _MEMORY_STEPS
        self._usual[key] = steps, usual + rate * (seconds - usual)
        return seconds - usual if is_slow else 0.0

    def lost_since(self, time: float) -> float:
        """For a recent time. A loss counts as spread evenly over the interval that it was in."""
        later, later_lost = self._marks[-1]
        for earlier, earlier_lost in reversed(self._marks):
            if earlier <= time:
                part = (time - earlier) / (later - earlier) if time < later else 0.0
                return self.lost - earlier_lost - part * (later_lost - earlier_lost)
            later, later_lost = earlier, earlier_lost
        return self.lost - later_lost

    def _lose(self, now: float, seconds: float) -> None:
        self.lost += seconds
        if len(self._marks) > 1 and now - self._marks[-2][0] < 0.001:
            self._marks.pop()  # or a burst of arrivals would push out the marks that they need
        self._marks.append((now, self.lost))


def _size_class(number: int) -> int:
    """The number with only its three highest bits."""
    shift = max(0, number.bit_length() - 3)
    return number >> shift << shift
