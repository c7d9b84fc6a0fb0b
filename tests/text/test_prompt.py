"""Whatever a client's history and whatever the template, the prompt holds all of the history."""

import itertools
import json
import random
import re

import pytest

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.frontend.conversation import Conversation, read_messages
from depthbatch.frontend.formats.known import HERMES, LLAMA
from depthbatch.frontend.prompt import PromptWriter
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools
from tests.support import DATA, HI
from tests.text.templates import HERMES_LIKE, LLAMA_LIKE, XML_LIKE, call, calling, result, say, tool

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PLAIN += "{{ '[assistant]' if add_generation_prompt }}"
NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": HERMES_LIKE}]


def refusing(condition, source=HERMES_LIKE):
    check = "{{ raise_exception('no') if " + condition + " }}"
    return "{% for m in messages %}" + check + "{% endfor %}" + source


TEMPLATES = {path.stem: path.read_text() for path in (DATA / "templates").glob("*.jinja")} | {
    "plain": PLAIN,
    "named": NAMED,
    "hermes": HERMES_LIKE,
    "llama": LLAMA_LIKE,
    "xml": XML_LIKE,
    "no-system": refusing("m.role == 'system'", PLAIN),
    "alternating": refusing("m.role != loop.cycle('user', 'assistant')", PLAIN),
    "no-empty-turn": refusing("not m.content and not m.tool_calls"),
    "text-or-calls": refusing("m.content and m.tool_calls"),
    "named-results": refusing("m.role == 'tool' and not m.name"),
    "needs-reasoning": refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "needs-tools": "{% for t in tools %}{% endfor %}" + PLAIN,
    "first-call-only": HERMES_LIKE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    "skips-system": PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    "parts": PLAIN.replace("m.content", "m.content[0].text"),
    "last-turn-only": "{{ messages[-1].content }}",
}


@pytest.fixture
def writer(tmp_path):
    def make(source):
        source = TEMPLATES.get(source, source) if isinstance(source, str) else source
        settings = {"chat_template": source, "bos_token": {"content": "<s>"}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        checkpoint = Checkpoint(tmp_path)
        return PromptWriter(ChatTemplate(checkpoint), Tokenizer(checkpoint))

    return make


def text(writer, messages, tools=None, ending="reply", **variables):
    tools = read_tools(tools, None, None)
    return writer.write(Conversation(read_messages(messages), tools, variables, ending)).text


def random_history(seed):
    """Messages, tools, and the words that they hold."""
    rng, words, messages = random.Random(seed), [], []

    def word():
        words.append(f"w{len(words)}q")
        return words[-1]

    kinds = "system", "developer", "user", "user", "assistant", "calls", "calls", "tool"
    for kind in rng.choices(kinds, k=rng.randint(1, 6)):
        content = word() if rng.random() < 0.8 else ""
        if kind != "calls":
            messages.append(say(kind, content))
            continue
        ids = rng.choices([None, "same", f"call_{len(words)}", "123456789"], k=rng.randint(1, 3))
        shapes = '{"x": "%s"}', '{"x": {"y": ["%s"]}}', '["%s"]', "not JSON %s"
        calls = [call(id, word(), rng.choice(shapes) % word()) for id in ids]
        messages.append(calling(*calls, content=content))
        messages += [result(id, word()) for id in rng.sample(ids, rng.randint(0, len(ids)))]
    tools = [tool(word()) for _ in range(rng.randint(0, 1))]
    if rng.random() < 0.3:
        tools.append(
            tool(word(), parameters={"properties": {word(): {"type": ["string", "null"]}}})
        )
    return messages, tools, words


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_no_history_is_refused_and_nothing_is_dropped(writer, name):
    writer = writer(name)
    for messages, tools, words in map(random_history, range(60)):
        prompt = text(writer, messages, tools)
        assert [word for word in words if word not in prompt] == [], messages
        # Only a template that shows a single message needs the last resort.
        if name in ("plain", "alternating", "no-empty-turn", "needs-reasoning", "needs-tools"):
            assert not re.search(r"(user|assistant): ", prompt), messages


def test_a_template_that_takes_a_history_gets_it_as_sent(writer):
    writer = writer("{{ messages | tojson }}")
    for messages, _, _ in map(random_history, range(60)):
        shown = json.loads(text(writer, messages))
        for sent, got in zip(messages, shown, strict=True):
            assert got["role"] == sent["role"].replace("developer", "system")
            assert got["content"] == sent["content"]
            assert got.get("tool_call_id") == sent.get("tool_call_id")
            ids = [[c["id"] for c in m.get("tool_calls", ())] for m in (sent, got)]
            assert ids[0] == ids[1]


TIDE = tool("tide", description="Tides.", parameters={"properties": {"place": {"type": "string"}}})
PIER, COVE = call("c1", "tide", '{"place": "pier"}'), call("c2", "tide", '{"place": "cove"}')


def test_ids_of_nine_characters_still_link_a_result_to_its_call(writer):
    chat = [*HI, calling(PIER, COVE), result("c2", "14:35"), result("c1", "14:10")]
    prompt = text(writer("nine-character-ids"), chat)
    pier, cove = re.findall(r"CALL (\w{9}) tide", prompt)
    assert re.findall(r"RESULT (\w+) (\S+)", prompt) == [(cove, "14:35"), (pier, "14:10")]
    assert pier != cove


def test_each_call_gets_a_turn_that_its_result_follows(writer):
    chat = [*HI, calling(PIER, COVE), result("c2", "14:35"), result("c1", "14:10")]
    assert text(writer("one-call-a-turn"), chat, [TIDE]).splitlines()[1:] == [
        "user: Hi",
        'assistant: {"name": "tide", "parameters": {"place": "pier"}}',
        "tool: 14:10",
        'assistant: {"name": "tide", "parameters": {"place": "cove"}}',
        "tool: 14:35",
        "assistant:",
    ]


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ({"parameters": {"properties": {"x": {"type": "integer"}}}}, "f - \n  x is integer\n"),
        ({"description": "Tells the time."}, "f - Tells the time.\n"),
        ({"parameters": {"properties": {"x": {"type": ["string", "null"]}}}}, '["string", "null"]'),
    ],
)
def test_tools_that_lack_what_the_template_takes_for_granted(writer, function, shown):
    assert shown in text(writer("tool-signatures"), HI, [tool("f", **function)])


