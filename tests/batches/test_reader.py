import codecs
import gzip
import io
import itertools
import json
import random
import sqlite3

import pytest

from depthbatch.server.batches import reader
from depthbatch.server.batches.backlog import MAX_PROBLEMS, TABLES, Backlog
from tests.batches.support import CHAT, COMPLETIONS, jsonl, numbered, request

ALPHABET = 'ab {}[]",:\\\n\r\t\0é語😀\u2028\x85\ufeff\x1c'
ENCODINGS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
    ("utf-32-le", codecs.BOM_UTF32_LE),
]
BAD_LINES = {
    "[1]": "invalid_json_line",
    "null": "invalid_json_line",
    '{"custom_id": "a", ': "invalid_json_line",
    "{} {}": "invalid_json_line",
    "[" * 5000: "invalid_json_line",
    "9" * 5000: "invalid_json_line",
    json.dumps(request("a", prompt=json.loads("[" * 101 + "]" * 101))): "invalid_json_line",
    "{}": "missing_required_parameter",
    json.dumps(request(7)): "invalid_custom_id",
    json.dumps(request("")): "invalid_custom_id",
    json.dumps(request("x" * 1025)): "invalid_custom_id",
    json.dumps(request("a") | {"method": "GET"}): "invalid_method",
    json.dumps(request("a", url="/v1/moderations")): "invalid_url",
    json.dumps(request("a", url=[])): "invalid_url",
    json.dumps(request("a") | {"body": "Hi"}): "invalid_body",
}


def load(data, limit=None):
    """The requests in the order in which they would run, and the problems."""
    db = sqlite3.connect(":memory:")
    db.executescript(TABLES)
    backlog, problems = Backlog(db, 1), []
    list(backlog.fill(reader.read_lines(io.BufferedReader(io.BytesIO(data))), problems, limit))
    orders, last = [], None
    while tickets := backlog.tickets(last):
        orders += [backlog.order(ticket.number) for ticket in tickets]
        last = tickets[-1]
    return orders, problems


def text(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randrange(12)))


def value(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 4:
        return [value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 5:
        return {text(rng): value(rng, depth + 1) for _ in range(rng.randrange(4))}
    return [text(rng), rng.randrange(-(10**20), 10**20), rng.random(), None][kind]


def random_file(rng):
    """Its bytes, its requests by line number, and the code of each bad line."""
    lines, good, bad = [], {}, {}
    for number in range(1, rng.randrange(2, 30)):
        kind = rng.random()
        if kind < 0.1 and good:
            lines.append(rng.choice(["", " ", "\t"]))
        elif kind < 0.2:
            line, bad[number] = rng.choice(list(BAD_LINES.items()))
            lines.append(line)
        elif kind < 0.25 and good:
            lines.append(json.dumps(request(rng.choice(list(good.values()))["custom_id"])))
            bad[number] = "duplicate_custom_id"
        else:
            body = {
                name: value(rng) for name in rng.sample(["prompt", "messages", "n", "model"], 2)
            }
            good[number] = request(f"{number}{text(rng)}", rng.choice([CHAT, COMPLETIONS]), **body)
            lines.append(json.dumps(good[number], ensure_ascii=rng.random() < 0.5))
    end = rng.choice(["\n", "\r\n", "\r"])
    encoding, mark = rng.choice(ENCODINGS)
    return mark + (end.join(lines) + rng.choice(["", end])).encode(encoding), good, bad


def test_any_file_gives_back_its_requests_and_names_its_bad_lines():
    for seed in range(200):
        data, good, bad = random_file(random.Random(seed))
        orders, problems = load(data)
        read = {o.number: request(o.custom_id, o.url, **json.loads(o.body)) for o in orders}
        assert (read, len(orders)) == (good, len(good)), seed
        assert {problem.line: problem.code for problem in problems} == bad, seed


def test_damage_to_one_line_never_crashes_or_changes_another():
    requests = numbered(5)
    for seed in range(300):
        rng = random.Random(seed)
        lines = [bytearray(line) for line in jsonl(requests).splitlines()]
        victim = rng.randrange(1, 5)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(lines[victim]))
            noise = rng.randbytes(rng.randrange(3)).translate(None, b"\r\n")
            lines[victim][at : at + rng.randrange(3)] = noise
        orders, problems = load(b"\n".join(lines))
        numbers = [order.number for order in orders] + [problem.line for problem in problems]
        assert sorted(numbers) == [1, 2, 3, 4, 5], seed
        for order in orders:
            assert json.loads(order.body) == json.loads(lines[order.number - 1])["body"], seed
        assert all(problem.line == victim + 1 for problem in problems), seed


@pytest.mark.parametrize(
    ("data", "code", "line"),
    [
        (b"", "empty_file", None),
        (b"\n\n", "empty_file", None),
        (b"\n" * 2000, "invalid_file_format", 1001),
        (gzip.compress(jsonl(numbered(1))), "invalid_file_format", None),
        (jsonl(numbered(1)) + '{"custom_id": "é"}'.encode("cp1252"), "invalid_encoding", 2),
        (codecs.BOM_UTF16_LE + b"\0\xd8a\0", "invalid_encoding", None),
        (jsonl(numbered(4)), "too_many_tasks", None),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_a_file_that_cannot_be_read_says_why(data, code, line):
    assert [(problem.code, problem.line) for problem in load(data, limit=3)[1]] == [(code, line)]


def test_the_limits_themselves_are_allowed(monkeypatch):
    data = jsonl(numbered(3))
    monkeypatch.setattr(reader, "MAX_LINE_CHARACTERS", data.index(b"\n"))
    assert load(data, limit=3)[1] == []
    [problem] = load(data + b" " + jsonl([request("n3", prompt="def f3(x):")]))[1]
    assert (problem.code, problem.line) == ("line_too_long", 4)


def test_reading_stops_at_a_hundred_problems():
    assert len(load(b"x\n" * 5000)[1]) == MAX_PROBLEMS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark(encoding):
    [order], problems = load(json.dumps(request("語"), ensure_ascii=False).encode(encoding))
    assert (order.custom_id, problems) == ("語", [])


def test_joined_files_and_half_a_surrogate_pair():
    data = codecs.BOM_UTF8 + jsonl([request("\ud800")]) + codecs.BOM_UTF8 + jsonl([request("b")])
    orders, problems = load(data)
    assert ({order.custom_id for order in orders}, problems) == ({"\ud800", "b"}, [])


def test_lines_that_begin_alike_run_together_at_every_level():
    requests = []
    for question, document, system in itertools.product(range(4), range(5), range(3)):
        rules = {"role": "system", "content": "Be brief. " * 500 + f"Rule {system}. " * 30}
        if question % 2:
            rules = dict(reversed(rules.items()))
        ask = {"role": "user", "content": f"Text {document}. " * 30 + f"Question {question}?"}
        fields = {"seed": question, "messages": [rules, ask]}
        requests.append(request(f"{system}{document}{question}", CHAT, **fields))
    order = [order.custom_id for order in load(jsonl(requests))[0]]
    assert len(order) == 60
    assert len(list(itertools.groupby(order, lambda id: id[0]))) == 3
    assert len(list(itertools.groupby(order, lambda id: id[:2]))) == 15
