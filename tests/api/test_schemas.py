"""`response_format`."""

import json
import re
import threading

import jsonschema
import openai
import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.engine.runner.digits import MAX_DIGITS
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.frontend.grammar import MAX_SCHEMA_CHARACTERS
from tests.server.running import wait_for
from tests.support import HI, OURO_MINI, answer

pytestmark = pytest.mark.usefixtures("simulated_time")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "size": {"type": "integer", "minimum": 0, "maximum": 20000000000},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", "😀", None]}},
}


def format_of(schema, **others):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, **others}}


def chat(mini, response_format, **settings):
    extra = {"chat_template_kwargs": {"enable_thinking": False}, **settings}
    create = mini.openai.chat.completions.create
    return create(model="mini", messages=HI, response_format=response_format, extra_body=extra)


def token(mini, text):
    [only] = mini.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    return only


@pytest.mark.parametrize("settings", [{}, {"exit_threshold": 0.5}, {"temperature": 50}], ids=str)
def test_every_choice_follows_the_schema(mini, settings):
    for choice in chat(mini, format_of(SCHEMA), n=8, seed=1, **settings).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_model_that_only_wants_whitespace_still_ends(mini):
    bias = {token(mini, " "): 100, token(mini, "\n"): 100, token(mini, "}"): 50}
    [choice] = chat(mini, {"type": "json_object"}, logit_bias=bias, max_tokens=60).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


@pytest.mark.parametrize(
    ("value", "liked"),
    [
        ({"type": "integer"}, "7"),
        ({"type": "number"}, "7."),
        ({"type": "number"}, "7e"),
        ({"type": "number", "minimum": 0, "maximum": 8}, "7."),
        ({"type": "number", "exclusiveMinimum": 0}, "0"),
        ({"type": "integer", "multipleOf": 2}, "7"),
        ({}, "7"),
    ],
    ids=str,
)
def test_a_model_that_is_stuck_on_a_digit_still_ends(mini, value, liked):
    bias = {token(mini, text): 100 - 40 * place for place, text in enumerate(liked)}
    listed = {"type": "array", "items": value, "minItems": 1, "maxItems": 1}
    for schema in value, listed, {"type": "object", "properties": {"a": value}, "required": ["a"]}:
        [choice] = chat(
            mini, format_of(schema), logit_bias=bias, temperature=0, max_tokens=200
        ).choices
        assert choice.finish_reason == "stop", choice.message.content
        jsonschema.validate(json.loads(choice.message.content), schema)
        longest = max(map(len, re.findall(r"\d+", choice.message.content)))
        assert longest in (MAX_DIGITS, MAX_DIGITS + 1)


@pytest.mark.parametrize(
    "rule", [{"maxLength": 40}, {"pattern": "^[0-9]{1,40}$"}, {"pattern": "^7{40}$"}], ids=str
)
def test_digits_in_a_string_have_no_cap(mini, rule):
    schema, bias = {"type": "string", **rule}, {token(mini, "7"): 100}
    [choice] = chat(mini, format_of(schema), logit_bias=bias, seed=1).choices
    # The token that opens the string may hold a few characters more.
    assert json.loads(choice.message.content).endswith("7" * (MAX_DIGITS + 2))


def test_a_forced_call_invents_no_keys(mini):
    parameters = {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    settings = {"tools": [tool], "tool_choice": tool, "logit_bias": {token(mini, ","): 100}}
    [choice] = chat(mini, None, max_tokens=80, **settings).choices
    assert choice.finish_reason == "tool_calls"
    assert [*json.loads(choice.message.tool_calls[0].function.arguments)] == ["a"]


def test_a_schema_beside_json_object_is_followed(mini):
    [choice] = chat(mini, {"type": "json_object", "schema": SCHEMA}).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_completions_take_it_too(mini):
    body = {"prompt": ["a", "b"], "max_tokens": None, "response_format": format_of(SCHEMA)}
    first, second = mini.post("completions", body).json()["choices"]
    for choice in first, second:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "wizard"}, "wizard"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"const": "\ud83d"}, "surrogate"),
        ({"type": "number", "maximum": float("nan")}, "not JSON"),
        (chain(5000), "too deep"),
        ({"required": list(map(str, range(30_000)))}, "compile"),
        ({"$ref": "#"}, "cannot be used"),
        ({"description": "a" * MAX_SCHEMA_CHARACTERS}, "the limit is"),
        ([], "must be an object"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_schema_that_cannot_be_used_is_refused_with_its_cause(mini, schema, cause):
    body = {"messages": HI, "stream": True, "response_format": format_of(schema, strict=True)}
    response = mini.post("chat/completions", body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format")
    assert cause in error["message"]


@pytest.mark.parametrize("strict", [{}, {"strict": None}, {"strict": False}], ids=str)
def test_what_cannot_be_enforced_is_passed_over_unless_strict(mini, strict):
    empty = {"type": "string", "pattern": "^(?!a)", "maxLength": 0}
    schema = {"type": "array", "uniqueItems": True, "items": empty, "minItems": 1, "maxItems": 1}
    [choice] = chat(mini, format_of(schema, **strict)).choices
    assert json.loads(choice.message.content) == [""]


@pytest.mark.parametrize("setting", [{"min_tokens": 5}, {"ignore_eos": True}], ids=str)
def test_only_the_schema_decides_where_a_reply_ends(mini, setting):
    with pytest.raises(openai.BadRequestError, match=next(iter(setting))):
        chat(mini, {"type": "json_object"}, **setting)


def test_choices_that_are_slow_to_compile_hold_up_no_other_schema(monkeypatch):
    llm, released = LLM(OURO_MINI), threading.Event()
    compile, engine = Grammars.compile, llm._loaded.engine

    def slowly(self, grammar):
        assert "20000000000" not in grammar or released.wait(60)
        return compile(self, grammar)

    monkeypatch.setattr(Grammars, "compile", slowly)
    for schema, n in (SCHEMA, 16), ({"type": "null"}, 1):
        params = SamplingParams(n=n, structured_outputs={"json": schema})
        for choice in llm._intake.completion("a", params):
            engine.submit(choice.request)
    first = wait_for(lambda: engine.step().finished)
    released.set()
    assert [(end.id, end.reason) for end in first] == [(choice.request.id, "stop")]


def test_preemption_and_speculation_change_no_constrained_answer():
    def ask(**options):
        llm = LLM(OURO_MINI, max_model_len=192, **options)
        chats = [[{"role": "user", "content": str(index)}] for index in range(12)]
        params = [SamplingParams(seed=1, exit_threshold=0.5), SamplingParams(seed=2)] * 6
        return llm.chat(chats, params, response_format=format_of(SCHEMA), progress=False)

    roomy, pressed = ask(speculation="off"), ask(speculation="on", kv_cache_tokens=192)
    assert any(result.timings.preemptions for result in pressed)
    assert list(map(answer, pressed)) == list(map(answer, roomy))
    for result in pressed:
        jsonschema.validate(json.loads(result.outputs[0].text), SCHEMA)
