"""Small templates that treat tools and thinking as the publishers' do."""

import json

from tests.support import OURO_MINI, edited_copy

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n"
_CHAT = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}" + _TURN + "{% endfor %}<|im_start|>assistant\n\n"
)


def _writing_calls_as(call):
    return _CHAT.replace("CALLS", "{% for c in m.tool_calls %}" + call + "{% endfor %}")


HERMES_LIKE = _writing_calls_as("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
LLAMA_LIKE = _writing_calls_as(
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)
XML_LIKE = _writing_calls_as("<tool_call><function={{ c.function.name }}></tool_call>")
THINKING = HERMES_LIKE + (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n\n"
    "{% elif enable_thinking is true %}<think>\n\n{% endif %}"
)

TAGS = {"<think>": False, "</think>": True, "<tool_call>": True, "</tool_call>": False}


def with_tag_tokens(folder, template, tags=TAGS):
    """ouro-mini, with tags (special or not) in place of bytes that UTF-8 never uses."""
    edited_copy(OURO_MINI, folder, "tokenizer_config.json", chat_template=template)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = content["model"]["vocab"], content["added_tokens"]
    for (tag, special), unused in zip(tags.items(), "øùúû", strict=False):
        vocabulary[tag] = vocabulary.pop(unused)
        added.append(added[0] | {"id": vocabulary[tag], "content": tag, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return say("assistant", content, tool_calls=list(calls))


def result(id, content):
    return say("tool", content, tool_call_id=id)


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}
