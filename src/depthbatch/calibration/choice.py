"""Which setting to recommend: chosen on half of the passages, and checked on the others."""

from dataclasses import dataclass

from depthbatch.calibration.intervals import Interval, added_loss, speedup
from depthbatch.calibration.sweep import Measurement

TUNING, HELD_OUT = slice(0, None, 2), slice(1, None, 2)


@dataclass
class Choice:
    recommended: Measurement
    candidate: Measurement | None = None  # what the tuning half chose; recommended if it holds up
    held_out: Interval | None = None  # the candidate's added loss
    best_fixed: Measurement | None = None
    best_exit: Measurement | None = None


def choose(measurements: list[Measurement], max_loss: float) -> Choice:
    full = measurements[0]
    speeds = {measurement: speedup(measurement, full) for measurement in measurements[1:]}
    allowed = [
        measurement
        for measurement, speed in speeds.items()
        if speed.low > 1 and added_loss(measurement, full, TUNING).high <= max_loss
    ]
    allowed.sort(key=lambda measurement: -speeds[measurement].value)
    fixed = next((measurement for measurement in allowed if not measurement.exits), None)
    exiting = next((measurement for measurement in allowed if measurement.exits), None)
    # A fixed depth wins a tie: it also shortens prompts, and its replies can be cached.
    candidate = fixed or exiting
    if fixed and exiting and speedup(exiting, fixed).low > 1:
        candidate = exiting
    if candidate is None:
        return Choice(full)
    held_out = added_loss(candidate, full, HELD_OUT)
    recommended = candidate if held_out.value <= max_loss else full
    return Choice(recommended, candidate, held_out, fixed, exiting)
