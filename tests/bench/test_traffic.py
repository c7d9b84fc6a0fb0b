import re

import numpy as np
import pytest

from depthbatch.bench.prompts import FIRST_ID, WORDS, as_text
from depthbatch.bench.scenario import Stream, make_streams
from depthbatch.bench.settings import BenchError
from depthbatch.bench.traffic import Traffic
from tests.bench.helpers import requests_of


def times(**settings):
    return [request.due for request in requests_of(**settings)]


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    rows = [(0, 1100, [0, 1, 2]), (1000, 1300, [0, 1, 3]), (4000, 600, [0, 4])]
    line = '{{"timestamp": {}, "input_length": {}, "output_length": 50, "hash_ids": {}}}\n'
    path.write_text("".join(line.format(*row) for row in rows))
    return path


@pytest.mark.parametrize(("arrival", "variation"), [(None, 1), ("gamma:3", 3), ("gamma:0", 0)])
def test_arrivals_have_their_rate_and_variation(arrival, variation):
    gaps = np.diff(times(rate=50, arrival=arrival, requests=5000, input_tokens="1"))
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.01)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.1, abs=0.001)


def test_bursts():
    assert times(burst=3) == [0, 0, 0]
    assert times(burst=2, rate=4, requests=5, start=1) == [1, 1, 1.5, 1.5, 2]


def test_a_duration_sets_the_count():
    due = times(rate=10, duration=3)
    assert len(due) == 30
    assert max(due) < 3


def test_a_trace_keeps_its_times_unless_told_otherwise(trace):
    assert times(dataset=trace) == [0, 1, 4]
    assert times(dataset=trace, speedup=2) == [0, 0.5, 2]
    assert times(dataset=trace, rate=2) == [0, 0.25, 1]
    assert times(dataset=trace, duration=2) == [0, 1]
    assert times(dataset=trace, requests=5) == [0, 1, 4, 6, 7]
    assert times(dataset=trace, arrival="gamma:0", rate=1) == pytest.approx([0, 1, 2], abs=1e-4)
    assert times(dataset=trace, concurrency=2) == [None] * 3


@pytest.mark.parametrize("scale", [1, 0.25, 0.1])
def test_a_trace_shares_exactly_its_prefixes(trace, scale):
    a, b, c, a_again = (
        r.prompt for r in requests_of(dataset=trace, length_scale=scale, requests=4)
    )

    def shared(one, other):
        return np.argmax(one[: len(other)] != other[: len(one)])

    assert [len(a), len(b), len(c)] == [round(n * scale) for n in (1100, 1300, 600)]
    assert (shared(a, b), shared(a, c)) == (round(1024 * scale), round(512 * scale))
    assert shared(a, a_again) == 0


def test_drawn_lengths():
    settings = {"input_tokens": "p50=100,p99=2000", "output_tokens": "3-5", "requests": 8000}
    requests = requests_of(**settings)
    lengths = [len(request.prompt) for request in requests]
    assert np.percentile(lengths, [50, 99]) == pytest.approx([100, 2000], rel=0.15)
    assert max(lengths) <= 8000
    assert {request.output_tokens for request in requests} == {3, 4, 5}


def test_the_salt_changes_the_words_alone():
    one, same, other = (requests_of(salt, input_tokens="20-40", requests=5) for salt in (1, 1, 2))
    assert [(r.due, len(r.prompt)) for r in one] == [(r.due, len(r.prompt)) for r in other]
    assert [bytes(r.prompt) for r in one] == [bytes(r.prompt) for r in same]
    assert len({bytes(r.prompt[:8]) for r in one + other}) == 10
    assert len(as_text(one[0].prompt).split()) == len(one[0].prompt)
    assert FIRST_ID + len(WORDS) <= 256


def test_real_prompts_are_scaled_and_the_notes_say_so(tmp_path):
    (path := tmp_path / "prompts").write_text('{"prompt": "abcdefgh", "max_tokens": 10}')
    traffic = Traffic(Stream(dataset=path, length_scale=0.5), 0)
    [request] = traffic.requests(0, {})
    assert (request.prompt, request.output_tokens) == ("abcd", 5)
    assert traffic.notes() == ["Stream main: input and output lengths are scaled by 0.5."]


def test_a_streams_fields_win_over_a_targets():
    stream = Stream(requests=1, workload="chat", body={"depth": 2})
    [request] = Traffic(stream, 0).requests(0, {"depth": 3, "seed": 1, "ignore_eos": None})
    assert request.body == {"temperature": 0, "depth": 2, "seed": 1, "workload": "chat"}


def test_flags_fill_what_a_scenario_leaves_open(tmp_path):
    (path := tmp_path / "mix.toml").write_text(
        "[streams.chat]\ndataset = 'chat.txt'\nspeedup = 3\n"
        "[streams.bulk]\nconcurrency = 8\nuntil_others_end = true\ninput_tokens = 500\n",
        encoding="utf-16",
    )
    chat, bulk = make_streams(path, {"rate": "2", "requests": 5, "speedup": "2"})
    assert chat == Stream("chat", dataset=tmp_path / "chat.txt", rate=2, requests=5, speedup=6)
    assert (bulk.rate, bulk.requests, bulk.input_tokens) == (None, None, "500")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no [streams.NAME] table"),
        ("version = 2", "is version 2"),
        ("[streams.a\n", "line 1"),
        ("[stream.a]", "did you mean streams?"),
        ("[streams.a]\nrat = 1", "[streams.a] unknown setting 'rat': did you mean rate?"),
        ("[streams.a]\nrate = nan", "rate must be a number"),
        ("[streams.a]\nrate = 0", "rate must be from"),
        ("[streams.a]\nrequests = 1.5", "requests must be a whole number"),
        ("[streams.a]\nrate = 1\nconcurrency = 2", "takes no rate"),
        ("[streams.a]\nrate = 1e6\nduration = 1e6", "over 1,000,000 requests"),
        ("[streams.a]\nburst = 2\nduration = 9", "need a rate"),
        ("[streams.a]\nuntil_others_end = true", "would never end"),
        ("[streams.a]\nslo = 'ttft=5'", "with units"),
        ("[streams.a]\nslo = 'tftt=5s'", "did you mean ttft?"),
        ("[streams.a]\narrival = 'trace'", "no dataset with timestamps"),
        ("[streams.a]\ninput_tokens = '9-3'", "input_tokens is '9-3'"),
        ("[streams.a]\nsend_as = 'morse'", "one of ids, text, chat"),
        ("[streams.a]\nbody.stream = false", "body cannot set stream"),
        ("[streams.a]\nbody.when = 2024-01-01", "cannot be sent as JSON"),
    ],
)
def test_a_bad_scenario_is_refused_by_name(tmp_path, text, message):
    (path := tmp_path / "mix.toml").write_text(text)
    with pytest.raises(BenchError, match=re.escape(message)):
        [Traffic(stream, 0) for stream in make_streams(path, {})]


def test_a_high_rate_is_written_without_an_exponent():
    assert "Poisson, 1,230 a second" in Traffic(Stream(rate=1234), 0).describe()
