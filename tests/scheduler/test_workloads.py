"""Policies, windows and priorities on the fake model. A core step lasts one second."""

import numpy as np
import pytest

from depthbatch.core.protocol import ExitRule
from depthbatch.core.workloads import Workload
from depthbatch.engine.scheduler.cost import StepCosts, Work
from tests.scheduler.fakes import Rig, layout

CHAT, BULK = Workload(), Workload(priority=10, min_share=0.1, max_queue=1000)
either_runner = pytest.mark.parametrize("late", [False, True])


def only(**settings):
    return {"interactive": Workload(**settings)}


def two_classes(shape, late=False, chat=CHAT, bulk=BULK, **options):
    """Rows past the fourth cost a fifth of a second each."""
    workloads = {"interactive": chat, "bulk": bulk}
    return Rig(shape, late, row_cost=0.2, workloads=workloads, prefix_caching=False, **options)


def batches(rig):
    return [sorted({row[0] for row in call}) for call in rig.stages.core_calls]


def run_until(rig, condition):
    for steps in range(20_000):
        if condition():
            return steps
        rig.step()
    raise AssertionError("it never happened")


@pytest.mark.parametrize(
    ("policy", "expected", "last_window_ms"),
    [
        ("none", [[0], [1], [1], [1], [2], [2]], 0),
        ("static", [[0, 1], [1], [1], [2], [2]], 6000),
        ("dynamic", [[0, 1], [1], [1], [2], [2]], 1000),
        ("continuous", [[0, 1], [1, 2], [1, 2]], 0),
        ("depth", [[0, 1], [1, 2], [1, 2]], 0),
    ],
)
def test_when_each_policy_starts_a_batch_and_fills_a_place(policy, expected, last_window_ms):
    rig = Rig(layout(seats=2), policy=policy, workloads=only(window_ms=4000, static_wait_ms=9000))
    for max_tokens in (1, 3, 2):
        rig.submit([1], max_tokens)
        rig.step(max_tokens == 3)
    rig.drain()
    assert batches(rig) == expected
    late_by_a_step = 1000 * (last_window_ms > 0)
    assert rig.finished[2].timings.window_ms == pytest.approx(last_window_ms + late_by_a_step)


def test_requests_inside_a_window_start_in_one_step_though_their_prompts_do_not_fit():
    rig = Rig(layout(seats=32, rows=64), workloads=only(window_ms=10))
    for index in range(16):
        rig.submit([index] * 31, 2)
        assert not rig.engine.step().finished and not rig.stages.core_calls
        rig.slept += 0.0005
    rig.drain()
    assert batches(rig)[0] == list(range(16))
    windows = [rig.finished[index].timings.window_ms for index in range(16)]
    assert windows == pytest.approx([10 - index / 2 for index in range(16)], abs=0.01)


def test_gathered_requests_with_one_long_opening_compute_it_once():
    rig = Rig(layout(rows=64, max_length=300), workloads=only(window_ms=10))
    for index in range(4):
        rig.submit([1] * 256 + [index], 1)
    rig.drain()
    assert sum(map(len, rig.stages.core_calls)) < 2 * 256


def test_a_full_batch_closes_its_window():
    rig = Rig(layout(), workloads=only(window_ms=9000, max_batch_size=3))
    for index in range(3):
        rig.submit([index], 1)
    rig.drain()
    assert (rig.clock(), batches(rig)) == (1, [[0, 1, 2]])


def test_a_window_delays_no_other_class():
    rig = two_classes(layout(), chat=Workload(window_ms=9000))
    held, bulk = rig.submit([1], 1), rig.submit([2], 20, workload="bulk")
    rig.drain()
    assert rig.finished[bulk.id].timings.ttft_ms == 1000
    assert rig.finished[held.id].timings.window_ms == 9000


def test_an_adaptive_window_holds_only_those_that_come_in_company():
    rig = Rig(layout(), workloads=only(window_ms=3000, adaptive_window=True))
    rig.submit([1], 9)
    rig.step()
    rig.submit([2], 1)
    rig.drain()
    rig.submit([3], 1)
    rig.drain()
    assert [rig.finished[index].timings.window_ms for index in range(3)] == [0, 3000, 0]


@either_runner
@pytest.mark.parametrize("loops", [1, 4])
@pytest.mark.parametrize("full", ["seats", "cache"])
def test_a_chat_starts_at_once_when_bulk_holds_everything(full, loops, late):
    shape = layout(seats=4, loops=loops, cache_tokens=4096 if full == "seats" else 300)
    rig = two_classes(shape, late)
    for index in range(12):
        rig.submit([index] * 120, 100, workload="bulk")
    rig.step(20 * loops)
    chat = rig.submit([1] * 40, 2)
    assert run_until(rig, lambda: rig.tokens[chat.id]) <= loops + 3
    rig.drain()
    assert all(end.reason == "length" for end in rig.finished.values())
    assert sum(end.timings.preemptions for end in rig.finished.values()) < 30


