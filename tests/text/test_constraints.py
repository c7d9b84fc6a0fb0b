"""vLLM's structured outputs, and `allowed_tools`."""

import json

import pytest

from depthbatch.core.errors import RequestError
from depthbatch.frontend.constraints import read_constraint
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.tools import read_tools
from depthbatch.frontend.turn import TurnShape
from tests.text.test_grammar import F, G, admits, tools  # noqa: F401

OPENINGS = [
    (Thinking.OFF, ""),
    (Thinking.POSSIBLE, ""),
    (Thinking.POSSIBLE, "<think>\nIf a < b: {\n</think>\n\n"),
    (Thinking.BEGUN, "Hm.</think>"),
]
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SUMS = 'root ::= num ("+" num)*\nnum ::= [0-9]+ | "(" root ")"  # }'
# Its rules have the names of ours, and its gaps must not leak out of it.
LARK = 'start: answer TEXT\nanswer: "{" answer "}" | "x"\nTEXT: "!"\n%ignore " "'


@pytest.mark.parametrize(
    ("key", "value", "good", "bad"),
    [
        ("choice", ["no", "not", 'a"|.\n😀'], ["no", "not", 'a"|.\n😀'], ["", "n", "nono", "a"]),
        ("choice", list(map(str, range(5000))), ["0", "4999"], ["5000"]),
        ("regex", r"\d{2}/\w+", ["12/ab"], ["1/a", "12/", "12/a "]),
        ("regex", "^(a|b)*$", ["", "abba"], ["c"]),
        ("grammar", SUMS, ["1", "(1+2)+30"], ["", "1+", "(1"]),
        ("grammar", LARK, ["x!", "{ {x} }!"], ["{x!", "x?"]),
        ("json", FLAG, ['{"a": true}'], ["{}", '{"a": 1}']),
        ("json", json.dumps(FLAG), ['{"a": true}'], ["{}"]),
        ("json_object", True, ["{}", '{"b": 1}'], ["[]"]),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_each_kind_alone_and_after_reasoning(admits, key, value, good, bad):  # noqa: F811
    for fields in {"structured_outputs": {key: value}}, {f"guided_{key}": value}:
        for thinking, opening in OPENINGS:
            shape = TurnShape(thinking)
            assert [text for text in good + bad if admits(opening + text, fields, shape)] == good


def test_a_reply_is_calls_or_else_a_choice(admits):  # noqa: F811
    fields, shape = {"guided_choice": ["yes"]}, TurnShape(tools=tools())
    assert [admits(text, fields, shape) for text in ("yes", F, "Hi")] == [True, True, False]


@pytest.mark.parametrize(
    ("setting", "good"),
    [
        ({"disable_any_whitespace": False, "structural_tag": None, "disable_fallback": True}, "01"),
        ({"disable_any_whitespace": True}, "0"),
        ({"whitespace_pattern": " {0,2}"}, "012"),
    ],
)
def test_the_gaps_in_json_can_be_set(admits, setting, good):  # noqa: F811
    fields = {"structured_outputs": {"json_object": True, **setting}}
    admitted = [n for n in "0123" if admits("{" + " " * int(n) + "}", fields, TurnShape())]
    assert admitted == [*good]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "guided_choice and"),
        ({"structured_outputs": {"regex": "a"}, "guided_regex": "a"}, "guided_regex", "together"),
        (
            {"response_format": {"type": "json_object"}, "guided_json": {}},
            "guided_json",
            "give one",
        ),
        ({"structured_outputs": "json"}, "structured_outputs", "an object"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp", "not implemented"),
        ({"structural_tag": "{}"}, "structural_tag", "not implemented"),
        ({"guided_choice": []}, "guided_choice", "one or more strings"),
        ({"guided_choice": "ab"}, "guided_choice", "one or more strings"),
        ({"guided_choice": ["\ud83d"]}, "guided_choice", "surrogate"),
        ({"guided_json": "{"}, "guided_json", "JSON"),
        ({"guided_json": {"uniqueItems": True}}, "guided_json", "uniqueItems"),
        ({"guided_whitespace_pattern": 1}, "guided_whitespace_pattern", "cannot be 1"),
        ({"guided_regex": "(?=a)"}, "guided_regex", "look-around"),
        ({"guided_regex": "a" * 300_000}, "guided_regex", "the limit is"),
        ({"guided_grammar": "root ::= other"}, "guided_grammar", "'other' not found"),
        ({"guided_grammar": 'start: "a" }'}, "guided_grammar", "cannot be used"),
        ({"guided_grammar": "root ::= " + "(" * 9000}, "guided_grammar", "cannot be used"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_honoured_is_refused_by_name(admits, fields, param, cause):  # noqa: F811
    with pytest.raises(RequestError, match=cause) as refusal:
        admits("", fields, TurnShape())
    assert refusal.value.param == param


def test_fields_that_ask_for_nothing_leave_the_reply_free():
    fields = {"response_format": {"type": "text"}, "structured_outputs": {"json_object": False}}
    assert read_constraint(fields | {"guided_json": None}) is None


def allowed(mode, *names):
    named = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}


@pytest.mark.parametrize(("mode", "good"), [("auto", ["Hi", G]), ("required", [G])])
def test_only_allowed_tools_are_called_and_all_are_shown(admits, mode, good):  # noqa: F811
    offered = tools(allowed(mode, "g", "g"), strict=False)
    assert offered.definitions == tools(strict=False).definitions
    assert [text for text in ("Hi", F, G) if admits(text, {}, TurnShape(tools=offered))] == good


@pytest.mark.parametrize(
    ("choice", "cause"),
    [(allowed("auto", "h"), "'h'"), (allowed("auto"), "one or more"), (allowed("x", "f"), "mode")],
)
def test_allowed_tools_must_name_tools(choice, cause):
    with pytest.raises(RequestError, match=cause):
        read_tools(tools().definitions, choice, None)
