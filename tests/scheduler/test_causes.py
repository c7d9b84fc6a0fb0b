"""Each delay is caused on purpose, on the fake model's exact clock. Then its advice is followed."""

import dataclasses
import re

import pytest

from depthbatch.core.workloads import Workload
from depthbatch.observe.causes import CAUSES, REASONS
from depthbatch.observe.explanations import explain_one
from depthbatch.observe.slowdown import Slowdown
from depthbatch.observe.waits import Cause
from tests.observe.helpers import record
from tests.scheduler.fakes import Rig, layout

SIZES = {"--max-num-seqs": "seats", "--kv-cache-tokens": "cache_tokens"}
SIZES["--max-num-batched-tokens"] = "rows"
OPTIONS = {"--policy": "policy"}


def make_rig(settings):
    """`settings` have the names that advice uses. Those of a workload are for the one asked of."""
    fields = {field.name for field in dataclasses.fields(Workload)}
    workloads = {
        "top": Workload(priority=-10),
        "chat": Workload(),
        "bulk": Workload(priority=10),
    }
    name = settings.get("of", "chat")
    changes = {key: value for key, value in settings.items() if key in fields}
    workloads[name] = dataclasses.replace(workloads[name], **changes)
    sizes = {SIZES[key]: value for key, value in settings.items() if key in SIZES}
    options = {OPTIONS[key]: value for key, value in settings.items() if key in OPTIONS}
    shape = layout(**{"seats": 32} | sizes)
    return Rig(shape, row_cost=0.2, workloads=workloads, prefix_caching=False, **options)


def explained(rig, requests):
    rig.drain()
    end = max((rig.finished[each.id] for each in requests), key=lambda end: end.timings.total_ms)
    fields = dataclasses.asdict(end.explanation)
    answer = explain_one(record(workload=end.timings.workload, timings=end.timings, **fields))
    return answer["verdict"], end


def behind(count, prompt, reply, theirs="chat", own=(1, 2)):
    def stage(rig, settings):
        for index in range(count):
            rig.submit([index] * prompt, reply, workload=theirs)
        rig.step(2)
        workload = "top" if settings.get("higher priority") else settings.get("of", "chat")
        return [rig.submit([99] * own[0], own[1], workload=workload)]

    return stage


def before(count, prompt, reply, theirs="chat", own=(1, 20), **more):
    def stage(rig, settings):
        workload = "top" if settings.get("higher priority") else settings.get("of", "chat")
        request = rig.submit([99] * own[0], own[1], workload=workload)
        rig.step(6)
        for index in range(count):
            rig.submit([index] * prompt, reply, workload=theirs, **more)
        return [request]

    return stage


def choices(rig, settings):
    count = settings.get("Lower n", 24)
    return [rig.submit([1], 10, workload="chat", parent_id=7) for _ in range(count)]


def last_seated(rig, settings):
    rig.submit([1] * 10, 100, workload="chat")
    rig.step()
    return [rig.submit([2] * 60, 25, workload="chat")]


def second_of_a_key(rig, settings):
    rig.submit([1], 200, workload="chat")
    rig.step()
    request = rig.submit([1], 20, workload="chat")
    rig.step(5)
    rig.submit([2], 200, workload="chat", owner="other")
    return [request]


BULK, SEQS, CACHE = {"of": "bulk"}, "--max-num-seqs", "--kv-cache-tokens"
TOP, ROWS, FIRST = {"of": "top"}, "--max-num-batched-tokens", {"higher priority": True}
# The reason, how to stage it, the settings, and each change that its advice must name.
DELAYS = [
    ("window", behind(0, 0, 0), {"window_ms": 9000}, {"window_ms": 0, "adaptive_window": True}),
    ("batch", behind(1, 1, 30), {"--policy": "dynamic"}, {"--policy": "depth"}),
    ("places", behind(2, 1, 30), {SEQS: 2}, {SEQS: 3}),
    ("places.workload", behind(2, 1, 30), {"max_batch_size": 2}, {"max_batch_size": 3}),
    ("cache", behind(1, 60, 30, own=(40, 2)), {CACHE: 100}, {CACHE: 200}),
    ("priority", behind(20, 1, 30), BULK | {SEQS: 1}, {"min_share": 0.3} | FIRST),
    ("priority", behind(9, 200, 1), BULK, {"min_share": 0.3} | FIRST),
    ("prompts", before(9, 200, 1, "top"), TOP, {"target_gap_ms": 2000, "max_step_ms": 2000}),
    ("prompts", before(9, 200, 1, "bulk"), BULK, FIRST),
    ("prompts.ahead", behind(30, 60, 1, own=(100, 1)), {}, FIRST),
    ("prompts.lower", before(9, 200, 1, "bulk"), {"max_slowdown": 4}, {"max_slowdown": 1.2}),
    ("neighbours", before(30, 1, 40), {}, {SEQS: 8} | FIRST),
    ("neighbours.ahead", behind(30, 1, 40), {ROWS: 4}, FIRST),
    ("neighbours.lower", before(30, 1, 40, "bulk"), {"max_slowdown": 4}, {"max_slowdown": 1.2}),
    ("preemption.cache", last_seated, {CACHE: 112}, {CACHE: 256}),
    ("preemption.priority_seat", before(9, 1, 30), BULK | {SEQS: 1}, {SEQS: 16, "min_share": 0.5}),
    ("preemption.priority_cache", before(9, 60, 10), BULK | {CACHE: 80}, {CACHE: 2000}),
    ("preemption.key", second_of_a_key, {SEQS: 2}, {SEQS: 3}),
    ("own_choices", choices, {SEQS: 2}, {"Lower n": 4}),
    ("own_choices", choices, {}, {"Lower n": 4}),
]


