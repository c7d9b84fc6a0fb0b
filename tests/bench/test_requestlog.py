import numpy as np
import pytest

from depthbatch.bench.datasets import read_dataset
from depthbatch.bench.settings import BenchError
from depthbatch.observe.record import Record
from tests.bench.helpers import requests_of


def line(time, workload="interactive", status="ok", tokens=(10, 5), **more):
    counts = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "max_tokens": 8000}
    head = {"id": "x", "time": 1.8e9 + time, "workload": workload, "status": status, "total_ms": 1}
    return Record(**head, **counts, **more).to_line().decode()


@pytest.fixture
def state(tmp_path):
    """Records are written as requests end, so not in order of arrival."""
    (tmp_path / "requests").mkdir()
    (tmp_path / "requests/00000001.jsonl").write_text(line(2) + line(1, "", "refused", (0, 0)))
    (tmp_path / "requests/00000002.jsonl").write_text(
        line(0, "background", tokens=(300, 40))
        + line(3, status="refused", tokens=(7, 0), http_status=429)
        + line(4, status="refused", tokens=(99999, 0), http_status=400)
        + line(5, tokens=(6, 18), prompts=1, choices=2)
        + line(6)[:70]
        + "\n"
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
        (3, "interactive", 7, 5),  # it was refused, and asks for the median
        (5, "interactive", 6, 9),
        (5, "interactive", 6, 9),
    ]
    notes = " ".join(read_dataset(state, 100).notes)
    assert "1 lines that are damaged" in notes
    assert "2 requests that were invalid" in notes


def test_one_file_is_too_and_a_streams_workload_wins(state):
    path = state / "requests/00000001.jsonl"
    assert shapes(dataset=path) == [(0, "interactive", 10, 5)]
    assert shapes(dataset=path, workload="night") == [(0, "night", 10, 5)]
    assert shapes(dataset=state, requests=1) == [(0, "background", 300, 40)]


def test_a_servers_saved_output_is_too(tmp_path):
    (tmp_path / "out.txt").write_text("Ready\n" * 50 + line(0) + "Stopping\n" + line(2), "utf-16")
    assert [due for due, *_ in shapes(dataset=tmp_path / "out.txt")] == [0, 2]


def test_prompts_share_what_the_cache_had_and_choices_share_their_prompt(tmp_path):
    lines = [line(n, tokens=(100, 5), cached_tokens=c) for n, c in enumerate((64, 32, 0))]
    lines.append(line(3, tokens=(1200, 8), prompts=2, choices=4))
    (tmp_path / "log").write_text("".join(lines))
    first, second, third, *choices = (r.prompt for r in requests_of(dataset=tmp_path / "log"))
    assert (np.argmax(first != second), np.argmax(first != third)) == (32, 0)
    assert [np.array_equal(choices[0], other) for other in choices] == [True, True, False, False]
    assert np.array_equal(*choices[2:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (line(0, version=2), "1 lines that are damaged, or no records of this version"),
        (line(0, tokens=(-1, 1)) + line(float("nan")), "2 lines that are damaged"),
        (line(0, tokens=(10**9, 1)), "1 requests that were invalid"),
        (None, "no request log"),
    ],
)
def test_a_log_with_nothing_to_replay_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "00000001.jsonl").write_text(content)
    with pytest.raises(BenchError, match=message):
        read_dataset(tmp_path, 100)
