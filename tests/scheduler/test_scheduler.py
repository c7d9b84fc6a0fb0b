"""What the scheduler promises, on the fake model. A core step lasts one second."""

import numpy as np
import pytest

from depthbatch.core.protocol import ExitRule
from tests.scheduler.fakes import Rig, layout

EARLY = ExitRule("", 0.33, 1)  # a third of the tokens leave at each loop

either_runner = pytest.mark.parametrize("late", [False, True])


def decodes(rig, count, max_tokens=100, **settings):
    return [rig.submit([index], max_tokens, **settings) for index in range(count)]


def test_a_place_is_filled_in_the_step_after_it_is_freed():
    rig = Rig(layout(seats=2))
    for max_tokens in (2, 5, 2):
        rig.submit([1], max_tokens)
    rig.drain()
    batches = [sorted(row[0] for row in call) for call in rig.stages.core_calls]
    assert batches == [[0, 1], [0, 1], [1, 2], [1, 2], [1]]


@pytest.mark.parametrize("loops", [1, 4])
def test_a_long_prompt_stops_neither_short_ones_nor_decodes(loops):
    rig = Rig(layout(rows=32, max_length=1100, loops=loops))
    stream = rig.submit([1], 1000)
    long = rig.submit([2] * 1000, 1)
    rig.step(3)
    short = rig.submit([3] * 31, 9)
    rig.step(13 * loops)
    assert short.id in rig.finished
    assert long.id not in rig.finished
    assert len(rig.tokens[stream.id]) >= 13


@pytest.mark.parametrize("delay", range(12))
def test_a_short_prompt_is_not_left_with_the_one_row_that_a_stream_freed(delay):
    rig = Rig(layout(max_length=2100, loops=4))
    rig.submit([1], 2)
    rig.step(2)
    rig.submit([2] * 2000, 1)
    rig.step(delay)
    short = rig.submit([3] * 20, 1)
    rig.step(12)
    assert short.id in rig.finished


def test_a_few_short_requests_pass_a_long_one_that_waits_for_cache():
    rig = Rig(layout(seats=32, max_length=400, cache_tokens=500))
    rig.submit([1] * 300, 50)
    blocked = rig.submit([2] * 300, 1)
    rig.step()
    rig.scheduler._queues["interactive"].line._served += 10_000  # it has waited out its patience
    short = decodes(rig, 10, max_tokens=2)
    rig.step(20)
    assert [request.id in rig.finished for request in short] == [True] * 4 + [False] * 6
    rig.drain()
    assert rig.finished[blocked.id].reason == "length"


def test_short_prompts_never_starve_a_long_one():
    rig = Rig(layout(seats=64, rows=32))
    long = rig.submit([2] * 160, 1)
    for _ in range(10):
        for _ in range(4):
            rig.submit([1] * 8, 1)
        rig.step()
    assert long.id in rig.finished


def test_a_prompt_shares_what_an_earlier_one_computes_while_it_waits():
    rig = Rig(layout(rows=40))
    rig.submit([1] * 200, 1)
    rig.step(2)
    rig.submit([1] * 200, 1)
    rig.drain()
    assert [rig.finished[i].cached_tokens for i in (0, 1)] == [0, 192]


def test_the_least_recently_used_prefix_is_evicted():
    rig = Rig(layout(cache_tokens=80))
    for token in (1, 2, 1, 3, 1, 2):
        rig.submit([token] * 33, 1)
        rig.drain()
    assert [end.cached_tokens for end in rig.finished.values()] == [0, 0, 32, 0, 32, 0]


def test_timings_tell_queue_prefill_decode_and_pause_apart():
    rig = Rig(layout(seats=2, rows=16, cache_tokens=48), prefix_caching=False)
    rig.submit([1] * 20, 20)
    rig.submit([2] * 4, 20)
    rig.submit([3] * 30, 2)
    rig.drain()
    first, preempted, queued = (rig.finished[i].timings for i in range(3))

    def parts(t):
        return [
            ms / 1000 for ms in (t.queue_ms, t.prefill_ms, t.decode_ms, t.paused_ms, t.total_ms)
        ]

    assert parts(first) == [0, 2, 19, 0, 21]
    assert (parts(preempted), preempted.preemptions) == ([0, 1, 20, 8, 29], 1)
    assert (parts(queued), queued.ttft_ms) == ([29, 2, 1, 0, 32], 31000)
    assert (first.batch_size.first, first.batch_size.mean, queued.batch_size.max) == (2, 1.62, 1)


