import json

import pytest

from depthbatch.bench.datasets import read_dataset
from depthbatch.bench.settings import BenchError
from tests.bench.helpers import requests_of


def line(time, workload="interactive", status="ok", tokens=(10, 5), **more):
    record = {"format": "depthbatch-request", "version": 1, "id": "x", "time": 1.8e9 + time}
    counts = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "max_tokens": 8000}
    return json.dumps(record | {"workload": workload, "status": status} | counts | more) + "\n"


@pytest.fixture
def state(tmp_path):
    """Records are written as requests end, so not in order of arrival."""
    (tmp_path / "requests").mkdir()
    (tmp_path / "requests/00000001.jsonl").write_text(
        line(2, prompt="logged text is not replayed") + line(1, "", "refused", (0, 0))
    )
    (tmp_path / "requests/00000002.jsonl").write_text(
        line(0, "background", tokens=(300, 40))
        + line(3, status="refused", tokens=(7, 0), http_status=429)
        + line(4, status="refused", tokens=(99999, 0), http_status=400)
        + line(5, tokens=(6, 18), prompts=1, choices=2)
        + line(6)[:70]
    )
    return tmp_path


def shapes(**settings):
    requests = requests_of(**settings)
    return [(r.due, r.body["workload"], len(r.prompt), r.output_tokens) for r in requests]


@pytest.mark.parametrize("folder", [".", "requests"])
def test_a_state_folder_is_replayed_with_its_times_and_workloads(state, folder):
    assert shapes(dataset=state / folder) == [
        (0, "background", 300, 40),
        (2, "interactive", 10, 5),
        (3, "interactive", 7, 9),  # it was refused, and asks for the median
        (5, "interactive", 6, 9),
        (5, "interactive", 6, 9),
    ]
    notes = " ".join(read_dataset(state, 100).notes)
    assert "1 lines that are torn" in notes
    assert "2 requests that were invalid" in notes


def test_one_file_is_too_and_a_streams_workload_wins(state):
    path = state / "requests/00000001.jsonl"
    assert shapes(dataset=path) == [(0, "interactive", 10, 5)]
    assert shapes(dataset=path, workload="night") == [(0, "night", 10, 5)]
    assert shapes(dataset=state, requests=1) == [(0, "background", 300, 40)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (line(0, version=2), "1.jsonl: line 1: is version 2"),
        (line(0) + line(0, tokens=(-1, 1)), "line 2: prompt_tokens is -1"),
        (line(0, tokens=(10**9, 1)), "the most allowed is 2,000,000"),
        (line(float("nan")), "time is nan"),
        ("", "holds no requests"),
        (None, "no request log"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "1.jsonl").write_text(content)
    with pytest.raises(BenchError, match=message):
        read_dataset(tmp_path, 100)
