"""In every format, a grammar admits the model's own calls, and only calls that fit the schema."""

import json
import random

import jsonschema
import numpy as np
import pytest

from depthbatch.core.errors import RequestError
from depthbatch.frontend.constraints import read_constraint
from tests.text.formats import model, read
from tests.text.templates import tool
from tests.text.test_formats import ARGUMENTS, CALLS, FINAL, THOUGHT, TOOLS, every_format, turn

STRICT = [tool(**each["function"], strict=True) for each in TOOLS]
NOT_JSON = ["Qwen XML", "GLM 4.7", "DeepSeek V4", "Gemma 4", "LFM's Python list"]
TREE = {
    "type": "object",
    "properties": {"leaf": {"enum": ["a", 2, None]}, "more": {"$ref": "#/$defs/tree"}},
    "required": ["leaf"],
}
HARD = {
    "properties": {
        "unit": {"enum": ["C", "Celsius", "1"]},
        "unit_count": {"type": "integer", "minimum": 3, "maximum": 30},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "id": {"type": "string", "pattern": "^[a-c]{2}$"},
        "maybe": {"type": ["boolean", "null"]},
        "pair": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3},
        "tree": {"$ref": "#/$defs/tree"},
        "both": {"allOf": [{"$ref": "#/$defs/tree"}, {"required": ["more"]}]},
        "never": False,
        "odd key": {"const": {"a": []}},
    },
    "required": ["unit", "short", "pair"],
    "additionalProperties": {"type": "boolean"},
    "$defs": {"tree": TREE},
}


@every_format
@pytest.mark.parametrize("has_tokens", [True, False])
def test_the_templates_own_calls_are_admitted(name, has_tokens):
    made = model(name, has_tokens)
    reasoning, content, calls = turn(made)
    forced, free = made.choice(STRICT, "required"), made.choice(STRICT)

    def reply(calls, content=""):
        return made.reply(TOOLS, calls, content, reasoning)

    assert made.admits(forced, made.formats.calls.write(calls))
    assert made.admits(free, reply(calls, content))
    answer = FINAL * (name == "Harmony") + "a < b"
    assert (made.admits(free, answer), made.admits(forced, answer)) == (True, False)
    for wrong in ("save", ARGUMENTS | {"count": 0.5}), ("save_all", {"zip": "1"}), ("load", {}):
        assert not made.admits(free, reply([wrong], content)), wrong
    if made.formats.calls.parallel:
        assert not made.admits(made.choice(TOOLS, parallel=False), reply(CALLS))


def sampled(made, choice, rng):
    """A reply by a model that has no idea, but often tries to close what is open."""
    matcher, tokens = made.matcher(choice), []
    moves = [*"\"'}])\n", "</parameter>", "</｜DSML｜parameter>", *made.formats.calls.tags]
    moves = [made.tokenizer.encode(move, False, "") for move in moves]
    while not matcher.is_accepting():
        fitting = [move for move in moves if matcher.validate_tokens(move) == len(move)]
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        any_token = [int(rng.choice(np.flatnonzero(mask)))]
        move = rng.choice(fitting) if fitting and rng.random() < 0.5 else any_token
        assert matcher.consume_tokens(move), matcher.get_error()
        tokens += move
    return made.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", NOT_JSON)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(name, seeds=range(12)):
    made, keys = model(name), set()
    choice = made.choice([tool("f", parameters=HARD, strict=True)], "required", False)
    for seed in seeds:
        reply = sampled(made, choice, random.Random(seed))
        _, content, [(_, arguments)], is_whole = read(choice.turn, [reply])
        assert (content, is_whole) == ("", True), reply
        jsonschema.validate(json.loads(arguments), HARD)
        keys |= json.loads(arguments).keys()
    assert keys > set(HARD["required"])


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4"])
def test_what_the_format_cannot_enforce_is_passed_over_unless_strict(name):
    made, schema = model(name), {"properties": {"x": {"type": "string"}}, "minProperties": 1}
    loose = made.choice([tool("f", parameters=schema)], "required")
    assert made.admits(loose, made.formats.calls.write([("f", {"x": "a"})]))
    with pytest.raises(RequestError, match=r"tool f cannot be used: at its top"):
        made.choice([tool("f", parameters=schema, strict=True)], "required")


@pytest.mark.parametrize("name", ["Qwen XML", "GLM 4.7", "Gemma 4"])
def test_a_bare_string_keeps_to_its_length(name):
    lengths = {"x": (2, 3), "y": (1, 10**6)}
    strings = {
        k: {"type": "string", "minLength": a, "maxLength": b} for k, (a, b) in lengths.items()
    }
    made = model(name)
    choice = made.choice([tool("f", parameters={"properties": strings})], "required")
    calls = [{"x": "<" * n} for n in range(5)] + [{"y": ""}, {"y": "long " * 200}]
    admitted = [made.admits(choice, made.formats.calls.write([("f", a)])) for a in calls]
    assert admitted == [False, False, True, True, False, False, True]


def test_a_newline_does_not_force_a_model_to_think():
    made = model("Qwen XML")
    assert not made.admits(
        made.choice(STRICT, "required"), "\n" + made.reply(TOOLS, CALLS, "", "Hm")
    )


def test_references_cannot_make_the_rules_huge():
    listed = {f"k{i}": {"type": "array", "items": {"$ref": "#"}} for i in range(400)}
    with pytest.raises(RequestError, match="too complex for the model's format"):
        model("Qwen XML").choice([tool("f", parameters={"properties": listed})], "required")


def test_a_key_that_tags_cannot_hold_is_refused():
    with pytest.raises(RequestError, match="cannot write the key 'a>b'"):
        model("Qwen XML").choice([tool("f", parameters={"properties": {"a>b": {}}})], "required")


def test_a_variant_of_the_format_is_held_to_the_schema_too():
    made, call = model("Granite 3"), '<tool_call>[{"name": "save", "arguments": {"count": %s}}]'
    assert [made.admits(made.choice(STRICT), call % value) for value in ("1", "[]")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("Harmony", THOUGHT + FINAL),
        ("Gemma 4", "<|channel>thought\nHm.\n<channel|>"),
        ("Mistral v13", "[THINK]Hm.[/THINK]"),
    ],
)
def test_a_schema_applies_after_the_models_own_reasoning(name, before):
    made = model(name)
    choice = made.choice(constraint=read_constraint({"response_format": {"type": "json_object"}}))
    assert [made.admits(choice, before + answer) for answer in ("{}", "Hi")] == [True, False]
    assert read(choice.turn, before + "{}")[:2] == ("Hm.", "{}")
