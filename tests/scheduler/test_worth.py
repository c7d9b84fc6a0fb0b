"""Which prefixes the cache keeps when it is full."""

import numpy as np
import pytest

from depthbatch import SamplingParams
from depthbatch.core.workloads import BUILT_IN
from tests.scheduler.fakes import VOCABULARY, Rig, layout

CACHE = 2400


def text(seed, length):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def full_rig():
    return Rig(layout(rows=256, max_length=1100, cache_tokens=CACHE), workloads=BUILT_IN)


def hit(rig, prompt, **settings):
    request = rig.submit(prompt, 1, **settings)
    rig.drain()
    return rig.finished[request.id].cached_tokens


def flush(rig, times, workload):
    for _ in range(int(times * CACHE / 200)):
        hit(rig, text(100 + len(rig.tokens), 200), workload=workload)


@pytest.mark.parametrize(("times", "kept"), [(3, 992), (11, 0)])
def test_a_conversation_outlives_bulk_work_but_not_for_ever(times, kept):
    rig = full_rig()
    hit(rig, text(0, 1000))
    flush(rig, times, "background")
    assert hit(rig, text(0, 1000)) == kept


@pytest.mark.parametrize(
    ("sign", "times"), [(None, 0), ("reuse", 1.2), ("prompt_cache_key", 1.2), ("tool", 4)]
)
def test_among_equals_a_sign_of_return_keeps_a_prefix_longer(sign, times):
    for flushes, kept in ((times, 384), (times + 2, 0)):
        rig, key = full_rig(), "k" if sign == "prompt_cache_key" else None
        hit(rig, text(0, 400), sampling=SamplingParams(prompt_cache_key=key))
        if sign == "reuse":
            hit(rig, text(0, 400))
        if sign == "tool":
            rig.scheduler.expect_return(0)
        flush(rig, flushes, "interactive")
        rig.scheduler.check_integrity()
        assert hit(rig, text(0, 400)) == kept


def test_a_running_request_comes_before_any_prefix():
    rig = full_rig()
    for seed in (0, 1):
        hit(rig, text(seed, 1090))
    bulk = [rig.submit(text(seed, 1000), 20, workload="background") for seed in (2, 3)]
    rig.drain()
    assert [rig.finished[each.id].timings.batch_size.max for each in bulk] == [2, 2]
