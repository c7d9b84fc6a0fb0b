"""Verdicts on records whose right answer can be worked out on paper."""

import time
from datetime import datetime

import pytest

from depthbatch.core.errors import RequestError
from depthbatch.core.timings import BatchSize, Drafts, Timings
from depthbatch.observe.explanations import explain_many, explain_one, explain_two
from depthbatch.observe.moments import parse_moment
from tests.observe.helpers import record


def test_the_sentence_and_the_waterfall():
    causes = {"own_reply": 400, "cache": 1900, "own_prompt": 100}
    answer = explain_one(record(causes=causes, holders={"background": 14}))
    assert answer["verdict"]["sentence"] == (
        "1.9 s of 2.4 s went to waiting for cache memory, held by 14 background requests."
        " Batching is the cause: it accounts for 79% of the time."
    )
    rows = [(row["cause"], row["start_ms"], row["ms"]) for row in answer["waterfall"]]
    assert rows == [("cache", 0, 1900), ("own_prompt", 1900, 100), ("own_reply", 2000, 400)]


def test_batching_cannot_hide_in_many_small_parts():
    causes = {"own_reply": 35, "window": 20, "places": 25, "prompts": 20}
    verdict = explain_one(record(causes=causes))["verdict"]
    assert (verdict["cause"], verdict["batching_share"]) == ("places", 0.65)


def test_a_cause_from_a_later_release_is_shown_by_name():
    assert explain_one(record(causes={"swap": 5}))["verdict"]["cause"] == "swap"


@pytest.mark.parametrize(
    ("slower", "cause"),
    [
        ({"causes": {"own_reply": 100, "places": 300}}, "places"),
        ({"causes": {"own_reply": 400}, "completion_tokens": 401}, "own_reply"),
        ({"causes": {"own_reply": 400}, "mean_depth": 4}, "depth"),
        ({"causes": {"own_reply": 400}}, "machine"),
    ],
)
def test_what_differed(slower, cause):
    fast, slow = record("a", mean_depth=1, causes={"own_reply": 100}), {"mean_depth": 1} | slower
    for pair in ((fast, record("b", **slow)), (record("b", **slow), fast)):
        answer = explain_two(*pair)
        assert (answer["verdict"]["cause"], answer["verdict"]["share"]) == (cause, 1)
        assert answer["verdict"]["sentence"].startswith("b took 300 ms longer.")
        changes = sum(row["difference_ms"] for row in answer["causes"])
        assert changes == pytest.approx(pair[1].total_ms - pair[0].total_ms)


def test_twice_as_long_and_twice_as_deep_share_the_difference():
    fast = record(mean_depth=2, causes={"own_reply": 100})
    slow = record(mean_depth=4, causes={"own_reply": 400}, completion_tokens=201)
    rows = {row["cause"]: row["difference_ms"] for row in explain_two(fast, slow)["causes"]}
    assert rows == {"own_reply": 150, "depth": 150}


@pytest.mark.parametrize(("stretch", "blamed"), [(3000, 0), (30_000, 14_850)])
def test_a_longer_answer_among_the_same_neighbours_is_not_their_fault(stretch, blamed):
    short = record(causes={"own_reply": 100, "neighbours": 300})
    long = record(causes={"own_reply": 1000, "neighbours": stretch}, completion_tokens=1001)
    rows = {row["cause"]: row["difference_ms"] for row in explain_two(short, long)["causes"]}
    assert rows == {"neighbours": blamed, "own_reply": long.total_ms - 400 - blamed}


def test_it_says_when_batching_slowed_both_alike():
    short = record(causes={"own_reply": 100, "neighbours": 300})
    long = record(causes={"own_reply": 200, "neighbours": 600}, completion_tokens=201)
    assert explain_two(short, long)["verdict"]["sentence"].endswith(
        "Batching is not the cause: it accounts for 0% of the difference, though for 75% of the"
        " time."
    )


@pytest.mark.parametrize(
    ("batch", "drafts", "cause", "batching"),
    [
        (8, Drafts(0, 0), "no_drafts", True),
        (1, Drafts(0, 0), "wrong_drafts", False),
        (8, Drafts(300, 5), "wrong_drafts", False),
        (8, Drafts(120, 100), "machine", False),
    ],
)
def test_a_request_that_gained_less_by_speculation(batch, drafts, cause, batching):
    def speculating(ms, batch, drafts):
        timings = Timings(mean_depth=4, batch_size=BatchSize(mean=batch), drafts=drafts)
        return record(causes={"own_reply": ms}, timings=timings)

    pair = speculating(100, 1, Drafts(120, 100)), speculating(250, batch, drafts)
    verdict = explain_two(*pair)["verdict"]
    assert (verdict["cause"], verdict["share"], verdict["batching"]) == (cause, 1, batching)


def test_two_that_have_no_difference_to_explain():
    assert "about as long" in explain_two(record(), record())["verdict"]["sentence"]
    refused = record("b", status="refused", timings=None, error="full")
    assert explain_two(record(), refused)["verdict"]["sentence"].startswith("b never ran.")


def test_the_tail_is_explained_by_what_it_has_over_the_rest():
    usual = [record(causes={"own_reply": 1000}) for _ in range(18)]
    slow = [record(id, causes={"own_reply": 1000, "prompts": 300, "window": 100}) for id in "xy"]
    refused = record(status="refused", timings=None)
    [summary] = explain_many([*usual, *slow, refused], 0, 0)["workloads"]
    shares = {row["cause"]: row["share"] for row in summary["tail"]}
    assert shares == {"window": 0.25, "prompts": 0.75, "own_reply": 0}
    assert summary["groups"] == {
        "outside": 0,
        "window": 0.25,
        "queue": 0,
        "own length": 0,
        "neighbours' prompts": 0.75,
        "neighbours' replies": 0,
        "preemption": 0,
        "depth": 0,
    }
    assert summary["statuses"] == {"ok": 20, "refused": 1}
    assert summary["total_ms"] == {"p50": 1000, "p90": 1000, "p99": 1400}
    assert summary["slowest"][:2] == ["x", "y"]


def test_a_tail_that_is_deeper():
    usual = [record(mean_depth=2, causes={"own_reply": 100}) for _ in range(9)]
    [summary] = explain_many([*usual, record(causes={"own_reply": 200})], 0, 0)["workloads"]
    assert summary["verdict"]["cause"] == "depth"
    assert "Batching is not the cause" in summary["verdict"]["sentence"]


def test_with_no_tail_to_speak_of_the_whole_time_is_explained():
    alike = [record(causes={"window": 500, "own_reply": 10 + n}) for n in range(10)]
    [summary] = explain_many(alike, 0, 0)["workloads"]
    assert summary["verdict"]["cause"] == "window"


def test_times_as_they_are_typed():
    for text in ("2026-03-01T14:30Z", "2026-03-01 15:30:00+01:00", " 1772375400 "):
        assert parse_moment("since", text) == 1772375400
    for text in ("90m", "1.5h", "90 minutes ago"):
        assert time.time() - parse_moment("since", text) == pytest.approx(5400, abs=60)
    morning = datetime.fromtimestamp(parse_moment("since", "Yesterday 9:05"))
    assert (morning.hour, morning.minute, (datetime.now().date() - morning.date()).days) == (
        9,
        5,
        1,
    )


@pytest.mark.parametrize("text", ["01/02/2026", "15", "25:00", "nan", " ", "2026-13-01", "1e9"])
def test_a_time_that_is_unclear_is_refused(text):
    with pytest.raises(RequestError, match="since takes a time such as"):
        parse_moment("since", text)
