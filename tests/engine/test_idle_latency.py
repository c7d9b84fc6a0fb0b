from depthbatch.core.options import EngineOptions
from depthbatch.core.workloads import BUILT_IN, Workload
from depthbatch.engine.build import build_engine
from depthbatch.engine.idle_latency import targets_out_of_reach
from depthbatch.weights.opening import open_checkpoint
from tests.support import OURO_MINI


def test_only_targets_that_an_idle_engine_misses_are_reported():
    day, microsecond = 86_400_000, 0.001
    workloads = {
        "first": Workload(target_ttft_ms=microsecond, target_gap_ms=day),
        "gaps": Workload(target_gap_ms=microsecond),
        "easy": Workload(target_ttft_ms=day, target_gap_ms=day),
    }
    options = EngineOptions(kv_cache_tokens=256)
    checkpoint = open_checkpoint(str(OURO_MINI), options)
    loaded = build_engine(checkpoint, options, workloads={**BUILT_IN, **workloads})
    first, gaps = targets_out_of_reach(loaded)
    assert first.startswith("workloads.first.target_ttft_ms is 0.001, which can't be met")
    assert gaps.startswith("workloads.gaps.target_gap_ms") and gaps.endswith("ms between tokens.")
    assert loaded.engine.scheduler.busy_seconds == 0
