"""Reasoning and tool calls are read alike however the text is cut, and no other text is lost."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depthbatch import SamplingParams
from depthbatch.frontend.events import gather
from depthbatch.frontend.formats.known import HERMES, LLAMA
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.tools import read_tools
from depthbatch.frontend.turn import TurnReader, TurnShape

TOOLS = read_tools([{"type": "function", "function": {"name": n}} for n in "fg"], None, None)
F = '{"name": "f", "arguments": {"x": 1}}'
CALLED = [("f", '{"x": 1}')]

formats = st.sampled_from([HERMES, LLAMA])
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=5)
fragments = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool", "</", F, '"name": "f"'),
    *('{"name": "g", "parameters": ', '"arguments": ', *'{}[]"\\<;, \né'),
]
noise = st.lists(st.sampled_from(fragments), max_size=14).map("".join)
values = st.recursive(
    st.none() | st.integers() | noise,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(noise, inner, max_size=2),
    max_leaves=4,
)
calls = st.tuples(st.sampled_from("fg"), st.dictionaries(noise, values, max_size=2))


def read(text, format=HERMES, thinking=Thinking.OFF, sizes=(10**6,), tools=TOOLS):
    """What a client puts together: reasoning, content, calls and whether the calls are whole."""
    reader, events = TurnReader(TurnShape(thinking, tools, format), SamplingParams()), []
    for size in itertools.cycle(sizes):
        if not text:
            break
        events += reader.feed(text[:size])
        text = text[size:]
    turn = gather(0, events + reader.finish())
    assert [call.index for call in turn.tool_calls] == list(range(len(turn.tool_calls)))
    found = [(call.name, call.arguments) for call in turn.tool_calls]
    return turn.reasoning, turn.content, found, "tool_calls" if reader.has_whole_calls else "stop"


@pytest.mark.parametrize(
    ("format", "text", "content", "found"),
    [
        (HERMES, f"Let me see.\n\n<tool_call>\n{F}\n</tool_call>\n", "Let me see.", CALLED),
        (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{F}", "", CALLED * 2),
        (HERMES, f"<tool_call>{F}</tool_call>\nDone.", "Done.", CALLED),
        (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>", "", CALLED),
        (HERMES, '<tool_call>{"arguments": {"x":1}, "name": "f"}</tool_call>', "", CALLED),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', "", CALLED),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (HERMES, f"<tool_call>{{oops <tool_call>{F}", "<tool_call>{oops", CALLED),
        (LLAMA, ' {"type": "function", "name": "f", "parameters": {"x": 1}}', "", CALLED),
        (LLAMA, f"{F}; {F}", "", CALLED * 2),
    ],
)
def test_calls(format, text, content, found):
    assert read(text, format) == read(text, format, sizes=[1]) == ("", content, found, "tool_calls")


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "a < b \n"),
        (HERMES, F),
        (HERMES, "Write <tool_call> first."),
        (HERMES, '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        (HERMES, '<tool_call>{"name": ["f"], "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "argu'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, f"For example {F}"),
    ],
)
def test_what_is_no_call_stays_text(format, text):
    assert read(text, format) == read(text, format, sizes=[1]) == ("", text, [], "stop")


def test_a_call_that_is_cut_does_not_finish_as_tool_calls():
    assert read(f"<tool_call>{F[:-3]}") == ("", "", [("f", '{"x": ')], "stop")


def test_arguments_stream_before_the_call_ends():
    reader = TurnReader(TurnShape(tools=TOOLS), SamplingParams())
    [first] = gather(0, reader.feed('<tool_call>{"name": "f", "arguments": {"x')).tool_calls
    [second] = reader.feed('": 1')
    assert (first.name, first.arguments, second.name, second.arguments) == ("f", '{"x', "", '": 1')


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (
            Thinking.POSSIBLE,
            "<think>\nHm, so.\n</think>\n\nYes </think>",
            "Hm, so.",
            "Yes </think>",
        ),
        (Thinking.POSSIBLE, " No <think>", "", " No <think>"),
        (Thinking.POSSIBLE, "<thi", "", "<thi"),
        (Thinking.BEGUN, "Hm.</think>Yes", "Hm.", "Yes"),
        (Thinking.BEGUN, "Hm. </thi", "Hm. </thi", ""),
        (Thinking.BEGUN, f"<tool_call>{F}</think>", f"<tool_call>{F}", ""),
        (Thinking.OFF, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    for sizes in ([1], [99]):
        assert read(text, HERMES, thinking, sizes) == (reasoning, content, [], "stop")


@settings(max_examples=200)
@given(noise, formats, st.sampled_from(Thinking), cuts)
def test_cuts_change_nothing(text, format, thinking, sizes):
    assert read(text, format, thinking, sizes) == read(text, format, thinking)


@settings(max_examples=200)
@given(noise, formats, cuts)
def test_without_a_call_the_text_is_whole(text, format, sizes):
    text = text.replace('"f"', '"h"').replace('"g"', '"h"')
    assert read(text, format, sizes=sizes) == ("", text, [], "stop")


@settings(max_examples=200)
@given(st.lists(calls, min_size=1, max_size=3), formats, st.sampled_from([None, 2]), cuts)
def test_any_arguments_come_back(made, format, indent, sizes):
    key = format.syntax.arguments_key
    objects = [json.dumps({"name": n, key: a}, indent=indent) for n, a in made]
    text = "\n".join(format.spelling.call.replace("$arguments", call) for call in objects)
    reasoning, content, found, reason = read(f"Hm</think>{text}", format, Thinking.BEGUN, sizes)
    assert (reasoning, content, reason) == ("Hm", "", "tool_calls")
    assert [(name, json.loads(arguments)) for name, arguments in found] == made


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("b", ("a b", "c ", "<think>a b</think>\nc ")),
        ("\n", ("a b", "c b d", "<think>a b</think>\nc b d")),
        ("</think>", ("a b", "", "<think>a b")),
    ],
)
def test_a_stop_string_is_not_met_in_reasoning_unless_it_names_a_tag(stop, expected, size):
    reader = TurnReader(TurnShape(Thinking.POSSIBLE), SamplingParams(stop=stop))
    text, events = "<think>a b</think>\nc b d", []
    while text and not reader.stopped:
        events += reader.feed(text[:size])
        text = text[size:]
    turn = gather(0, events + reader.finish())
    assert (turn.reasoning, turn.content, reader.text) == expected
