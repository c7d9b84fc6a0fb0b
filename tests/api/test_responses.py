"""`/v1/responses`, on the wire and through the official client."""

import json
import re

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList

from depthbatch.server.dialects.responses.tools import InputReader
from tests.api.dialects import (
    SCRIPT,
    WEATHER,
    call_text,
    record_of,
    response_events,
    response_of,
    saying,
)
from tests.support import HI

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
SHORT = {"input": "Hi", "max_output_tokens": 8, "temperature": 0}


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def both_ways(mini, **body):
    """The response, and the events of a stream that must end in the same one."""
    whole = response_of(mini.post("responses", body))
    events = response_events(mini.post("responses", body | {"stream": True}))
    last = events[-1]["response"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert without_ids(last["output"]) == without_ids(whole["output"])
    assert mini.http.get(f"/v1/responses/{last['id']}").json() == last
    for item in last["output"]:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(deltas) == text
    return whole, events


def test_text_is_chats_answer_with_its_logprobs(mini):
    chat = {"messages": [{"role": "system", "content": "Code."}, *HI], "max_tokens": 8}
    settings = {"seed": 3, "top_logprobs": 2, "prompt_cache_key": "mine"}
    chat = mini.post("chat/completions", chat | settings | {"logprobs": True}).json()
    body = {"instructions": "Code.", "input": "Hi", "max_output_tokens": 8, **settings}
    response, events = both_ways(mini, **body, include=["message.output_text.logprobs"])
    [item], [choice] = response["output"], chat["choices"]
    assert item["content"][0]["text"] == choice["message"]["content"]
    assert item["content"][0]["logprobs"] == choice["logprobs"]["content"]
    streamed = [entry for e in events if "delta" in e for entry in e["logprobs"]]
    assert streamed == choice["logprobs"]["content"]
    assert (response["status"], item["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["usage"]["total_tokens"] == chat["usage"]["total_tokens"]
    assert response["timings"].keys() == chat["timings"].keys()


def test_reasoning_text_and_calls_in_the_order_of_their_events(mini):
    response, events = both_ways(mini, input="Hi", tools=TOOLS, **saying(SCRIPT))
    thought, text, *calls = response["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Two cities."}]
    assert text["content"][0]["text"] == "Let me look."
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Zürich", "Oslo"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    names = " ".join(event["type"].removeprefix("response.") for event in events)
    said = "content_part.added ({0}.delta )+{0}.done content_part.done"
    called = "(function_call_arguments.delta )+function_call_arguments.done"
    items = said.format("reasoning_text"), said.format("output_text"), called, called
    items = "".join(f"output_item.added {item} output_item.done " for item in items)
    assert re.fullmatch(f"created in_progress {items}completed", names)


def test_a_history_has_the_same_prompt_however_it_is_sent(mini):
    client = mini.openai.responses
    ask = {"model": "mini", "tools": TOOLS}
    with client.stream(input="Hi", **ask, instructions="Old.", extra_body=saying(SCRIPT)) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        for call in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ways = [
        {"input": results, "previous_response_id": first.id},
        {"input": [*HI, *mini.http.get(f"/v1/responses/{first.id}").json()["output"], *results]},
        {"input": [*HI, *references, *results]},
    ]
    replies = [client.create(**way, **ask, max_output_tokens=6, temperature=0) for way in ways]
    counts = {client.input_tokens.count(**way, **ask).input_tokens for way in ways}
    assert counts == {reply.usage.input_tokens for reply in replies} and len(counts) == 1
    assert len({reply.output_text for reply in replies}) == 1
    assert replies[-1].usage.input_tokens_details.cached_tokens >= min(counts) - 16

    page = mini.http.get(f"/v1/responses/{replies[0].id}/input_items?limit=2").json()
    assert ResponseItemList.model_validate(page).has_more
    listed = list(client.input_items.list(replies[0].id, limit=2, order="asc"))
    ResponseItemList.model_validate(page | {"data": [item.to_dict() for item in listed]})
    assert [item.id for item in listed[1:5]] == [item.id for item in first.output]
    assert (len(listed), listed[0].content[0].text, listed[-1].id) == (7, "Hi", page["first_id"])

    client.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="expired or been deleted"):
        client.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match="no stored response") as refusal:
        client.create(**ways[0], **ask)
    assert refusal.value.code == "previous_response_not_found"
    later = client.create(input="And?", previous_response_id=replies[0].id, max_output_tokens=1)
    assert len(list(client.input_items.list(later.id))) == 9


