"""Every dialect makes the same conversation of the same history. No server runs."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depthbatch.core.errors import RequestError
from depthbatch.server.dialects.chat import read_chat
from depthbatch.server.dialects.messages.request import read_messages_request, signature
from depthbatch.server.dialects.responses.request import ResponsesRequest
from tests.support import HI
from tests.text.templates import call, result, say, tool

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ARGUMENTS = '{"city": "Oslo"}'
CHAT = {
    "messages": [
        say("system", "Be brief."),
        *HI,
        say(
            "assistant", "Wait.", reasoning_content="Hm.", tool_calls=[call("a", "sky", ARGUMENTS)]
        ),
        result("a", "Rain"),
        say("user", "And?"),
    ],
    "tools": [tool("sky", description="Looks up.", parameters=SCHEMA)],
    "tool_choice": "required",
    "reasoning_effort": "high",
    "max_tokens": 5,
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        say("user", [{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        say("assistant", [{"type": "output_text", "text": "Wait."}], type="message", id="m"),
        {"type": "function_call", "call_id": "a", "name": "sky", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        say("user", "And?"),
    ],
    "tools": [
        {"type": "function", "name": "sky", "description": "Looks up.", "parameters": SCHEMA}
    ],
    "tool_choice": "required",
    "reasoning": {"effort": "high", "summary": "auto"},
    "max_output_tokens": 5,
}
MESSAGES = {
    "system": "x-anthropic-billing-header: cch=1;\nBe brief.",
    "messages": [
        *HI,
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "", "signature": signature("Hm.")},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "a", "name": "sky", "input": {"city": "Oslo"}},
            ],
        ),
        say(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "a", "content": "Rain"},
                {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
            ],
        ),
    ],
    "tools": [{"name": "sky", "description": "Looks up.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "output_config": {"effort": "high"},
    "max_tokens": 5,
}
DIALECTS = pytest.mark.parametrize(
    ("read", "body"),
    [(lambda fields: ResponsesRequest(fields).query, RESPONSES), (read_messages_request, MESSAGES)],
    ids=["responses", "messages"],
)


@DIALECTS
def test_the_query_is_chats(read, body):
    ours = {"depth": 2, "seed": 1, "workload": "background", "cache_salt": "s", "top_k": 3}
    ours["prompt_cache_key"] = "k"  # or a cache_control mark would stand for one
    query = read(body | ours)
    assert query == read_chat(CHAT | ours)[1]
    assert query.prompts[0].variables["reasoning_effort"] == query.params.reasoning_effort == "high"


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@DIALECTS
@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, True, 3, "", "\ud83d", [], [[]], {}, [{}], {"type": []}]))
def test_a_wrong_value_anywhere_is_read_or_refused(read, body, data, wrong):
    body = json.loads(json.dumps(body))
    spots = list(places(body))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    parent[key] = wrong
    try:
        assert read(body).prompts[0].messages
    except RequestError as error:
        assert error.status == 400 and error.param
