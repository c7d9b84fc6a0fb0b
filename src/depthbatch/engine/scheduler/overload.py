"""Trades depth for a shorter queue, in the workloads that allow it."""

import dataclasses
import math

from depthbatch.core.protocol import ExitRule, Request

# Both in multiples of the target wait.
_FULL_AT = 2.0
_SMOOTHING = 0.5


class Overload:
    """Proportional to the wait, since a queue already sums the error and a second sum would swing.

    Holding the pressure after the queue has gone would swing too: it would drain, and then refill.
    """

    def __init__(self) -> None:
        self.pressure = 0.0  # from 0 to 1
        self._time = 0.0

    def update(self, now: float, wait: float, target: float) -> None:
        wanted = min(1.0, max(0.0, (wait / target - 1) / (_FULL_AT - 1)))
        left = (self.pressure - wanted) * math.exp((self._time - now) / (_SMOOTHING * target))
        self.pressure = wanted + left if abs(left) > 0.01 or wanted else 0.0
        self._time = now

    def apply(self, request: Request) -> Request:
        """The request with the depth or the threshold that it keeps to its end."""
        if self.pressure and request.least_depth:
            given_up = math.ceil(self.pressure * (request.depth - request.least_depth))
            return dataclasses.replace(request, depth=request.depth - given_up)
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