@pytest.mark.parametrize(("reason", "stage", "settings", "remedies"), DELAYS)
def test_the_cause_is_named_and_its_advice_helps(reason, stage, settings, remedies):
    def run(settings):
        rig = make_rig(settings)
        return explained(rig, stage(rig, settings))

    verdict, end = run(settings)
    assert verdict["cause"] == reason.partition(".")[0], end
    phrase = REASONS[reason][0] if "." in reason else CAUSES[reason].phrase
    assert phrase in verdict["sentence"], end
    for name, value in remedies.items():
        assert name in verdict["setting"]
        _, helped = run(settings | {name: value})
        assert helped.timings.total_ms < 0.8 * end.timings.total_ms, name
    assert not re.search("lower priority|own_choices", verdict["setting"])
    if "cache" not in reason and reason != "preemption.key":
        assert CACHE not in verdict["setting"]


def test_every_cause_that_the_engine_measures_has_words():
    assert set(Cause.__args__) <= CAUSES.keys() | REASONS.keys()


def test_those_who_held_the_seat_are_named_by_how_long_they_did():
    rig = Rig(layout(seats=1), workloads={name: Workload() for name in ("a", "b", "c")})
    rig.submit([1], 31, workload="a")
    rig.step()
    rig.submit([2], 10, workload="b")
    verdict, end = explained(rig, [rig.submit([3], 1, workload="c")])
    assert end.explanation.causes == {"places": 40_000, "own_prompt": 1000}
    assert "held by a requests (75%) and b requests (25%)." in verdict["sentence"]


def test_the_cache_is_held_by_those_with_tokens_in_it_and_not_those_with_seats():
    rig = Rig(layout(cache_tokens=250), workloads={name: Workload() for name in ("a", "b", "c")})
    rig.submit([1] * 180, 5, workload="a")
    for _ in range(3):
        rig.submit([2], 5, workload="b")
    rig.step(3)
    _, end = explained(rig, [rig.submit([3] * 100, 1, workload="c")])
    assert end.explanation.holder_shares["a"] > 0.9


def test_a_wait_divides_between_its_own_choices_and_other_requests():
    rig = Rig(layout(seats=2))
    rig.submit([1], 100)
    rig.step()
    _, end = explained(rig, [rig.submit([2], 10, parent_id=1) for _ in range(3)])
    causes = end.explanation.causes
    assert (causes["places"], causes["own_choices"]) == pytest.approx((10_000, 10_000))
    assert end.explanation.holders == {"interactive": 1}


def test_a_stall_is_the_machines_for_those_who_ran_waited_or_came_meanwhile():
    rig = Rig(layout(seats=1))
    running, waiting = rig.submit([1], 10), rig.submit([2], 1)
    rig.step(3)
    rig.slept += 100
    came = dataclasses.replace(waiting, id=9)
    rig.tokens[9], rig.depths[9], rig.times[9] = [], [], []
    rig.engine.submit(came, arrived=rig.clock() - 60)
    after = rig.submit([3], 1)
    rig.drain()
    ends = [rig.finished[each.id] for each in (running, waiting, came, after)]
    lost = [end.explanation.causes.get("machine", 0) for end in ends]
    assert lost == pytest.approx([100_000, 100_000, 60_000, 0])


def test_a_stall_of_an_idle_engine_and_one_past_a_window():
    rig = Rig(layout(), workloads={"interactive": Workload(window_ms=2000)})
    rig.slept += 50
    request = rig.submit([1], 1)
    rig.engine.step()
    rig.slept += 12
    rig.drain()
    rig.slept += 50
    rig.engine.submit(dataclasses.replace(request, id=9), arrived=rig.clock() - 20)
    rig.tokens[9], rig.depths[9], rig.times[9] = [], [], []
    rig.drain()
    assert [end.explanation.causes for end in rig.finished.values()] == [
        {"window": 2000, "machine": 10_000, "own_prompt": 1000},
        {"machine": 20_000, "own_prompt": 1000},
    ]


def test_steps_that_stay_slow_stay_the_machines_and_not_the_replys():
    rig = Rig(layout())
    rig.submit([1], 20)
    rig.drain()
    core = rig.stages.core

    def slow_core(*arguments):
        rig.slept += 2
        return core(*arguments)

    rig.stages.core = slow_core
    verdict, end = explained(rig, [rig.submit([2], 40)])
    assert verdict["cause"] == "machine" and "max_tokens" not in verdict["setting"]
    assert end.explanation.causes["machine"] == pytest.approx(2 * 39_000, rel=0.05)


def test_time_without_a_cpu_is_lost_though_no_step_was_ever_quicker():
    cpu = iter([5.0, 5.25, 6.25])
    slowdown = Slowdown(0, cpu.__next__)
    slowdown.woke(10, due=10)
    slowdown.worked(11, step_seconds=1)
    slowdown.worked(12, step_seconds=1)
    assert (slowdown.lost, slowdown.lost_since(10.5), slowdown.lost_since(11)) == (0.75, 0.375, 0)
