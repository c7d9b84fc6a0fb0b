"""Request fields that clients of other servers send, on SmolLM2."""

import json
import re

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.running import serving
from tests.server.test_bad_input import refusal
from tests.server.test_openai import APPLES
from tests.support import HI, HI_REPLY, SMOLLM2

CHAT = "chat/completions"
HI_PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
)
OPENS_THINK = """{% for turn in messages %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{{ reasoning_effort }}{{ verbosity }}<|im_start|>assistant
<think>
{% if enable_thinking is defined and not enable_thinking %}
</think>
{% endif %}"""
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its replies begin inside their reasoning. It clamps max_tokens to a context of 64."""
    template = tmp_path_factory.mktemp("template") / "opens-think.jinja"
    template.write_text(OPENS_THINK)
    flags = "--chat-template", str(template), "--clamp-max-tokens", "--max-model-len", "64"
    with serving(SMOLLM2, *flags, "--threads", "1") as running:
        yield running


def send(server, **fields):
    body = {"temperature": 0, **fields}
    if "prompt" in body:
        return server.post("completions", body)
    return server.post(CHAT, {"messages": HI, **body})


def reply(server, **fields):
    response = send(server, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def chunks(server, **fields):
    lines = send(server, stream=True, **fields).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def said(server, **fields):
    """Reasoning, text and finish reason, which streaming must not change."""

    def joined(choices):
        parts = [c.get("message") or c.get("delta") or {"content": c.get("text")} for c in choices]
        texts = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning", "content"))
        return *texts, choices[-1]["finish_reason"]

    whole = joined(reply(server, **fields)["choices"])
    assert joined([chunk["choices"][0] for chunk in chunks(server, **fields)]) == whole
    return whole


def prompt_of(server, **fields):
    tokens = server.http.post("/tokenize", json={"messages": HI, **fields}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "medium", "verbosity": "low"},
        {"max_tokens": -1},
        {"max_completion_tokens": -1},
        {"prompt": HI_PROMPT, "max_tokens": -1},
    ],
    ids=ascii,
)
def test_fields_that_leave_the_reply_as_it_is(server, fields):
    assert said(server, **fields) == ("", HI_REPLY, "stop")


def test_the_template_is_given_effort_and_verbosity(thinker):
    assert "\nhighlow<|" in prompt_of(thinker, reasoning_effort="high", verbosity="low")
    assert "\nhigh<|" in prompt_of(thinker, reasoning={"effort": "high"})


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
        {"reasoning_effort": "high", **NO_THINKING},
    ],
    ids=ascii,
)
def test_every_way_to_turn_thinking_off(thinker, switch):
    assert prompt_of(thinker, **switch).endswith("</think>\n")
    assert said(thinker, max_tokens=2, **APPLES, **switch) == ("", " apple apple", "length")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"enable_thinking": True, "think": False}, "enable_thinking"),
        ({"enable_thinking": True, **NO_THINKING}, "enable_thinking"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"prompt": "a", "enable_thinking": True}, "enable_thinking"),
        ({"prompt": "a", "continue_final_message": True}, "continue_final_message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "truncation_side"),
        ({"skip_special_tokens": "no"}, "skip_special_tokens"),
        ({"priority": "high"}, "priority"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"cache_salt": "\ud83d"}, "cache_salt"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
    ],
    ids=ascii,
)
def test_what_cannot_be_honoured_is_named(server, fields, param):
    assert refusal(send(server, **fields))["param"] == param


def test_a_clamped_max_tokens_is_a_ceiling(thinker):
    full = reply(thinker, max_tokens=32000, **APPLES)
    assert (full["choices"][0]["finish_reason"], full["usage"]["total_tokens"]) == ("length", 64)
    assert said(thinker, prompt=HI_PROMPT, max_tokens=32000) == ("", HI_REPLY, "stop")
    error = refusal(send(thinker, prompt=[5] * 64, max_tokens=32000))
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("extra", [{}, {"add_generation_prompt": False}], ids=ascii)
def test_the_final_message_is_continued(server, extra):
    messages = [
        {"role": "user", "content": "Count to five."},
        {"role": "assistant", "content": "One, two,"},
    ]
    fields = {"messages": messages, "continue_final_message": True, "max_tokens": 6, **extra}
    assert said(server, **fields) == ("", " three, four, five,", "length")
    assert reply(server, **fields)["usage"]["prompt_tokens"] == 38


def test_a_chat_without_its_generation_prompt(server):
    closed = HI_PROMPT.removesuffix("<|im_start|>assistant\n")
    assert prompt_of(server, add_generation_prompt=False) == closed
    as_chat = said(server, add_generation_prompt=False, max_tokens=4)
    assert as_chat == said(server, prompt=closed, max_tokens=4)


def test_allowed_tools_are_the_only_ones_called_and_all_are_shown(server):
    def tool(name, **more):
        return {"type": "function", "function": {"name": name, **more}}

    def allowing(name):
        allowed = {"mode": "required", "tools": [tool(name)]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    fields = {"tools": [tool("tide"), tool("lamp")], "parallel_tool_calls": False}
    shown = reply(server, tool_choice="required", max_tokens=1, **fields)["usage"]["prompt_tokens"]
    for name in ("tide", "lamp"):
        answer = reply(server, tool_choice=allowing(name), **fields)
        [choice] = answer["choices"]
        assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == [name]
        assert (choice["finish_reason"], answer["usage"]["prompt_tokens"]) == ("tool_calls", shown)
    assert refusal(send(server, tool_choice=allowing("bell"), **fields))["param"] == "tool_choice"


def test_thinking_and_refusal_parts_are_read_as_reasoning_and_text(server):
    def after(**turn):
        answer = reply(server, messages=[*HI, {"role": "assistant", **turn}, *HI], max_tokens=4)
        return answer["choices"], answer["usage"]["prompt_tokens"]

    parts = [{"type": "thinking", "thinking": "Better not."}, {"type": "refusal", "refusal": "No."}]
    assert after(content=parts) == after(content="No.", reasoning_content="Better not.")


def test_stop_strings_wait_for_the_end_of_the_reasoning(thinker):
    fields = {"max_tokens": 4, "stop": ["apple"], **APPLES}
    assert said(thinker, **fields) == ("apple apple apple apple", "", "length")
    assert said(thinker, **fields, **NO_THINKING) == ("", " ", "stop")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "<|im_start|>user"}, f"{HI_REPLY}\n"),
        ({"stop": "\n<|im_start|>"}, HI_REPLY),
        ({"stop": "?<|im_end|>"}, HI_REPLY[:-1]),
        ({"stop": "?<|im_end|>", "ignore_eos": False}, HI_REPLY[:-1]),
        ({"stop": "?\nuser"}, HI_REPLY[:-1]),  # as the client sees the text
        ({"stop": "<|im_start|>user", "skip_special_tokens": False}, f"{HI_REPLY}<|im_end|>\n"),
        ({"stop": "<|im_start|>us", "include_stop_str_in_output": True}, f"{HI_REPLY}\nus"),
        ({"stop": "an I h", "include_stop_str_in_output": True}, "Hello! How can I h"),
        ({"ignore_eos": False, "skip_special_tokens": False}, HI_REPLY),
        (
            {"ignore_eos": False, "skip_special_tokens": False, "include_stop_str_in_output": True},
            f"{HI_REPLY}<|im_end|>",
        ),
    ],
    ids=ascii,
)
def test_stops_and_special_tokens(server, fields, text):
    fields = {"prompt": HI_PROMPT, "max_tokens": 20, "ignore_eos": True, **fields}
    assert said(server, **fields) == ("", text, "stop")


def test_a_seed_of_minus_one_is_no_seed(server):
    def texts(seed):
        choices = reply(server, seed=seed, n=3, temperature=2, max_tokens=8)["choices"]
        return [choice["message"]["content"] for choice in choices]

    assert texts(-1) != texts(-1)
    assert texts(-7) == texts(-7)


def test_a_prompt_is_truncated_to_its_last_tokens(server, thinker):
    tokens = server.http.post("/tokenize", json={"messages": HI}).json()["tokens"]
    expected = said(server, prompt=tokens[-9:], max_tokens=4)
    for prompt in ({}, {"prompt": HI_PROMPT}, {"prompt": tokens}):
        assert said(server, truncate_prompt_tokens=9, max_tokens=4, **prompt) == expected
    long = {"prompt": " word" * 100_000 + " end", "max_tokens": 4, "echo": True, **APPLES}
    [choice] = reply(thinker, truncate_prompt_tokens=-1, **long)["choices"]
    assert choice["text"] == " word" * 59 + " end" + " apple" * 4


@pytest.mark.parametrize("route", [{}, {"prompt": "Say:"}], ids=["chat", "completion"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["red", "a | b"], r"red|a \| b"),
        ("regex", r"[0-9]{3}-[a-c]{2}", r"[0-9]{3}-[a-c]{2}"),
        ("grammar", 'root ::= "<" ("x" | "y") ">"', "<[xy]>"),
        ("grammar", 'start: "(" /[pq]/ ")"', r"\([pq]\)"),
        ("json", {"enum": [17, "no"]}, '17|"no"'),
    ],
)
def test_structured_outputs_and_their_older_names(server, route, kind, value, pattern):
    _, text, reason = said(server, structured_outputs={kind: value}, **route)
    assert re.fullmatch(pattern, text) and reason == "stop"
    assert said(server, **{f"guided_{kind}": value}, **route) == ("", text, "stop")


@pytest.mark.parametrize(("asked", "given"), [("auto", "default"), ("flex", "flex")])
def test_replies_have_the_fields_of_openais_types(server, asked, given):
    fields = {"service_tier": asked, "max_tokens": 2, "logprobs": True}
    whole = ChatCompletion.model_validate(reply(server, **fields))
    stream = list(map(ChatCompletionChunk.model_validate, chunks(server, **fields)))
    assert {each.service_tier for each in (whole, *stream)} == {given}
    for part in (whole.choices[0].message, whole.choices[0].logprobs, stream[0].choices[0].delta):
        assert part.to_dict()["refusal"] is None
