"""In every format, what a template writes is read back, however it is cut."""

import json
import logging
import random

import pytest

from depthbatch import SamplingParams
from depthbatch.frontend.events import gather
from depthbatch.frontend.formats.known import CALL_FORMATS
from depthbatch.frontend.turn import TurnReader
from tests.text.formats import TEMPLATES, Model, model, read, template
from tests.text.templates import call, calling, result, say, tool
from tests.text.test_prompt import random_history, text

STRING = {"type": "string"}
PROPERTIES = {  # in the order of the alphabet, which Gemma keeps
    "code": STRING,
    "count": {"type": "integer"},
    "empty": STRING,
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [STRING, {"type": "null"}]},
    "nested": {"type": "object"},
    "ratio": {"type": "number"},
    "tags": {"type": "array", "items": STRING},
    "zip": {"$ref": "#/$defs/zip"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"zip": STRING}}
TOOLS = [tool("save", description="Saves.", parameters=SCHEMA), tool("save_all")]
ARGUMENTS = {
    "code": "  if a < b[0]:\n\tprint(\"é😀\\n\", {1: '</'})\n",
    "count": -12,
    "empty": "",
    "flag": True,
    "maybe": None,
    "nested": {"a": [1.5, False, None, {}], "b": {"c": "}]"}},
    "ratio": 1e-07,
    "tags": ["x, y", "true"],
    "zip": "90210",
}
CALLS = [("save", ARGUMENTS), ("save_all", {}), ("save", {"code": "null", "maybe": "Nonetheless"})]

every_format = pytest.mark.parametrize("name", TEMPLATES)


def turn(made, calls=CALLS):
    """The reasoning, text and calls that a model can have in one turn."""
    format = made.formats.calls
    content = "Let me see." if format.spelling.trigger and format.parallel else ""
    return "Hm, a < b." * bool(made.formats.reasoning), content, calls[: 3 * format.parallel or 1]


def parsed(reading):
    reasoning, content, calls, are_whole = reading
    assert are_whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_format_has_a_template():
    assert sorted(TEMPLATES) == sorted(format.name for format in CALL_FORMATS)


@every_format
def test_a_turn_comes_back_wherever_it_is_cut(name):
    made = model(name)
    assert (made.formats.calls.name, made.formats.is_fallback) == (name, False)
    reasoning, content, calls = wanted = turn(made)
    reply, shape = made.reply(TOOLS, calls, content, reasoning), made.choice(TOOLS).turn
    whole = read(shape, [reply])
    assert parsed(whole) == wanted
    assert read(shape, reply) == whole
    for cut in range(len(reply)):
        assert read(shape, [reply[:cut], reply[cut:]]) == whole, cut


@every_format
def test_a_turn_comes_back_from_its_bytes_and_special_tokens(name):
    made = model(name)
    reasoning, content, calls = wanted = turn(made)
    found = made.hear(made.choice(TOOLS), made.reply(TOOLS, calls, content, reasoning))
    calls = [(call.name, json.loads(call.arguments)) for call in found.tool_calls]
    assert (found.reasoning, found.content, calls) == wanted
    assert found.finish_reason == "tool_calls"


@every_format
def test_arguments_stream_and_a_cut_call_is_a_beginning(name):
    made = model(name)
    reply, shape = made.reply(TOOLS, CALLS[:1]), made.choice(TOOLS).turn
    reader, events = TurnReader(shape, SamplingParams()), []
    for character in reply[: reply.index("print")]:
        events += reader.feed(character)
    assert gather(0, events).tool_calls[0].arguments == '{"code": "  if a < b[0]:\\n\\t'

    [(_, whole)] = read(shape, [reply])[2]
    for cut in range(reply.index("print"), len(reply)):
        _, content, [(_, arguments)], is_whole = read(shape, [reply[:cut]])
        assert (content, whole.startswith(arguments)) == ("", True), reply[:cut]
        assert is_whole == (arguments == whole)


@every_format
def test_damaged_replies_are_read_alike_however_cut_and_lose_no_text(name):
    made, rng = model(name), random.Random(0)
    shape = made.choice(TOOLS).turn
    reply = made.reply(TOOLS, turn(made, CALLS[::-1])[2])
    for _ in range(30):
        a, b, c = sorted(rng.sample(range(len(reply)), 3))
        damaged = rng.choice([reply[:a] + reply[b:], reply[:c] + reply[a:], reply[:b] + reply])
        assert read(shape, damaged) == read(shape, [damaged]), damaged
    unknown = reply.replace("save", "load")
    assert read(shape, unknown) == ("", unknown, [], False)


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("Python list", "[save(code='it's', tags=('a',),)]", {"code": "it's", "tags": ["a"]}),
        (
            "Python list",
            '[ save(code="""a"\nb""", zip=San José) ]',
            {"code": 'a"\nb', "zip": "San José"},
        ),
        ("Python list", r"[save(code='\d\x41\ud83d\ude00\U0001F600')]", {"code": "\\dA😀😀"}),
        ("Gemma 4", '<|tool_call>call:save{code:"a", maybe: None}', {"code": "a", "maybe": None}),
        ("Granite 3", '<tool_call>[{"arguments": {"count": 1}, "name": "save"}]', {"count": 1}),
        ("Phi", 'functools[{"name": "save", "arguments": {}}]', {}),
        ("Phi", '<|tool_call|>{"name": "save", "arguments": {}}<|/tool_call|>', {}),
        ("Mistral v3", '[TOOL_CALLS] [{"name": "save", "arguments": {}}]', {}),
        ("Mistral v11", "[TOOL_CALLS]save[ARGS]{}", {}),
        ("Harmony", "<|channel|>analysis to=functions.save code<|message|>{}", {}),
    ],
)
def test_what_models_write_besides(name, reply, arguments):
    assert parsed(read(model(name).choice(TOOLS).turn, reply)) == ("", "", [("save", arguments)])