@pytest.mark.parametrize("loops", [1, 4])
def test_bulk_stretches_a_chat_by_no_more_than_it_allows_and_yields_soon(loops):
    rig = two_classes(layout(seats=32, rows=256, loops=loops, cache_tokens=9000))
    for index in range(200):
        rig.submit([index] * 200, 20, workload="bulk")
    rig.step(200)
    began = rig.clock()
    rig.step(20)
    assert 3 < (rig.clock() - began) / 20 < 4.6
    first = len(rig.stages.core_calls)
    chat = rig.submit([1], 60)
    run_until(rig, lambda: chat.id in rig.finished)
    gaps = np.diff(rig.times[chat.id])
    assert np.median(gaps) <= 1.6 * loops
    assert sum(map(len, rig.stages.core_calls[first:])) > 2 * 60 * loops


def test_no_step_stays_short_for_a_workload_that_a_reload_dropped():
    def longest_step(*reloads):
        rig = two_classes(layout(rows=64))
        for workloads in reloads:
            rig.scheduler.set_workloads(workloads)
        for index in range(8):
            rig.submit([index] * 100, 2)
        rig.drain()
        return max(map(len, rig.stages.core_calls))

    with_urgent = only() | {"urgent": Workload(priority=-1)}
    assert longest_step(with_urgent) < longest_step(with_urgent, only()) == 64


def test_short_requests_pass_long_ones_and_long_ones_do_not_starve():
    rig = Rig(layout(seats=1))
    long = [rig.submit([1] * 50, 50) for _ in range(3)]
    rig.step()
    short = rig.submit([2], 2)
    run_until(rig, lambda: short.id in rig.finished)
    assert list(rig.finished) == [long[0].id, short.id]
    while long[2].id not in rig.finished:
        assert rig.clock() < 2000
        rig.submit([2], 2)
        rig.step()


def test_one_key_cannot_crowd_out_another():
    rig = Rig(layout(seats=8))
    for _ in range(50):
        rig.submit([1], 200, owner="greedy")
    rig.step(5)
    modest = [rig.submit([2], 100, owner="modest").id for _ in range(10)]
    rig.step(2)
    assert sum(bool(rig.tokens[request_id]) for request_id in modest) == 4
    rig.drain()
    assert sum(end.timings.preemptions for end in rig.finished.values()) <= 8


def test_a_request_times_out_in_the_queue_but_not_once_it_has_started():
    rig = Rig(layout(seats=1), workloads=only(queue_timeout_ms=3000))
    rig.submit([1], 10)
    rig.submit([2], 10)
    rig.drain()
    assert [rig.finished[index].reason for index in (0, 1)] == ["length", "timeout"]
    assert (rig.finished[1].explanation.causes, rig.finished[1].explanation.holders) == (
        {"places": 3000},
        {"interactive": 1},
    )


def test_step_costs_are_learned_and_not_forgotten():
    def truth(work):
        return 0.01 + 0.001 * max(0, work.rows - 4) + 1e-6 * work.decode_context

    costs, rng = StepCosts(), np.random.default_rng(0)
    for _ in range(400):
        decodes = int(rng.choice([1, 2, 8, 30]))
        work = Work(decodes, 0, decodes * int(rng.integers(2000)))
        work = work.with_prompt(int(rng.choice([0, 0, 20, 200])), 0)
        costs.observe(work, truth(work) * rng.uniform(0.8, 1.2))
    for _ in range(5000):
        costs.observe(work := Work().with_prompt(40, 100), truth(work))
    for work in (Work(1, 0, 10), Work(16, 0, 30_000), Work(3, 0, 9).with_prompt(100, 50)):
        assert costs.predict(work) == pytest.approx(truth(work), rel=0.12)


def test_overload_lowers_thresholds_while_the_queue_is_long_and_recovers_without_swinging():
    rig = Rig(
        layout(seats=2, loops=4),
        workloads=only(overload_queue_ms=40_000, overload_exit_threshold=0),
    )
    # The fake model exits more at a higher threshold.
    overload = ExitRule("", 0.001, 1), 0.9
    gaps = [30] * 10 + [12] * 120 + [30] * 40  # two seats serve one each 20 s at full depth
    for gap in gaps:
        rig.submit([len(rig.tokens)], 10, overload=overload)
        due = rig.clock() + gap
        run_until(rig, lambda: not rig.engine.busy or rig.clock() >= due)  # noqa: B023
        rig.slept += due - rig.clock()
    rig.drain()
    thresholds = [rig.finished[index].exit_threshold or 0 for index in range(len(gaps))]
    assert thresholds[:10] == thresholds[-10:] == [0] * 10
    assert min(thresholds[25:125]) > 0.25 and max(thresholds) < 0.55
    assert max(end.timings.queue_ms for end in rig.finished.values()) < 80_000
    assert sorted(thresholds[130:], reverse=True) == thresholds[130:]
