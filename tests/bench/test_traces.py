"""Traces and chats in the shapes that other tools publish."""

import itertools
import json
from pathlib import Path

import pytest

from tests.bench.helpers import requests_of

TRACES = Path(__file__).parent / "traces"
QWEN = [json.loads(line) for line in (TRACES / "seconds-trace.jsonl").read_text().splitlines()]
CHATS = (TRACES / "chats-with-tool-roles.json").read_text()


@pytest.fixture
def requests(tmp_path):
    def requests(content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "data").write_text(text)
        return requests_of(dataset=tmp_path / "data")

    return requests


def shared_tokens(first, second):
    same = (ours == theirs for ours, theirs in zip(first.prompt, second.prompt, strict=False))
    return sum(itertools.takewhile(bool, same))


def without_chat_ids(**more):
    return [{k: v for k, v in row.items() if "chat_id" not in k} | more for row in QWEN]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("seconds-trace.jsonl", "3 requests; the trace's times at 1× speed, 0.333 a second; Qwen"),
        ("prefill-decode.csv", "3 requests; the trace's times at 1× speed, 0.5 a second"),
        ("chats-with-tool-roles.json", "3 requests"),
    ],
)
def test_a_dry_run_reads_them(bench, name, said):
    assert said in bench("--dry-run --dataset", TRACES / name).stdout


@pytest.mark.parametrize("as_table", [False, True])
def test_qwens_traces_have_seconds_and_blocks_of_16(requests, as_table):
    table = [",".join(QWEN[0]), *(",".join(f'"{cell}"' for cell in row.values()) for row in QWEN)]
    first, second, third = found = requests("\n".join(table) if as_table else QWEN)
    assert [request.due for request in found] == pytest.approx([0, 2.5, 6])
    assert (shared_tokens(first, second), shared_tokens(first, third)) == (16, 64)


def test_mooncakes_have_milliseconds_and_blocks_of_512_unless_they_say(requests, bench, tmp_path):
    first, second, _ = requests(without_chat_ids())
    assert (second.due, shared_tokens(first, second)) == (pytest.approx(0.0025), 48)
    assert "add a block_size column" in bench("--dry-run --dataset", tmp_path / "data").stdout
    assert shared_tokens(*requests(without_chat_ids(block_size=16))[:2]) == 16


@pytest.mark.parametrize(
    ("header", "per_second"),
    [
        ("arrived_at,num_prefill_tokens,num_decode_tokens", 1),
        ("arrival_timestamp,prompt_size,token_size", 1),
        ("arrival_time_ns,input_toks,output_toks", 1e9),
        ("Arrival (ms),ISL,OSL", 1e3),
        ("timestamp_s,input_length,output_length", 1),
    ],
)
def test_columns_have_many_names(requests, header, per_second):
    rows = [(0, 40, 5), (1.5, 72, 3), (4, 20, 8)]
    found = requests("\n".join([header, *(f"{t * per_second},{i},{o}" for t, i, o in rows)]))
    assert [(round(r.due, 6), len(r.prompt), r.output_tokens) for r in found] == rows


@pytest.mark.parametrize(
    ("call", "answer"),
    [("function_call", "observation"), ("tool_call", "tool_response"), ("gpt", "ipython")],
)
def test_calls_and_their_results_stay_in_a_chats_history(requests, call, answer):
    found = requests(CHATS.replace("function_call", call).replace("observation", answer))
    assert [len(request.prompt) for request in found] == [1, 5, 1]
    roles = [message["role"] for message in found[1].prompt]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert "14:10" in found[1].prompt[2]["content"]


def test_a_system_prompt_an_older_call_and_a_result_as_an_object_are_kept(requests):
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": ""}}
    user = {"role": "user", "content": "Hi"}
    turns = [user, call, {"role": "function", "content": {"a": 1}}, user]
    last = requests([{"system": "Be brief.", "messages": turns}])[-1]
    system, result = (
        {"role": "system", "content": "Be brief."},
        {"role": "tool", "content": '{"a": 1}'},
    )
    assert last.prompt == [system, user, call, result, user]