def test_a_second_system_message_drops_neither_the_first_nor_the_tools(writer):
    chat = [say("system", "Be brief."), say("system", "Use metric units."), *HI]
    prompt = text(writer("last-system-only"), chat, [TIDE])
    assert re.fullmatch(r'Be brief.*"tide".*Use metric units.\nuser: Hi\nassistant:', prompt, re.S)


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        ("system user assistant developer user", "system: 0\nuser: 1\nassistant: 2\nuser: 3\n\n4"),
        ("user user", "user: 0\n\n1"),
        ("system system user assistant assistant", "system: 0\n\n1\nuser: 2\nassistant: 3\n\n4"),
    ],
)
def test_turns_for_a_template_that_is_strict_about_order(writer, roles, prompt):
    chat = [say(role, str(index)) for index, role in enumerate(roles.split())]
    assert text(writer("strict-order"), chat) == f"{prompt}\nassistant:"


@pytest.mark.parametrize(
    ("name", "format", "by_the_template"),
    [
        ("hermes", HERMES, True),
        ("llama", LLAMA, True),
        ("named", HERMES, True),
        ("xml", HERMES, False),
        ("plain", HERMES, False),
        ("no-system", HERMES, False),
    ],
)
def test_calls_are_shown_in_the_format_that_is_read(writer, name, format, by_the_template):
    writer = writer(name)
    prompt = text(writer, [*HI, calling(call("1", "f", '{"x":"é"}')), result("1", "?")], [TIDE])
    assert (writer.formats.calls, prompt.startswith("Tools: ")) == (format, by_the_template)
    assert prompt.count('"tide"') == 1
    assert f'{{"name": "f", "{format.syntax.arguments_key}": {{"x": "é"}}}}' in prompt


