import itertools
import json
import re

import pytest

from depthbatch.bench.datasets import read_dataset
from depthbatch.bench.samples import Sample
from depthbatch.bench.settings import BenchError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-15 23:59:59.5000000,300,40
2024-03-16 00:00:01.0000000,1200,7
"""
TRACE = [Sample(None, 300, 40, 0.0), Sample(None, 1200, 7, 1.5)]
MOONCAKE = """{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 3500, "input_length": 700, "output_length": 6, "hash_ids": [0, 2]}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", most=100):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(path, most)

    return read


def dated(first, second):
    return AZURE.replace("2024-03-15", first).replace("2024-03-16", second)


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.encode("utf-8-sig"),
        AZURE.encode("utf-16"),
        AZURE.encode("utf-16-be"),
        AZURE.encode("utf-32"),
        AZURE.replace("\n", "\r\n"),
        AZURE.replace("\n", "\r"),
        AZURE.replace(",", ";"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", ", "),
        AZURE.replace("\n", ",\n\n,,,\n"),
        AZURE.lower(),
        AZURE.replace("Tokens", " tokens "),
        AZURE.replace("1200", '"1,200"'),
        AZURE.replace("1200", "1.2e3"),
        "Monday's traffic\n\n" + AZURE,
        "sep=;\n" + AZURE.replace(",", ";"),
        f"```csv\n{AZURE}```\n",
        "\n".join(AZURE.splitlines()[i] for i in (0, 2, 1)),
        dated("15/03/2024", "16/03/2024"),
        dated("3/15/2024", "3/16/2024"),
        dated("31.01.2024", "01.02.2024"),
        dated("2024/01/31", "2024/02/01"),
        dated("15 Mar 2024", "16 Mar 2024"),
    ],
    ids=itertools.count(),
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    dataset = read(content)
    assert (dataset.kind, dataset.samples) == ("Azure trace", TRACE)


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        MOONCAKE.replace("\n", "\r\n\r\n").encode("utf-16"),
        "Traffic of one hour\n" + MOONCAKE,
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=1),
    ],
    ids=itertools.count(),
)
def test_mooncake_has_milliseconds_and_blocks(read, content):
    assert read(content).samples == [
        Sample(None, 600, 5, 0.0, (0, 1)),
        Sample(None, 700, 6, 2.5, (0, 2)),
    ]


def test_a_conversation_gives_a_request_for_each_turn(read):
    turns = [("human", "Hi"), ("gpt", "x" * 40), ("Human", "More?"), ("gpt", "y" * 9)]
    content = json.dumps([{"conversations": [{"from": f, "value": v} for f, v in turns]}])
    first, second = read(content).samples
    assert (first.prompt, first.output_tokens) == ([{"role": "user", "content": "Hi"}], 10)
    assert [message["role"] for message in second.prompt] == ["user", "assistant", "user"]
    assert second.output_tokens == 3


def test_a_batch_line_keeps_its_own_fields(read):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "m", "messages": messages, "max_completion_tokens": 9, "top_p": 0.5}
    dataset = read(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    assert dataset.samples == [Sample(messages, output_tokens=9, body={"top_p": 0.5})]


@pytest.mark.parametrize(
    "content",
    [
        "Où, donc?\n\n[INST] Go\n",
        "Où, donc?\n[INST] Go\n".encode("cp1252"),
        "prompt\nOù, donc?\n[INST] Go\n",
        'id,Question\n1,"Où, donc?"\n2,[INST] Go\n',
        "prompt;\nOù, donc?;\n[INST] Go;\n",
        '{"text": "Où, donc?"}\n{"turns": ["[INST] Go", "And then?"]}',
        '["Où, donc?", "[INST] Go"]',
    ],
    ids=itertools.count(),
)
def test_prompts(read, content):
    assert [sample.prompt for sample in read(content).samples] == ["Où, donc?", "[INST] Go"]


def test_rows_without_tokens_are_left_out_and_said_to_be(read):
    dataset = read("Timestamp,Request tokens,Response tokens\n5,10,0\n6,20,2\n8,30,3\n")
    assert dataset.samples == [Sample(None, 20, 2, 0.0), Sample(None, 30, 3, 2.0)]
    assert "left out" in dataset.notes.pop()


@pytest.mark.parametrize("zeros", ["", "000", "000000"])
def test_times_since_1970_may_be_in_any_unit(read, zeros):
    rows = "".join(f"{seconds}{zeros},1,1\n" for seconds in (1700000000, 1700000002))
    samples = read("timestamp,input_tokens,output_tokens\n" + rows).samples
    assert [sample.offset for sample in samples] == pytest.approx([0, 2])


def test_reading_stops_when_it_has_enough(read):
    assert len(read(MOONCAKE + "{broken", most=2).samples) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", "", "is empty"),
        ("a", AZURE.splitlines()[0], "holds no requests"),
        ("a", "Title\n\n" + AZURE.replace("1200", "n/a"), "line 5: ContextTokens is 'n/a'"),
        ("a", AZURE.replace("1200", "-3"), "line 3: ContextTokens is '-3'"),
        ("a", AZURE.replace("1200", "1.200"), "line 3: ContextTokens is '1.200', which is ambig"),
        ("a", AZURE.replace("1200", "9e9"), "the most allowed is 2,000,000"),
        ("a", AZURE.replace("1200", "1,200"), "line 3: has 4 cells under 3 column names"),
        ("a", AZURE + "Total,1500,47\n", "line 4: is a row of totals"),
        ("a", dated("01/02/2024", "02/02/2024"), "may be day or month first"),
        ("a", dated("2024-03-15", "soon"), "line 3: the timestamp 'soon"),
        ("a", "time,input_tokens,output_tokens\n15:46.7,1,1", "line 2: the timestamp '15:46.7'"),
        ("a", "time,input_tokens\n1,2\n", "line 2: a trace needs output_tokens"),
        ("a", 'prompt,id\nfine,1\n"open,2\nmore,3\n', "line 3: has a quote"),
        ("a", MOONCAKE + '\n{"timestamp": 4', "line 4: this record is not valid JSON"),
        ("a", MOONCAKE + "7", "line 3: expected an object"),
        ("a", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: the array is never closed"),
        ("a", '{"title": "a"}', "line 1: has no prompt, messages or input_tokens, only: title"),
        ("a", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "line 1: is not a completion"),
        ("a", '{"messages": [{"role": "cat", "content": ""}]}', "message 1 is from 'cat'"),
        ("a", "One\nПривет".encode("cp1251"), "line 2: is neither UTF-8 nor UTF-16"),
        ("a", b"PK\x03\x04", "is a spreadsheet"),
        ("a", "1,2,3\n4,5,6\n", "no header names a column"),
        ("a.csv", "colour,size\nred,3\n", "no header names a column"),
        ("a.jsonl", "hello\n", "line 1: this record is not valid JSON"),
    ],
)
def test_an_error_names_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(BenchError, match=re.escape(message)):
        read(content, name)