@pytest.mark.parametrize("reply", ["[1, 2]", "[save(1)]", "[save] it", "So [save()]", " [sa"])
def test_a_list_that_is_no_call_stays_text(reply):
    assert read(model("Python list").choice(TOOLS).turn, reply) == ("", reply, [], False)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, '"quoted"', '"quoted"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, " 3 ", 3),
        ({"type": "integer"}, "3 apples", "3 apples"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "integer"]}, "3", 3),
        ({"type": ["string", "integer"]}, "3.5", "3.5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None, really", "None, really"),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, "[1]", [1]),
        ({}, "['unclosed", "['unclosed"),
        ({}, "[1] is a list", "[1] is a list"),
        ({"$ref": "#/properties/x"}, "false", False),
    ],
)
def test_a_value_between_tags_takes_its_type_from_the_schema(schema, written, value):
    shape = model("Qwen XML").choice([tool("f", parameters={"properties": {"x": schema}})]).turn
    reply = f"<tool_call><function=f><parameter=x>\n{written}\n</parameter></function></tool_call>"
    assert parsed(read(shape, reply))[2] == [("f", {"x": value})]


def test_a_value_that_is_too_deep_breaks_only_its_call():
    shape = model("Python list").choice(TOOLS).turn
    assert not read(shape, ["[save(tags=" + "[" * 5000 + "]" * 5000 + ")]"])[3]


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        (f"{THOUGHT}{FINAL}An assistant <b>", "Hm.", "An assistant <b>"),
        (f"{FINAL}Yes", "", "Yes"),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>1", "Hm.Hm.", "1"),
        (f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        ("<|channel|>analysis", "", ""),
    ],
)
def test_harmonys_headers_are_never_shown_and_meet_no_stop(reply, reasoning, content):
    made = model("Harmony")
    found = made.hear(made.choice(stop=["final", "analysis"]), reply)
    assert (found.reasoning, found.content) == (reasoning, content)


def test_harmonys_preamble_is_text_and_its_call_ends_the_turn():
    made = model("Harmony")
    choice = made.choice(TOOLS, parallel=False)
    reply = (
        f"{THOUGHT}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.save_all <|constrain|>json<|message|>{}"
    )
    assert parsed(read(choice.turn, reply)) == ("Hm.", "One moment.", [("save_all", {})])
    assert made.admits(choice, reply)
    assert made.tokenizer.token_id("<|call|>") in choice.request.stop_tokens


@pytest.mark.parametrize(
    ("taught", "reply", "reasoning", "content"),
    [
        (
            "<think></think> <response></response>",
            "<think>a</think><response>b</response>",
            "a",
            "b",
        ),
        ("<think></think> <response></response>", "<response>b", "", "<response>b"),
        (
            "Here is my response:",
            "Here is my thought process:\na\nHere is my response:\nb",
            "a",
            "b",
        ),
        ("Here is my response:", "Here is", "", "Here is"),
    ],
)
def test_granites_reasoning(taught, reply, reasoning, content):
    shape = Model(template(start=f"{{# {taught} #}}"), has_tokens=False).choice().turn
    assert read(shape, reply) == (reasoning, content, [], False)


@every_format
def test_no_history_is_refused_and_nothing_is_dropped(name):
    for messages, tools, words in map(random_history, range(12)):
        prompt = text(model(name).intake.writer, messages, tools)
        assert [word for word in words if word not in prompt] == [], messages


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Granite 3", 'assistant:<|tool_call|>[{"name": "save_all", "arguments": {}}]<|stop|>'),
        ("Granite 3", "<|from|>tool:Done"),
        ("Phi", '<|tool|>[{"name": "save", '),
        ("Phi", "<|from|>tool_response:Done"),
        (
            "DeepSeek V3.1",
            "in this form:\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function_name",
        ),
    ],
)
def test_what_a_template_leaves_to_its_caller_is_added(name, shown):
    chat = [say("user", "Hi"), calling(call("1", "save_all", "{}")), result("1", "Done")]
    assert shown in text(model(name).intake.writer, chat, TOOLS)


def test_tools_under_smollm3s_name_for_them():
    made = Model(template(start="{% if xml_tools %}Use <tool_call>: {{ xml_tools }}{% endif %}"))
    assert (made.formats.calls.name, made.formats.is_fallback) == ("Hermes", False)
    assert text(made.intake.writer, [say("user", "Hi")], TOOLS).startswith("Use <tool_call>: [{")


def test_the_log_names_the_format_and_warns_of_the_fallback(caplog):
    with caplog.at_level(logging.INFO, "depthbatch"):
        Model(TEMPLATES["Gemma 4"])
        assert caplog.messages == [
            "Format of tool calls: Gemma 4.",
            "Reasoning is read between <|channel>thought and <channel|>.",
        ]
        Model(template("{{ f.name }} with {{ f.arguments }}"))
    assert (caplog.records[-1].levelname, "Hermes" in caplog.messages[-1]) == ("WARNING", True)
