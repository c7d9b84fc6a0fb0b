from array import array

import pytest

from depthbatch.bench.figures import distribution, steady_decode, summarise
from depthbatch.bench.schedule import Record


def record(scheduled, arrivals, status="ok", **more):
    ended = arrivals[-1] if arrivals else scheduled + 0.5
    more = {"sent": scheduled, "input_tokens": 10, "ended": ended, **more}
    return Record("s", scheduled, arrivals=array("d", arrivals), status=status, **more)


def test_percentiles_are_nearest_rank():
    spread = distribution(range(200, 0, -1))
    assert [spread[name] for name in ("p50", "p90", "p99", "max")] == [100, 180, 198, 200]
    assert distribution([]) is None


@pytest.mark.parametrize(
    ("count", "too_few"),
    [(1, ["p50", "p90", "p99"]), (9, ["p90", "p99"]), (10, ["p99"]), (99, ["p99"]), (100, [])],
)
def test_too_few_samples_are_marked(count, too_few):
    assert distribution(range(count))["too_few"] == too_few


def test_figures_of_a_run_worked_by_hand():
    records = [
        record(0, [1, 1.5, 2], timings={"queue_ms": 7, "batch_size": {"mean": 3}}),
        record(1, [3.5, 4], sent=3, output_tokens=5),  # sent late; its chunks hold several tokens
        record(2, [], "refused", error="HTTP 429"),
        record(2, [2.1, 2.2], "failed", error="stream"),
    ]
    figures = summarise([records], {"s": {"ttft": 2000}}, None, price_per_hour=3.6)
    assert figures["requests"] == {"sent": 4, "ok": 2, "refused": 1, "failed": 1, "cancelled": 0}
    assert figures["errors"] == {"HTTP 429": 1, "stream": 1}
    rates = [figures[f"{name}_per_s"] for name in ("requests", "input_tokens", "output_tokens")]
    assert rates == [0.5, 5, 2]
    spans = {
        k: (figures[f"{k}_ms"]["p50"], figures[f"{k}_ms"]["max"]) for k in ("ttft", "tpot", "e2e")
    }
    assert spans == {"ttft": (1000, 2500), "tpot": (125, 500), "e2e": (2000, 3000)}
    assert (figures["gap_ms"]["count"], figures["send_lag_ms"]["max"]) == (3, 2000)
    assert figures["goodput"] == {
        "share": 0.25,
        "requests_per_s": 0.25,
        "output_tokens_per_s": 0.75,
    }
    assert figures["cost_per_million"] == pytest.approx(
        {"output_tokens": 500, "all_tokens": 1000 / 7}
    )
    assert (figures["queue_ms"]["max"], figures["batch_size"]["max"]) == (7, 3)


def test_one_stall_breaks_a_gap_target_but_not_the_mean():
    runs = [[record(0, [0.1, 0.11, 0.41, 0.42])]]
    assert summarise(runs, {"s": {"tpot": 200}}, None, None)["goodput"]["share"] == 1
    assert summarise(runs, {"s": {"gap": 200}}, None, None)["goodput"]["share"] == 0


def test_a_cancelled_request_counts_only_if_it_was_already_late():
    runs = [[record(0, [0.1]), record(0, [], "cancelled", ended=9), record(8.9, [], "cancelled")]]
    assert summarise(runs, {"s": {"ttft": 1000}}, None, None)["goodput"]["share"] == 0.5


def test_steady_decode_leaves_out_prompts_and_the_tail():
    # The first crawls while the second's prompt is read, and speeds up once that has ended.
    first = record(0, [1, 4, 5, 6, 7, 7.1, 7.2])
    second = record(0, [4, 5, 6, 7])
    assert steady_decode([first, second], 2) == pytest.approx((6, 3))
    # A closed loop: the third replaces the second, and nothing counts until its first token.
    first, third = record(0, [1, 4, 5, 6, 7, 10, 11, 12]), record(7, [10, 11, 12])
    assert steady_decode([first, second, third], 2) == pytest.approx((10, 5))
    assert steady_decode([record(0, [1, 2]), record(0, [3, 4])], 2) == (0, 0)


def test_steady_decode_does_not_depend_on_the_order_within_a_step():
    records = [record(0, [step + place * 1e-6 for step in range(3)]) for place in range(8)]
    tokens, seconds = steady_decode(records, 8)
    assert tokens / seconds == pytest.approx(8)
