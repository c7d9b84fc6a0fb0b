"""`/v1/messages`, on the wire and through the official client."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse

from tests.api.dialects import SCRIPT, WEATHER, message_events, message_of, saying
from tests.support import HI

TOOLS = [{"name": "weather", "input_schema": WEATHER}]
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
OPENED = SCRIPT.removeprefix("<think>\n")


@pytest.fixture(scope="module")
def client(mini):
    url = f"http://127.0.0.1:{mini.port}"
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages


def both_ways(mini, client, **fields):
    """The message, which the stream helper must put together too."""
    body = {"model": "mini", "messages": HI, "max_tokens": 200, "temperature": 0} | fields
    whole = message_of(mini.post("messages", body))
    events = message_events(mini.post("messages", body | {"stream": True}))
    names = [event["type"] for event in events]
    assert [names[0], *names[-2:]] == ["message_start", "message_delta", "message_stop"]
    assert events[-2]["timings"].keys() == whole["timings"].keys()
    with client.stream(model="mini", messages=HI, max_tokens=1, extra_body=body) as stream:
        streamed = stream.get_final_message()
    for block, same in zip(whole["content"], streamed.content, strict=True):
        assert all(getattr(same, key) == block[key] for key in block.keys() - {"id"})
    assert (streamed.stop_reason, streamed.stop_sequence) == ending(whole)
    usage = streamed.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == prompt_tokens(whole)
    return whole


def ending(message):
    return message["stop_reason"], message["stop_sequence"]


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def test_text_is_chats_answer_without_thinking(mini, client):
    chat = {"messages": [{"role": "system", "content": "Code."}, *HI], "max_tokens": 8}
    chat = mini.post("chat/completions", chat | {"temperature": 0, "think": False}).json()
    message = both_ways(mini, client, system="Code.", max_tokens=8)
    [text] = message["content"]
    assert text["text"] == chat["choices"][0]["message"]["content"]
    assert ending(message) == ("max_tokens", None)
    count = client.count_tokens(model="mini", messages=HI, system="Code.")
    assert count.input_tokens == prompt_tokens(message) == chat["usage"]["prompt_tokens"]


def test_thinking_text_and_calls(mini, client):
    message = both_ways(mini, client, tools=TOOLS, **THINKS, **saying(OPENED))
    thought, text, *calls = message["content"]
    assert (thought["thinking"], text["text"]) == ("Two cities.", "Let me look.")
    assert [call["input"] for call in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert ending(message) == ("tool_use", None)
    limit = message["usage"]["output_tokens"] - 6
    cut = both_ways(mini, client, tools=TOOLS, **THINKS, **saying(OPENED), max_tokens=limit)
    assert (cut["content"][-1]["input"], cut["stop_reason"]) == ({}, "max_tokens")


def test_omitted_thinking_is_not_shown(mini, client):
    thinking = {"type": "adaptive", "display": "omitted"}
    message = both_ways(mini, client, thinking=thinking, **saying("Hm.</think>Yes"))
    assert [block.get("thinking", block.get("text")) for block in message["content"]] == ["", "Yes"]


def test_a_forced_call_and_a_format(mini, client):
    choice = {"type": "tool", "name": "weather"}
    [call] = both_ways(mini, client, tools=TOOLS, tool_choice=choice)["content"]
    assert call["input"]["city"] in WEATHER["properties"]["city"]["enum"]

    class Switch(pydantic.BaseModel):
        on: bool

    # Enough tokens even if the model fills each gap in the JSON with whitespace.
    message = client.parse(model="mini", messages=HI, max_tokens=200, output_format=Switch)
    assert isinstance(message.parsed_output, Switch)


@pytest.mark.parametrize(
    ("stops", "text", "met"),
    [
        (["three", "wo"], "one t", "wo"),
        (["two", "e two"], "on", "e two"),
        (["four"], "one two three", None),
    ],
)
def test_the_stop_sequence_is_named(mini, client, stops, text, met):
    message = both_ways(mini, client, stop_sequences=stops, **saying("one two three"))
    assert message["content"][0]["text"] == text
    assert ending(message) == ("stop_sequence" if met else "end_turn", met)


def test_a_begun_turn_is_continued(mini, client):
    messages = [*HI, {"role": "assistant", "content": "def main("}]
    chat = {"messages": messages, "max_tokens": 8, "temperature": 0, "continue_final_message": True}
    [choice] = mini.post("chat/completions", chat).json()["choices"]
    [text] = both_ways(mini, client, messages=messages, max_tokens=8)["content"]
    assert text["text"] == choice["message"]["content"]


def test_claude_codes_changing_line_leaves_the_cache_alone(mini):
    def ask(mark):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={mark};"
        rules = {
            "type": "text",
            "text": "Keep it short. " * 30,
            "cache_control": {"type": "ephemeral"},
        }
        edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
        body = {"system": [{"type": "text", "text": line}, rules], "messages": HI, "max_tokens": 1}
        body |= {"context_management": {"edits": edits}, "metadata": {"user_id": mark}}
        return message_of(mini.post("messages?beta=true", body))["usage"]

    cold, warm = ask("1fdf3"), ask("6d579")
    assert warm["input_tokens"] <= 16 < cold["input_tokens"]
    assert warm["cache_read_input_tokens"] >= cold["input_tokens"] - 16


def test_a_failure_in_a_stream_raises(mini, client):
    broken = {"chat_template_kwargs": {"grammar": "start: missing"}}
    events = message_events(mini.post("messages", {"messages": HI, "stream": True, **broken}))
    assert [event["type"] for event in events] == ["message_start", "error"]
    with pytest.raises(anthropic.APIStatusError, match="schema could not be followed"):
        list(client.create(model="mini", messages=HI, max_tokens=9, stream=True, extra_body=broken))


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "'web_search_20250305', which"),
        ({"tools": [{"name": "w"}]}, "tools[0] has the type custom, which needs name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "not in tools"),
        (user({"type": "image"}), "messages[0].content[0] has the type 'image'"),
        (
            user({"type": "tool_result", "tool_use_id": "a", "content": [3]}),
            "content[0].content[0]",
        ),
        (user({"type": "text", "text": "a " * 5000}), "prompt is too long"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0] must have"),
        ({"messages": []}, "messages"),
        ({"system": 3}, "system must be"),
        ({"thinking": {"type": "maybe"}}, "thinking.type"),
        ({"mcp_servers": [{}]}, "mcp_servers is not implemented"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management is not"),
        ({"model": "claude"}, "there is no model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_name_their_cause(mini, fields, cause):
    reply = mini.post("messages", {"messages": HI, "max_tokens": 1, "stream": True} | fields)
    error = ErrorResponse.model_validate(reply.json()).error
    kinds = {400: "invalid_request_error", 404: "not_found_error"}
    assert error.type == kinds[reply.status_code] and cause in error.message
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
