"""A checkpoint's response template is read as Transformers reads it, and gives a grammar too."""

import pytest
from transformers.utils.chat_parsing import parse_response

from tests.text.formats import TEMPLATES, Model, read, template
from tests.text.templates import tool
from tests.text.test_formats import parsed

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [tool("rain", parameters={"properties": PROPERTIES})]
CALLS = [("rain", {"city": "Oslo", "days": 2}), ("rain", {})]


def function(name="{name}", arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def described(calls, **others):
    thinking = {"open": "<ponder>", "close_pattern": r"</ponder>\s*"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": {}, **others}
    return {"start_anchor": "assistant:", "fields": fields}


NAMED = {"open_pattern": r"\s*<do (?P<name>[^>]+)>", "close": "</do>", "repeats": True}
NAMED |= {"transform": function()}
LISTED = {"open": "<do>", "close": "</do>", "transform_each": True}
TAGS = {"tag_pattern": r"<set (?P<key>\w+)>\s*(?P<value>.*?)\s*</set>"}


@pytest.mark.parametrize(
    ("calls", "reply"),
    [
        (NAMED | {"content": "json"}, '<do rain>{"city": "Oslo", "days": 2}</do><do rain>{}</do>'),
        (
            NAMED | {"content": "xml-inline", "content_args": TAGS},
            "<do rain>\n<set city>\nOslo\n</set>\n<set days>\n2\n</set></do><do rain></do>",
        ),
        (
            NAMED
            | {"content": "json"}
            | {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}},
            "<do rain>{city:<q>Oslo<q>,days:2}</do><do rain>{}</do>",
        ),
        (
            LISTED | {"content": "json", "transform": function("{tool}", "{with}")},
            '<do>[{"tool": "rain", "with": {"city": "Oslo", "days": 2}}, '
            '{"tool": "rain", "with": {}}]</do>',
        ),
        (
            LISTED
            | {"content": "python-call-list", "transform": function(arguments="{arguments}")},
            '<do>[rain(city="Oslo", days=2), rain()]</do>',
        ),
    ],
)
def test_a_format_that_only_the_checkpoint_knows(calls, reply):
    own, reply = described(calls), f"<ponder>Hm.</ponder>So.{reply}"
    theirs = parse_response(reply, own, prefix="", tools=TOOLS)
    their_calls = [tuple(call["function"].values()) for call in theirs["tool_calls"]]
    made = Model(template(start="{{ tools }}{# <ponder></ponder></do> #}"), response_template=own)
    choice = made.choice([tool(**TOOLS[0]["function"], strict=True)])
    assert parsed(read(choice.turn, reply)) == (theirs["thinking"], theirs["content"], their_calls)
    assert their_calls == CALLS
    assert [made.admits(choice, reply.replace("2", days)) for days in ("2", "2.5")] == [True, False]
    assert parsed(read(choice.turn, made.reply(TOOLS, CALLS)))[2] == CALLS


def test_one_that_leaves_out_a_closing_tag():
    opening = r"<tool_call>\s*<function=(?P<name>\w+)>"
    tags = {"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"}
    calls = {"open_pattern": opening, "close": "</tool_call>", "content_args": tags}
    own = described(calls | {"content": "xml-inline"})
    known = Model(TEMPLATES["Qwen XML"], response_template=own)
    assert known.formats.calls.name == "Qwen XML"
    shape = Model(template(), response_template=own).choice(TOOLS).turn
    assert parsed(read(shape, known.reply(TOOLS, CALLS)))[2] == CALLS


def test_an_answer_with_tags_of_its_own():
    own = described(NAMED | {"content": "json"}, content={"open": "<say>", "close": "</say>"})
    shape = Model(template(), response_template=own).choice().turn
    assert read(shape, "<ponder>Hm.</ponder><say>Yes.</say>") == ("Hm.", "Yes.", [], False)


def test_it_outranks_the_chat_template_unless_they_agree():
    hermes = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    owns = [described(hermes), described(NAMED | {"content": "json"})]
    names = [Model(TEMPLATES["Hermes"], response_template=own).formats.calls.name for own in owns]
    assert names == ["Hermes", "the checkpoint's own"]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (described(NAMED | {"content": "kv-lines"}), "content is 'kv-lines'"),
        (described({"open_pattern": "<a>|<b>"}), "'<a>|<b>' is more than text"),
        (described({"open": 3}), "open is not one text"),
        (described({"content": "json"}), "no opening tag"),
        (described({}) | {"version": 2}, "version is 2"),
        ("text", "must be an object"),
    ],
)
def test_one_that_cannot_be_followed_is_named_and_the_chat_template_decides(own, cause, caplog):
    assert Model(TEMPLATES["Qwen XML"], response_template=own).formats.calls.name == "Qwen XML"
    assert cause in caplog.text
