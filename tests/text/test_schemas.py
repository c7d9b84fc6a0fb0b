"""Objects get only the keys that they list, and a loose schema loses only what can't be held."""

import json

import jsonschema
import pytest

from depthbatch.core.errors import RequestError
from depthbatch.frontend.tools import read_tools
from depthbatch.frontend.turn import TurnShape
from tests.support import OURO_MINI
from tests.text.test_grammar import judge

A, B, AB, AZ = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "z": 1}
ABZ = AB | AZ


def listing(*keys, **others):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}, **others}


def holding(schema):
    return {"type": "object", "properties": {"in": schema}}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.fixture(scope="module")
def admitted():
    """Those of some values that a schema lets through. A tool's schema must agree."""
    admits = judge(OURO_MINI)

    def admitted(schema, values, strict=True):
        wrapped = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        fields = {"response_format": wrapped}
        found = [value for value in values if admits(json.dumps(value), fields, TurnShape())]
        if all(isinstance(value, dict) for value in values):
            function = {"name": "f", "parameters": schema, "strict": strict}
            tools = read_tools([{"type": "function", "function": function}], "required", None)
            for value in values:
                call = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': value})}\n</tool_call>"
                assert admits(call, None, TurnShape(tools=tools)) == (value in found)
        return found

    return admitted


CLOSED = {
    "plain": (listing("a"), [{}, A], [AZ]),
    "no keys": (listing(), [{}], [A]),
    "nested": (holding(listing("a")), [{"in": A}], [{"in": AZ}]),
    "in a list": ({"items": listing("a")}, [[A]], [[AZ]]),
    "in a tuple": ({"prefixItems": [listing("a")]}, [[A]], [[AZ]]),
    "in a map": ({"additionalProperties": listing("a")}, [{"z": A}], [{"z": AZ}]),
    "defined": (holding(ref("a~1b")) | {"$defs": {"a/b": listing("a")}}, [{"in": A}], [{"in": AZ}]),
    "defined elsewhere": ({"$ref": "#/x/0", "x": [listing("a")]}, [A], [AZ]),
    "recursive": (holding({"$ref": "#"}), [{"in": {"in": {}}}], [{"in": {"in": A}}]),
    "required alone": (listing("a", required=["b"]), [AB], [ABZ]),
    "either": ({"anyOf": [listing("a"), listing("b")]}, [A, B], [AB, AZ]),
    "both": ({"allOf": [listing("a"), listing("b", required=["b"])]}, [AB, B], [ABZ]),
    "extended": ({"allOf": [ref("A"), listing("b")], "$defs": {"A": listing("a")}}, [AB], [ABZ]),
    "beside a reference": (listing("a") | ref("B") | {"$defs": {"B": listing("b")}}, [AB], [ABZ]),
    "common and either": (listing("a", anyOf=[listing("b"), listing("z")]), [AB, AZ], [ABZ]),
    "both, nested": (
        {"allOf": [holding(listing("a")), holding(listing("b"))]},
        [{"in": AB}],
        [{"in": ABZ}],
    ),
    "keywords as keys": (listing("properties", "additionalProperties"), [{"properties": 1}], [A]),
    "a constant is data": ({"const": {"properties": {}}}, [{"properties": {}}], []),
    "said to be open": (listing("a", additionalProperties=True), [AZ], []),
    "open to a type": (listing("a", additionalProperties={"type": "integer"}), [AZ], []),
    "open to a pattern": (listing("a", patternProperties={"^z": {}}), [AZ], []),
    "opened by a partner": ({"allOf": [listing("a"), {"additionalProperties": {}}]}, [AZ], []),
    "too few listed": (listing(minProperties=1), [A], []),
    "nothing listed": (holding({"type": "object"}), [{"in": AZ}], [A]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CLOSED.values(), ids=CLOSED)
def test_an_object_gets_only_the_keys_that_it_lists(admitted, schema, good, bad):
    before = json.dumps(schema)
    for value in good + bad:  # by the standard, all of them would do
        jsonschema.validate(value, schema)
    assert admitted(schema, good + bad) == admitted(schema, good + bad, strict=False) == good
    assert json.dumps(schema) == before  # the prompt shows the client's own


def test_closing_does_not_hide_that_two_branches_overlap(admitted):
    with pytest.raises(RequestError, match="oneOf"):
        admitted({"oneOf": [listing("a", required=["a"]), listing("b")]}, [A])


@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"pattern": "^(?!grey)[a-z]+$", "maxLength": 4}, "grey", "green"),
        ({"pattern": r"(?<=a)b|\bc|(d)\1", "type": "string"}, "e", 1),
        ({"patternProperties": {"^(?!a)": {}}, **listing("a", additionalProperties=False)}, AZ, 1),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1),
        ({"type": "integer", "multipleOf": 2**40}, 3, 0.5),
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, [1, 1], [1, 2, 3]),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_loose_schema_keeps_all_that_can_be_enforced(admitted, keywords, good, bad):
    schema = {"properties": {"x": keywords, "pattern": {"type": "string", "pattern": "^a+$"}}}
    values = [{"x": good, "pattern": "aa"}, {"x": bad}, {"pattern": "b"}]
    assert admitted(schema, values, strict=False) == values[:1]
    with pytest.raises(RequestError, match="cannot be used"):
        admitted(schema, values)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"properties": ["a"], "allOf": [3], "$ref": 4}, "cannot be used"),
        ({"allOf": [listing(str(key)) for key in range(400)]}, "to compile"),
    ],
    ids=["no regex", "wrong types", "every key in every part"],
)
def test_a_loose_schema_is_still_refused_if_it_is_broken_or_too_large(admitted, schema, cause):
    with pytest.raises(RequestError, match=cause):
        admitted(schema, [A], strict=False)
