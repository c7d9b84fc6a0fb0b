import numpy as np
import pytest

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.options import EngineOptions
from depthbatch.engine.build import build_engine
from depthbatch.planning.costs import CORE, STAGES
from depthbatch.planning.probe import Probe
from tests.support import OURO_MINI


def costs_with(delay_of_far_prompts):
    """On a clock where a pass takes 1 ms, a row 10 us, and a token of its context 10 ns."""

    class Clocked(Probe):
        def _run(self, rows, batch):
            delay = delay_of_far_prompts * (batch.start > 0 and batch.rows > 1)
            return np.full(len(STAGES), 1e-3 + 1e-5 * len(rows) + 1e-8 * batch.context + delay)

    options = EngineOptions(device="cpu", max_num_batched_tokens=1024, kv_cache_tokens=1024)
    return Clocked(build_engine(Checkpoint.open(OURO_MINI), options), 256).measure(0)


def test_rows_and_context_are_told_apart():
    costs = costs_with(0)
    assert costs.prompt_context[CORE] == pytest.approx(1e-8)
    np.testing.assert_allclose(costs.by_rows[CORE, 1:], 1e-3 + 1e-5 * np.arange(1, 1025))


def test_a_stall_while_context_is_timed_does_not_make_large_steps_free():
    by_rows = costs_with(0.01).by_rows[CORE]
    assert by_rows[64:].min() == pytest.approx(by_rows[64])
