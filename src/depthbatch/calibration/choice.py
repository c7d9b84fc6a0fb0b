"""Which setting to recommend: chosen on half of the passages, and checked on the others."""

from dataclasses import dataclass

from depthbatch.calibration.intervals import Interval, added_loss, speedup
from depthbatch.calibration.sweep import Trial

TUNING, HELD_OUT = slice(0, None, 2), slice(1, None, 2)


@dataclass
class Choice:
    recommended: Trial
    candidate: Trial | None = None  # what the tuning half chose; recommended if it holds up
    held_out: Interval | None = None  # the candidate's added loss
    best_fixed: Trial | None = None
    best_exit: Trial | None = None


def choose(trials: list[Trial], max_loss: float) -> Choice:
    full = trials[0]
    speeds = {trial: speedup(trial, full) for trial in trials[1:]}
    allowed = [
        trial
        for trial, speed in speeds.items()
        if speed.low > 1 and added_loss(trial, full, TUNING).high <= max_loss
    ]
    allowed.sort(key=lambda trial: -speeds[trial].value)
    fixed = next((trial for trial in allowed if not trial.exits), None)
    exiting = next((trial for trial in allowed if trial.exits), None)
    # A fixed depth wins a tie: it also shortens prompts, and its replies can be cached.
    candidate = fixed or exiting
    if fixed and exiting and speedup(exiting, fixed).low > 1:
        candidate = exiting
    if candidate is None:
        return Choice(full)
    held_out = added_loss(candidate, full, HELD_OUT)
    recommended = candidate if held_out.value <= max_loss else full
    return Choice(recommended, candidate, held_out, fixed, exiting)
