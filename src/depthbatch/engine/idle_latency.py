"""Finds the latency targets that an engine misses even with nothing else to do."""

import time

import numpy as np

from depthbatch.core.params import SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.engine.build import LoadedEngine

_PROMPT_TOKENS, _REPLY_TOKENS = 16, 4
_ROUNDS = 3  # the best counts, since the first also reads the weights from disk


def targets_out_of_reach(loaded: LoadedEngine) -> list[str]:
    """A warning for each. Call it before any request, since it starts the engine afresh."""
    warnings = []
    length = max(1, min(_PROMPT_TOKENS, loaded.info.context - _REPLY_TOKENS))
    what = f"to the first token of a prompt of {length} tokens", "between tokens"
    for name, workload in loaded.info.workloads.items():
        targets = {key: getattr(workload, key) for key in ("target_ttft_ms", "target_gap_ms")}
        if not any(targets.values()):
            continue
        rounds = [_lone_latency(loaded, name, length) for _ in range(_ROUNDS)]
        best = 1000 * np.min(rounds, axis=0)
        for (key, target), reached, span in zip(targets.items(), best, what, strict=True):
            if target and reached > target:
                warnings.append(
                    f"workloads.{name}.{key} is {target:g}, which can't be met: even when idle,"
                    f" this machine takes {reached:,.1f} ms {span}."
                )
    return warnings


def _lone_latency(loaded: LoadedEngine, workload: str, length: int) -> tuple[float, float]:
    """Seconds to the first token, and for each after it."""
    tokens = min(_REPLY_TOKENS, loaded.info.context - length)
    params = SamplingParams(workload=workload, max_tokens=tokens, ignore_eos=True)
    prompt = [token % loaded.info.vocabulary for token in range(length)]
    request = make_request(0, prompt, params, loaded.info)
    engine, times = loaded.engine, [time.monotonic()]
    engine.submit(request)
    while engine.busy:
        time.sleep(engine.idle_seconds)
        made = len(engine.step().request_ids)
        times += [time.monotonic()] * made
    loaded.reset()
    gaps = np.diff(times)
    return float(gaps[:1].sum()), float(gaps[1:].sum()) / max(1, len(gaps) - 1)
