"""Loops, rounds, ratios and sweeps, on a simulated clock."""

import pytest

from depthbatch.bench.experiment import Experiment, Load
from depthbatch.bench.report import build_report
from depthbatch.bench.scenario import Stream
from depthbatch.bench.traffic import Traffic
from tests.bench.helpers import Simulated


def run(targets, *streams, **settings):
    load = Load("", [Traffic(stream, 0) for stream in streams])
    experiment = Experiment(targets, [load], warmup=0, **settings)
    experiment.run()
    return build_report(experiment)


def test_an_open_loop_does_not_wait_for_a_slow_server():
    stream = Stream(rate=10, arrival="gamma:0", requests=10, output_tokens="1")
    [result] = run([Simulated(ttft=1, slots=1)], stream)["runs"]
    waits = [request["ttft_ms"] for request in result["requests"]]
    assert waits == pytest.approx([1000 + 900 * n for n in range(10)], abs=0.1)


def test_a_closed_loop_holds_its_concurrency_for_its_duration():
    [result] = run([Simulated()], Stream(concurrency=3, duration=0.9, output_tokens="11"))["runs"]
    starts = [request["scheduled_s"] for request in result["requests"]]
    assert starts == pytest.approx([0.2 * (n // 3) for n in range(15)])
    assert result["all"]["steady_decode_tokens_per_s"] == pytest.approx(300)


def test_a_stream_can_last_as_long_as_the_others():
    chat = Stream("chat", burst=1, start=1, output_tokens="1", slo="ttft=1s")
    bulk = Stream("bulk", concurrency=2, until_others_end=True, output_tokens="11")
    [row] = run([Simulated()], chat, bulk)["summary"]
    counts = row["streams"]["bulk"]["requests"]
    assert (counts["ok"], counts["cancelled"], row["all"]["requests"]["sent"]) == (10, 2, 13)
    assert row["all"]["goodput"]["share"] == 1
    assert row["streams"]["bulk"]["goodput"] is None


def test_targets_take_turns_and_are_compared_round_by_round():
    class Drifting(Simulated):
        def run(self, schedule, tick):
            self.gap = next(self.gaps)
            return super().run(schedule, tick)

    log = []
    first, second = Drifting("a", log=log), Drifting("b", log=log)
    first.gaps, second.gaps = iter([0.01, 0.1, 0.02]), iter([0.02, 0.3, 0.05])
    [ratios] = run([first, second], Stream(burst=4), rounds=3)["ratios"]
    assert "".join(log) == "abbaab"
    assert (ratios["target"], ratios["baseline"]) == ("b", "a")
    expected = {"median": 2.5, "min": 2, "max": 3, "rounds": 3, "too_few": False}
    assert ratios["figures"]["tpot_ms.p50"] == pytest.approx(expected)
    assert ratios["figures"]["tpot_ms.p99"]["too_few"]


def test_rivals_get_the_same_prompts_but_no_cache_sees_one_twice():
    a, b, b_again = Simulated("a"), Simulated("b"), Simulated("c", cache_key="b")
    run([a, b, b_again], Stream(burst=2), rounds=2)
    assert a.prompts[:2] == b.prompts[:2]
    assert len(set(a.prompts)) == 4
    assert len(set(b.prompts + b_again.prompts)) == 8


@pytest.mark.parametrize("start", [3, 100])
def test_a_sweep_finds_the_capacity(start):
    # A request takes 0.1 s, so each slot can do ten a second.
    stream = Stream(
        rate=start, arrival="gamma:0", requests=150, output_tokens="1", slo="ttft=120ms"
    )
    report = run([Simulated("one", slots=1), Simulated("three", slots=3)], stream, sweep=True)
    for row, capacity in zip(report["sweep"], (10, 30), strict=True):
        [found] = row["rounds"]
        assert capacity / 1.06 < found["passed"] < capacity * 1.01
        assert capacity < found["failed"] < capacity * 1.07
    assert report["sweep"][1]["ratio"]["median"] == pytest.approx(3, rel=0.06)


@pytest.mark.parametrize(("slo", "note"), [("1ms", "at no rate"), ("9s", "at every rate")])
def test_a_sweep_that_finds_no_edge_says_so(slo, note):
    report = run([Simulated()], Stream(requests=3, slo=f"ttft={slo}"), sweep=True)
    assert note in report["notes"][0]


def test_a_sweep_too_short_to_build_a_queue_says_so():
    stream = Stream(requests=10, output_tokens="1", slo="ttft=500ms")
    assert "may not sustain" in run([Simulated(slots=1)], stream, sweep=True)["notes"][0]


def test_an_interrupt_keeps_what_was_measured():
    class Interrupted(Simulated):
        def run(self, schedule, tick):
            if self.log:
                raise KeyboardInterrupt
            return super().run(schedule, tick)

    report = run([Interrupted()], Stream(burst=2), rounds=3)
    assert report["summary"][0]["all"]["requests"]["ok"] == 2
    assert report["notes"] == ["The benchmark is incomplete: it was interrupted."]