def test_custom_and_namespaced_tools(mini):
    tools = [{"type": "namespace", "name": "sky", "description": "Up.", "tools": TOOLS}]
    tools.append({"type": "custom", "name": "run"})
    text = 'print("a\\b")\n😀'
    script = call_text("run", input=text) + call_text("sky.weather", city="Oslo")
    custom, function = both_ways(mini, input="Hi", tools=tools, **saying(script))[0]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", text)
    assert (function["namespace"], function["name"]) == ("sky", "weather")
    format = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|no"}
    forced = {"tools": [{"type": "custom", "name": "run", "format": format}], "seed": 1}
    forced |= {"tool_choice": {"type": "custom", "name": "run"}, "reasoning": {"effort": "none"}}
    [call] = both_ways(mini, input="Hi", **forced)[0]["output"]
    assert re.fullmatch(format["definition"], call["input"])


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_text_is_the_same_however_it_is_cut(text, is_ascii, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=is_ascii), InputReader()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == text


def test_parse(mini):
    class Switch(pydantic.BaseModel):
        on: bool

    ask = {"model": "mini", "input": "Hi", "reasoning": {"effort": "none"}}
    response = mini.openai.responses.parse(**ask, text_format=Switch)
    assert isinstance(response.output_parsed, Switch)
    assert response_of(mini.http.get(f"/v1/responses/{response.id}"))["text"]["format"]["strict"]


def test_ids_are_ours_and_explain_finds_them(mini):
    reply = mini.post("responses", SHORT)
    id = reply.json()["id"]
    assert id == reply.headers["x-request-id"]
    assert record_of(mini, id)["route"] == "/v1/responses"
    for chosen in ("mine", id):
        again = mini.post("responses", SHORT | {"store": False}, headers={"x-request-id": chosen})
        assert (again.headers["x-request-id"] == chosen) == (chosen == "mine")
        assert re.fullmatch("resp_[0-9a-f]{32}", again.json()["id"]) and again.json()["id"] != id
        assert mini.http.get(f"/v1/responses/{again.json()['id']}").status_code == 404


def test_a_failure_in_a_stream_raises_and_is_stored(mini):
    broken = {"chat_template_kwargs": {"grammar": "start: missing"}}
    *_, error, last = response_events(mini.post("responses", SHORT | broken | {"stream": True}))
    assert (error["code"], last["type"]) == ("grammar_failed", "response.failed")
    assert mini.openai.responses.retrieve(last["response"]["id"]).status == "failed"
    with pytest.raises(openai.APIError, match="schema could not be followed"):
        list(mini.openai.responses.create(input="Hi", stream=True, extra_body=broken))


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
BAD_SCHEMA = {"type": "json_schema", "name": "x", "schema": {"type": "no such"}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search', which is not implemented"),
        ({"tools": [{"type": "function"}]}, "tools[0]", "needs name"),
        ({"tools": [{"type": "custom", "name": "a", "format": LARK}]}, "tools[0].format", "lark"),
        ({"tools": [TOOLS[0] | {"description": float("nan")}]}, "tools", "NaN"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": TOOLS, "top_logprobs": 1}, "include", "beside tools"),
        ({"input": [IMAGE]}, "input[0].content[0]", "input_image"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]", "needs call_id"),
        ({"input": [{"id": "msg_0_0"}]}, "input[0]", "no stored response has the item"),
        ({"input": [3]}, "input[0]", "must be an object"),
        ({"input": []}, "input", "at least one"),
        ({"input": "\ud83d"}, "input", "surrogate"),
        ({"input": "a " * 5000}, "input", "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "maximum context length"),
        ({"text": {"format": BAD_SCHEMA}}, "text.format", "cannot be used"),
        ({"previous_response_id": "\ud83d"}, "previous_response_id", ""),
        ({"conversation": "conv_1"}, "conversation", "not implemented"),
        ({"n": 2}, "n", "not implemented"),
        ({"prompt_cache_key": 1}, "prompt_cache_key", "string"),
        ({"background": True, "store": False}, "background", "store is false"),
        ({"background": True, "temperature": -1}, "temperature", "from 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_name_their_cause(mini, fields, param, cause):
    reply = mini.post("responses", SHORT | {"stream": True} | fields)
    error = reply.json()["error"]
    assert reply.status_code in (400, 404)
    assert error["param"] == param and cause in error["message"]


def test_the_deltas_have_the_logprobs_of_last_tokens_that_make_no_text(mini):
    stop = " two three four five six seven eight nine ten"
    body = {"input": "Hi", "include": ["message.output_text.logprobs"], "stop": stop}
    body |= saying(f"one{stop}")
    [whole] = mini.post("responses", body).json()["output"][0]["content"]
    lines = mini.post("responses", body | {"stream": True}).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    deltas = [each for each in events if each["type"] == "response.output_text.delta"]
    assert "".join(each["delta"] for each in deltas) == whole["text"] == "one"
    assert [entry for each in deltas for entry in each["logprobs"]] == whole["logprobs"]
    assert len(whole["logprobs"]) >= 10
