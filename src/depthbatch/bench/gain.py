"""What early exits could gain over a deeper baseline, by that baseline's measured stage costs."""

from typing import Any

Stages = dict[str, dict[str, Any]]


def possible_gain(baseline: Stages, target: Stages) -> dict[str, float] | None:
    """From the stages of two engines' decoding steps. None unless the target loops less."""
    if not all(stages[name]["rows"] for stages in (baseline, target) for name in ("core", "head")):
        return None
    full, depth = (stages["core"]["rows"] / stages["head"]["rows"] for stages in (baseline, target))
    if depth > 0.95 * full:
        return None
    loop = baseline["core"]["seconds"] / baseline["core"]["passes"]
    outer = sum(stage["seconds"] for name, stage in baseline.items() if name != "core")
    outer /= baseline["head"]["passes"]
    # With the coda every k steps, a token waits (k - 1) / 2 of them, and each bears 1 / k of it.
    least = min((depth + (k - 1) / 2) * (loop + outer / k) for k in range(1, round(full) + 1))
    return {
        "loop_ms": 1000 * loop,
        "outer_ms": 1000 * outer,
        "baseline_depth": full,
        "mean_depth": depth,
        "bound": (outer + full * loop) / (outer + depth * loop),
        "attainable": (outer + full * loop) / least,
    }
