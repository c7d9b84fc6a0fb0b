"""Stepping in, paced prompts and targets, on the fake model. A step of few rows lasts a second."""

import numpy as np
import pytest

from depthbatch.core.workloads import Workload
from tests.scheduler.fakes import layout
from tests.scheduler.test_workloads import run_until, two_classes

SUBLAYERS = 16


def rig_of(loops=1, sublayers=SUBLAYERS, speculation="off", **settings):
    shape = layout(32, 256, 2100, loops, cache_tokens=20_000, sublayers=sublayers)
    rig = two_classes(shape, chat=Workload(**settings), speculation=speculation)
    for length in (3, 12, 40, 200) * 2:  # so that it knows what steps cost
        rig.submit([length] * length, 8)
        rig.drain()
    return rig


def in_mid_step(rig, action):
    """Do it at the third boundary between sublayers. Gives its time and its result."""
    looks, done = iter(range(10_000)), []
    rig.engine.listen = lambda: next(looks) == 2 and done.extend([rig.clock(), action()])
    run_until(rig, lambda: done)
    return done


@pytest.mark.parametrize("loops", [1, 3])
def test_a_chat_steps_into_a_long_bulk_step_which_then_loses_nothing(loops):
    alone, rig = rig_of(loops), rig_of(loops)
    for each in (alone, rig):
        bulk = each.submit([7] * 900, 4, workload="bulk")
    alone.drain()
    came, chat = in_mid_step(rig, lambda: rig.submit([1], 1))
    rig.drain()
    assert rig.times[chat.id][0] - came == pytest.approx(loops, rel=0.15)
    assert rig.tokens[bulk.id] == alone.tokens[bulk.id]
    assert rig.clock() - alone.clock() <= 1.15 * loops


def test_bulk_streams_that_could_draft_do_not_keep_a_chat_out_of_a_long_step():
    rig = rig_of(speculation="on")
    rig.submit([3] * 8, 200, workload="bulk")
    rig.step(5)
    rig.submit([7] * 900, 4, workload="bulk")
    came, chat = in_mid_step(rig, lambda: rig.submit([1], 1))
    rig.drain()
    assert rig.times[chat.id][0] - came < 2


def test_a_cancelled_prompt_stops_at_the_next_sublayer():
    rig = rig_of()
    long = rig.submit([7] * 900, 4)
    cancelled, _ = in_mid_step(rig, lambda: rig.engine.abort(long.id))
    assert (rig.finished[long.id].reason, rig.clock()) == ("abort", cancelled)


@pytest.mark.parametrize("sublayers", [1, SUBLAYERS])
def test_a_long_prompt_lets_a_stream_keep_its_pace(sublayers):
    rig = rig_of(sublayers=sublayers)
    began, long = rig.clock(), rig.submit([7] * 2000, 1)
    rig.drain()
    lone = rig.clock() - began
    stream = rig.submit([1], 400)
    rig.step(5)
    began, long = rig.clock(), rig.submit([8] * 2000, 1)
    rig.drain()
    assert np.diff(rig.times[stream.id]).max() < 5
    assert rig.times[long.id][0] - began < 1.3 * lone


def test_the_hosts_time_between_steps_counts_in_a_streams_pace():
    def gap(host_seconds):
        rig = rig_of()
        stream, long = rig.submit([1], 400), None
        for step in range(400):
            if step == 5:
                long = rig.submit([8] * 2000, 1)
            rig.slept += host_seconds
            rig.step()
        times = np.array(rig.times[stream.id])
        return np.diff(times[times <= rig.times[long.id][0]])[-2] / np.diff(times)[-1]

    assert gap(1) == pytest.approx(gap(0), rel=0.15)


@pytest.mark.parametrize("loops", [1, 3])
def test_a_gap_target_holds_and_bulk_gets_what_it_leaves(loops):
    rig = rig_of(loops, target_gap_ms=10_000 * loops)
    for index in range(40):
        rig.submit([index] * 400, 4, workload="bulk")
    chat = rig.submit([1], 60)
    run_until(rig, lambda: chat.id in rig.finished)
    gaps = np.diff(rig.times[chat.id]) / loops
    assert 6 < np.median(gaps) <= gaps.max() <= 10
    assert rig.finished[chat.id].gaps.late == 0


def test_a_missed_gap_target_is_counted():
    rig = rig_of(target_gap_ms=500)
    chat = rig.submit([1], 10)
    rig.drain()
    assert rig.finished[chat.id].gaps.late == 9


def test_the_prompt_that_can_meet_its_deadline_goes_before_one_that_cannot():
    rig = rig_of(target_ttft_ms=100_000)
    hopeless, began = rig.submit([7] * 2000, 1), rig.clock()
    timely = rig.submit([8] * 400, 1)
    rig.drain()
    assert rig.times[timely.id][0] - began <= 100
    assert rig.finished[hopeless.id].reason == "length"


def test_one_long_prompt_is_given_up_so_that_several_short_ones_are_in_time():
    rig = rig_of(target_ttft_ms=100_000)
    began = rig.clock()
    _, *short = (
        rig.submit([index] * length, 1) for index, length in enumerate([450, 120, 120, 120])
    )
    rig.drain()
    assert max(rig.times[request.id][0] for request in short) - began <= 100
