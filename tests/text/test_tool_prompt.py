"""Whatever a template does with tools, calls and results, the model sees them all."""

import json

import pytest

from depthbatch.checkpoint import Checkpoint
from depthbatch.text.messages import plain_messages
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tool_prompt import ToolPrompt
from depthbatch.text.tools import HERMES, LLAMA, read_tools
from tests.support import HI
from tests.text.templates import HERMES_LIKE, LLAMA_LIKE, XML_LIKE

TOOLS = read_tools([{"type": "function", "function": {"name": "offered"}}], None, None)
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"x":"é"}'}}
CHAT = [
    *HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "first"},
    {"role": "tool", "content": "second"},
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN
NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": HERMES_LIKE}]


def prompt(folder, source):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    return ToolPrompt(ChatTemplate(Checkpoint(folder)))


@pytest.mark.parametrize(
    ("source", "format", "by_the_template"),
    [
        (HERMES_LIKE, HERMES, True),
        (LLAMA_LIKE, LLAMA, True),
        (NAMED, HERMES, True),
        (XML_LIKE, HERMES, False),
        (PLAIN, HERMES, False),
        (NO_SYSTEM, HERMES, False),
    ],
    ids=range(6),
)
def test_nothing_is_dropped(tmp_path, source, format, by_the_template):
    shown = prompt(tmp_path, source)
    text = shown.render(plain_messages(CHAT), TOOLS, {})
    assert (shown.format, text.startswith("Tools: ")) == (format, by_the_template)
    assert text.count('"offered"') == 1
    assert f'{{"name": "f", "{format.arguments_key}": {{"x": "é"}}}}' in text
    assert "first" in text and "second" in text
    assert '"f"' in shown.render(plain_messages(CHAT), None, {}) or source == XML_LIKE


def test_the_turns_that_a_plain_template_gets(tmp_path):
    chat = plain_messages([{"role": "system", "content": "Be brief."}, *CHAT])
    system, rest = prompt(tmp_path, PLAIN).render(chat, TOOLS, {}).split("[user]Hi")
    assert system.startswith("[system]Be brief.\n\nThese functions")
    assert rest == (
        '[assistant]<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
        "[user]<tool_response>\nfirst\n</tool_response>\n<tool_response>\nsecond\n</tool_response>"
    )
