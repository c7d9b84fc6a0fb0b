"""Latency targets in the log, `explain` and the metrics, and the causes that a miss is given."""

from itertools import pairwise

import pytest

from depthbatch.core.protocol import Gaps
from depthbatch.observe.attainment import Tally, judge_gaps
from depthbatch.observe.causes import main_cause
from tests.observe.helpers import complete, explain, explanation, record, samples, sent_late, value
from tests.scheduler.test_latency import in_mid_step, rig_of
from tests.scheduler.test_workloads import run_until
from tests.server.running import wait_for


def test_a_miss_is_in_the_record_the_metrics_and_explain(server):
    before = samples(server)
    late, hurried = sent_late(server), complete(server, workload="hurried", max_tokens=4)
    first, second = (explanation(server, id)["record"]["targets"] for id in (late, hurried))
    assert (first["ttft"]["met"], first["ttft"]["cause"]) == (False, "client")
    assert first["gap"]["met"] and second["ttft"]["met"] and first["ttft"]["ms"] >= 300
    assert (second["gap"]["met"], second["gap"]["late_gaps"]) == (False, 3)
    after = samples(server)
    for name, labels, more in [
        ("missed", {"workload": "late", "target": "ttft", "cause": "client"}, 1),
        ("met", {"workload": "late", "target": "ttft"}, 0),
        ("met", {"workload": "late", "target": "gap"}, 1),
        ("missed", {"workload": "hurried", "target": "gap", "cause": second["gap"]["cause"]}, 1),
    ]:
        name = f"depthbatch_target_{name}_total"
        assert value(after, name, **labels) - value(before, name, **labels) == more
    folder = "--state-dir", server.state_dir
    wait_for(lambda: "3 late gaps" in explain(hurried, *folder).output, 30)
    assert "The main cause was waiting for its client" in explain(late, *folder).output
    assert "Missed for: Slow client" in explain(*folder).output
    assert explanation(server, complete(server))["record"]["targets"] == {}


@pytest.mark.parametrize(("late", "count", "met"), [(0, 1, True), (1, 100, True), (1, 99, False)])
def test_one_gap_in_a_hundred_may_be_late(late, count, met):
    judged = judge_gaps(10, Gaps(50, late), count, {"prompts": 40, "own_reply": 10})
    assert (judged.met, judged.cause) == (met, None if met else "prompts")


def test_attainment_is_never_rounded_up_to_all():
    met, missed = (judge_gaps(1, Gaps(2, late), 1, {"machine": 2}) for late in (0, 1))
    records = [record(targets={"gap": each}) for each in [met] * 9999 + [missed]]
    [summary] = Tally(records).summary()
    assert summary["sentence"].endswith("99.9% of 10,000. Missed for: Slow machine (1).")


def test_a_late_gap_has_its_own_causes_whatever_the_rest_of_the_reply_went_to():
    rig = rig_of(sublayers=1, target_gap_ms=1500, priority=20)
    stream = rig.submit([1], 200)
    rig.step(5)
    rig.submit([2] * 200, 1, workload="bulk")
    rig.drain()
    end = rig.finished[stream.id]
    late = [b - a for a, b in pairwise(rig.times[stream.id]) if b - a > 1.5]
    assert main_cause(end.explanation.causes) == "own_reply" and len(late) == end.gaps.late > 0
    assert main_cause(end.delays.late_gaps) == "priority"
    assert sum(end.delays.late_gaps.values()) == pytest.approx(1000 * sum(late), abs=0.1)
    assert sum(end.delays.first_token.values()) == pytest.approx(end.timings.ttft_ms, abs=0.1)
    assert "priority" not in end.delays.first_token


def test_a_gap_that_spans_a_preemption_is_blamed_on_it():
    rig = rig_of(sublayers=1, target_gap_ms=5000, priority=20)
    stream = rig.submit([1], 60)
    rig.step(5)
    for index in range(32):  # every seat
        rig.submit([index], 20, workload="bulk")
    rig.drain()
    end = rig.finished[stream.id]
    assert end.timings.preemptions == end.gaps.late == 1
    assert main_cause(end.delays.late_gaps) == "preemption"
    assert sum(end.delays.late_gaps.values()) == pytest.approx(end.gaps.longest_ms, abs=0.1)
    assert "preemption" not in end.delays.first_token


@pytest.mark.parametrize("loops", [1, 3])
@pytest.mark.parametrize("is_decoding", [False, True])
def test_the_time_that_a_step_is_parked_goes_to_the_higher_priority(loops, is_decoding):
    ends, alone, rig = [], rig_of(loops), rig_of(loops)
    for each in (alone, rig):
        asked = each.submit([7], 30, workload="bulk") if is_decoding else None
        if asked:
            run_until(each, lambda: each.tokens[asked.id])  # noqa: B023
        long = each.submit([8] * 900, 1, workload="bulk")
        if each is rig:
            _, chat = in_mid_step(rig, lambda: rig.submit([1], 40))
        each.drain()
        ends.append(each.finished[(asked or long).id])
    usual, parked = (end.explanation.causes for end in ends)
    assert sum(parked.values()) == pytest.approx(ends[1].timings.total_ms, abs=0.1)
    extra = {name: ms - usual.get(name, 0) for name, ms in parked.items()}
    assert main_cause(extra) == "priority" and "machine" not in parked, (usual, parked)
    own = "own_reply" if is_decoding else "own_prompt"
    assert parked[own] == pytest.approx(usual[own], rel=0.25), (usual, parked)
    chats = rig.finished[chat.id].explanation.causes
    assert sum(chats.values()) == pytest.approx(rig.finished[chat.id].timings.total_ms, abs=0.1)
    assert chats.get("step", 0) < 1000  # it did not wait for the whole step