def test_the_turns_that_a_plain_template_gets(writer):
    chat = [say("system", "Be brief."), *HI, calling(PIER), result("c1", "a"), result(None, "b")]
    system, rest = text(writer("plain"), chat, [TIDE], "closed").split("[user]Hi")
    assert system.startswith("[system]Be brief.\n\nThese functions")
    assert rest == (
        '[assistant]<tool_call>\n{"name": "tide", "arguments": {"place": "pier"}}\n</tool_call>'
        "[user]<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>"
    )


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_and_refusals_in_every_shape(writer, key):
    writer = writer(PLAIN.replace("{{ m.content }}", "({{ m." + key + " }}){{ m.content }}"))
    parts = [{"type": "thinking", "thinking": "Risky."}, {"type": "refusal", "refusal": "No."}]
    for turn in (
        say("assistant", parts),
        say("assistant", "No.", reasoning_content="Risky."),
        say("assistant", None, reasoning="Risky.", refusal="No."),
    ):
        assert text(writer, [*HI, turn], ending="closed") == "[user]()Hi[assistant](Risky.)No."


@pytest.mark.parametrize(
    ("filter", "last", "ending", "tail"),
    [
        ("", "It is ", "reply", "It is |assistant:\n"),
        ("", "It is ", "closed", "It is |"),
        ("", "It is ", "open", "It is "),
        ("", "|", "open", "|"),
        ("", "Hi", "open", "Hi"),
        ("| trim", "It is ", "open", "It is"),
        ("| trim", "", "open", ""),
    ],
)
def test_how_a_prompt_ends(writer, filter, last, ending, tail):
    turns = "{% for m in messages %}{{ m.role }}:\n{{ m.content " + filter + " }}|{% endfor %}"
    source = turns + "{{ 'assistant:\n' if add_generation_prompt }}"
    prompt = text(writer(source), [*HI, say("assistant", last)], ending=ending)
    assert prompt == f"user:\nHi|assistant:\n{tail}"


def test_an_adapted_history_can_be_continued_but_a_call_cannot(writer):
    writer, chat = writer("strict-order"), [*HI, *HI, say("assistant", "a"), say("assistant", "b")]
    assert text(writer, chat, ending="open") == "user: Hi\n\nHi\nassistant: a\n\nb"
    with pytest.raises(RequestError, match="cannot be continued"):
        text(writer, [*HI, calling(PIER)], ending="open")


def test_a_long_history_is_rendered_no_more_often_than_a_short_one(writer, monkeypatch):
    writer, renders, counts = writer("alternating"), itertools.count(), []
    text(writer, HI * 2)  # finds what the template needs

    def render(*arguments, render=ChatTemplate.render):
        next(renders)
        return render(*arguments)

    monkeypatch.setattr(ChatTemplate, "render", render)
    for repeats in (1, 500):
        before = next(renders)
        text(writer, [*HI, *HI, calling(PIER), result("c1", "?")] * repeats)
        counts.append(next(renders) - before)
    assert counts[0] == counts[1] < 8


def test_additional_chat_templates(writer, tmp_path):
    (folder := tmp_path / "additional_chat_templates").mkdir()
    (folder / "tool_use.jinja").write_text(HERMES_LIKE, "utf-8-sig")
    (folder / "rag.jinja").write_text("{% never compiled %}")
    assert text(writer("plain"), HI) == "[user]Hi[assistant]"
    (tmp_path / "chat_template.jinja").write_text(f"From the file. {PLAIN}")
    assert text(writer("plain"), HI).startswith("From the file. ")
    assert text(writer("plain"), HI, [TIDE]).startswith("Tools: ")


def test_template_helpers_and_variables(writer):
    source = "{{ bos_token }}{{ {'a': '<é>'} | tojson }}{{ strftime_now('%%') }}{{ mood }}"
    assert text(writer(source + PLAIN), HI, mood="!") == '<s>{"a": "<é>"}%![user]Hi[assistant]'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('system goes first') }}", "system goes first"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ lipsum.__globals__.os.getcwd() }}", "unsafe"),
        ("Hello", "leaves out the text"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_takes_no_form_refuses_the_request(writer, source, message):
    with pytest.raises(RequestError, match=message):
        text(writer(source), HI)


def test_a_broken_template_is_found_at_the_start(writer):
    with pytest.raises(ConfigError, match="line 2"):
        writer("fine\n{% if %}")