@either_runner
def test_depth_policy_keeps_every_place_busy_at_mixed_loops(late):
    rig = Rig(layout(loops=4), late)
    decodes(rig, 8, exit_rule=EARLY)
    rig.step(100)
    assert all(len(call) == 8 for call in rig.stages.core_calls)
    assert sum(len({loop for _, _, loop in call}) > 1 for call in rig.stages.core_calls) > 85


def test_prompt_chunks_ride_with_tokens_at_other_loops():
    rig = Rig(layout(loops=4))
    rig.submit([1], 50)
    rig.step(6)
    rig.submit([2, 2], 1)
    rig.step()
    assert rig.stages.core_calls[-1] == [(0, 1, 3), (1, 0, 1), (1, 1, 1)]


def test_continuous_policy_loops_in_step_and_drops_exited_rows():
    rig = Rig(layout(loops=4), policy="continuous")
    decodes(rig, 4, exit_rule=EARLY)
    rig.step(10)
    decodes(rig, 4, exit_rule=EARLY)
    rig.drain()
    assert all(len({loop for _, _, loop in call}) == 1 for call in rig.stages.core_calls)
    assert sum(map(len, rig.stages.core_calls)) == sum(map(sum, rig.depths.values()))


@either_runner
def test_at_one_depth_late_arrivals_fall_into_step(late):
    rig = Rig(layout(loops=4), late, outer_cost=0.1)
    for _ in range(4):
        decodes(rig, 1)
        rig.step(5)
    rig.step(12)
    before = rig.stages.sample_calls
    rig.step(40)
    assert rig.stages.sample_calls - before == 10
    assert all(len(call) == 4 for call in rig.stages.core_calls[-40:])


def test_a_dear_coda_gathers_tokens_and_beats_both_extremes():
    def seconds(outer_cost, charged, policy="depth"):
        rig = Rig(layout(seats=16, loops=32, outer_planes=1), outer_cost=outer_cost, policy=policy)
        decodes(rig, 16, max_tokens=40, exit_rule=ExitRule("", 0.12, 4))
        rig.drain()
        return len(rig.stages.core_calls) + charged * rig.stages.sample_calls

    gathered = seconds(1.5, 1.5)
    assert gathered < 0.85 * seconds(0, 1.5)  # as if it did not know the cost
    assert gathered < 0.85 * seconds(1.5, 1.5, "continuous")


def test_skipped_loops_take_no_slots_so_more_requests_are_admitted():
    def admitted(rule):
        rig = Rig(layout(seats=32, loops=4, cache_tokens=600))
        for request in decodes(rig, 4, 200, exit_rule=rule):
            while len(rig.tokens[request.id]) < 100:
                rig.step()
        used = rig.layout.slots - rig.scheduler.cache.available
        loops_run = sum(map(len, rig.stages.core_calls))
        decodes(rig, 28)
        rig.step()
        assert used == loops_run
        return rig.scheduler.running, used / sum(map(len, rig.tokens.values()))

    (full, full_slots), (early, early_slots) = admitted(None), admitted(EARLY)
    assert early_slots / full_slots == pytest.approx(np.sum(0.67 ** np.arange(4)) / 4, abs=0.04)
    assert early > full


def test_a_stall_before_a_request_starts_is_not_put_down_to_its_prompt():
    rig = Rig(layout())
    rig.submit([1], 20)
    rig.step(2)
    late = rig.submit([2], 1)
    rig.slept += 100
    rig.drain()
    causes = rig.finished[late.id].explanation.causes
    assert causes["machine"] == pytest.approx(100_000) and causes["own_prompt"] <= 4000
