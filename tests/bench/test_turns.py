"""Conversations of several turns."""

import pytest

from depthbatch.bench.figures import summarise
from depthbatch.bench.scenario import Stream
from depthbatch.bench.schedule import Schedule
from depthbatch.bench.settings import BenchError
from depthbatch.bench.traffic import Traffic
from tests.bench.helpers import Simulated, requests_of

AGENTS = {"concurrency": 2, "requests": 12, "turns": 3, "turn_tokens": 7, "pause": 5}


def schedule_of(**settings):
    return Schedule([Traffic(Stream(**settings), 0)], 0, {}, lambda request: request)


def test_each_turn_begins_with_the_one_before_and_conversations_differ():
    prompts = [bytes(each.prompt) for each in requests_of(**AGENTS, input_tokens="20-90")]
    for first, second, third in zip(*[iter(prompts)] * 3, strict=True):
        assert (third[:-7], second[:-7]) == (second, first)
    assert len({prompt[:20] for prompt in prompts}) == 4


def test_a_turn_waits_for_the_last_reply_and_the_pause():
    schedule = schedule_of(**AGENTS, output_tokens="1")
    Simulated(ttft=1).run(schedule, None)
    assert [each.scheduled for each in schedule.records] == sorted([0, 6, 12, 13, 19, 25] * 2)
    figures = summarise([schedule.records], {"main": {}}, None, None)["conversation_ms"]
    assert (figures["count"], figures["mean"], figures["max"]) == (4, 13_000, 13_000)


def test_a_turn_that_fails_ends_its_conversation():
    schedule = schedule_of(**AGENTS | {"concurrency": 1}, input_tokens="10")
    for now, status in [(0, "ok"), (10, "failed"), (20, "ok")]:
        [(record, _)] = schedule.take_due(now)
        schedule.finish(record, now, status)
    assert [each.planned_input for each in schedule.records] == [10, 17, 10]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"turns": 2, "rate": 1}, "turns need concurrency"),
        ({"pause": 1}, "need turns"),
        (AGENTS | {"requests": 10}, "a multiple of 3"),
        (AGENTS | {"pause": -1}, "pause must be 0 or more"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(BenchError, match=message):
        Stream(**settings)
