"""Grammars admit just what was asked for, with tags as tokens or spelled out."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.frontend.constraints import read_constraint
from depthbatch.frontend.formats.known import HERMES, LLAMA
from depthbatch.frontend.grammar import write_grammar
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools
from depthbatch.frontend.turn import TurnShape
from tests.support import OURO_MINI
from tests.text.templates import with_tag_tokens

NAMED = {"type": "function", "function": {"name": "g"}}
OBJECT = {"response_format": {"type": "json_object"}}


def tools(choice=None, parallel=None, strict=True):
    # Each has its own definition of the same name.
    def tool(name, kind):
        schema = {"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": kind}}}
        function = {"name": name, "parameters": schema | {"required": ["x"]}, "strict": strict}
        return {"type": "function", "function": function}

    return read_tools([tool("f", "integer"), tool("g", "string")], choice, parallel)


def bare(name, x, key="parameters"):
    return json.dumps({"name": name, key: {"x": x}})


def tagged(name, x):
    return f"<tool_call>\n{bare(name, x, 'arguments')}\n</tool_call>"


F, G, WRONG = tagged("f", 1), tagged("g", "a"), tagged("f", "a")


def judge(folder):
    ours = Tokenizer(Checkpoint(folder))
    theirs = LLTokenizer((folder / "tokenizer.json").read_text())

    def admits(text, fields, shape):
        grammar = write_grammar(read_constraint(fields or {}), shape, ours)
        matcher = LLMatcher(theirs, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(ours.encode(text, False, "")) and matcher.is_accepting()

    return admits


@pytest.fixture(scope="module", params=["tokens", "spelled"])
def admits(request, tmp_path_factory):
    if request.param == "spelled":
        return judge(OURO_MINI)
    return judge(with_tag_tokens(tmp_path_factory.mktemp("model"), ""))


@pytest.mark.parametrize(
    ("fields", "offered", "format", "good", "bad"),
    [
        (OBJECT, None, HERMES, ["{}", '{\n  "a": [1, 2]\n}'], ["[]", "{  }", "{\n\n}", "{} "]),
        (None, tools("required"), HERMES, [F, f"{F}\n{G}"], ["", "Hi", WRONG, tagged("h", 1)]),
        (None, tools("required", False), HERMES, [G], [f"{F}\n{G}"]),
        (OBJECT, tools(NAMED), HERMES, [G], [F, f"{G}\n{G}", "{}"]),
        (None, tools(), HERMES, ["", "a < b", f"So:\n{F}\n{G} Done."], [f"So:\n{WRONG}", F[:-9]]),
        (None, tools(None, False, False), HERMES, ["Hi", f"So: {F}"], [f"{F}\n{G}"]),
        (OBJECT, tools(), HERMES, ["{}", F], ["Hi", WRONG]),
        (None, tools("required"), LLAMA, [bare("f", 1), bare("g", "")], ["Hi", bare("g", 1)]),
        (None, tools(), LLAMA, ["Hi {}", bare("f", 1)], ["{}", bare("f", "")]),
        (OBJECT, tools(), LLAMA, ['{"name": "Ann"}', '{"a": 1}', bare("f", 1)], ["Hi"]),
    ],
)
def test_answers_alone_and_after_reasoning(admits, fields, offered, format, good, bad):
    openings = [
        (Thinking.OFF, ""),
        (Thinking.POSSIBLE, ""),
        (Thinking.POSSIBLE, "<think>\nIf a < b: {\n</think>\n\n"),
        (Thinking.BEGUN, "Hm.</think>"),
    ]
    for thinking, opening in openings:
        shape = TurnShape(thinking, offered, format)
        admitted = [text for text in good + bad if admits(opening + text, fields, shape)]
        assert admitted == good, opening


def test_a_reply_cannot_end_in_its_reasoning(admits):
    assert not admits("{}", OBJECT, TurnShape(Thinking.BEGUN))
    assert not admits("<think>{}", OBJECT, TurnShape(Thinking.POSSIBLE))


def test_a_schema_cannot_lift_the_cap_on_whitespace(admits):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    fields = {"guided_json": schema}
    assert [admits(text, fields, TurnShape()) for text in ("{ }", "{  }")] == [True, False]


def test_llamas_own_token_may_open_a_call(tmp_path):
    admits = judge(with_tag_tokens(tmp_path, "", {"<|python_tag|>": True}))
    shape = TurnShape(tools=tools(), format=LLAMA)
    assert admits("<|python_tag|>" + bare("f", 1), None, shape)
    assert not admits("<|python_tag|>Hi", None, shape)


def test_a_free_choice_of_loose_tools_needs_no_grammar():
    shape = TurnShape(tools=tools(strict=False))
    assert write_grammar(None, shape, Tokenizer(Checkpoint(OURO_MINI))) is None
