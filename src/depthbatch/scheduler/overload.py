"""Trades depth for a shorter queue, in the workloads that allow it."""

import dataclasses

from depthbatch.protocol import ExitRule, Request

_FULL_AT = 1.5  # times the target wait
_RECOVERY = 10  # times the target wait, from the floor back to normal


class Overload:
    """Proportional to the wait, since a queue already sums the error and a second sum would swing.

    It lets go slowly, so a queue that has just emptied does not fill again at once.
    """

    def __init__(self) -> None:
        self.pressure = 0.0  # from 0 to 1
        self._time = 0.0

    def update(self, now: float, wait: float, target: float) -> None:
        eased = self.pressure - (now - self._time) / (_RECOVERY * target)
        self.pressure = min(1.0, max(0.0, eased, (wait / target - 1) / (_FULL_AT - 1)))
        self._time = now

    def apply(self, request: Request) -> Request:
        """The request with the threshold that it keeps to its end."""
        if not (self.pressure and request.overload):
            return request
        normal, floor = request.overload
        moved = normal.threshold + self.pressure * (floor - normal.threshold)
        # Short enough to send back in a request, to get the same answer.
        low, high = sorted((normal.threshold, floor))
        threshold = min(max(float(f"{moved:.3g}"), low), high)
        if threshold == normal.threshold:
            return request
        rule = ExitRule(normal.criterion, threshold, normal.min_depth)
        return dataclasses.replace(request, exit_rule=rule)
