"""Tool calls and reasoning, through the official client."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import HI


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


class Clock(pydantic.BaseModel):
    utc: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
WEATHER = (
    '<tool_call>\n{"name": "Weather", "arguments": {"city": "Zürich", "days": 2}}\n</tool_call>'
)
CLOCK = '<tool_call>\n{"name": "Clock", "arguments": {"utc": true}}\n</tool_call>'
SCRIPT = f"<think>\nTwo things.\n</think>\n\nLet me look.\n{WEATHER}\n{CLOCK}"


def request(variables=None, **settings):
    extra = {"chat_template_kwargs": variables}
    return {"model": "mini", "messages": HI, "seed": 1, "extra_body": extra, **settings}


def parts(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    assert getattr(message, "reasoning", None) == reasoning
    return reasoning, message.content or "", calls, choice.finish_reason


def both_ways(mini, **settings):
    """The parsed reply, which the stream helper must put together too."""
    completions = mini.openai.chat.completions
    whole = completions.parse(**request(**settings))
    with completions.stream(**request(**settings)) as stream:
        streamed = stream.get_final_completion()
    assert list(map(parts, streamed.choices)) == list(map(parts, whole.choices))
    return whole.choices


def test_reasoning_text_and_two_calls(mini):
    for choice in both_ways(mini, variables={"script": SCRIPT}, tools=TOOLS, n=2):
        assert parts(choice)[:2] == ("Two things.", "Let me look.")
        assert choice.finish_reason == "tool_calls"
        arguments = [call.function.parsed_arguments for call in choice.message.tool_calls]
        assert arguments == [Weather(city="Zürich", days=2), Clock(utc=True)]


@pytest.mark.parametrize("thought", ["", "<think>\nTwo things.\n</think>"])
def test_usage_counts_the_reasoning_with_its_tags(mini, thought):
    settings = request({"script": f"{thought}Yes."})
    settings["extra_body"]["return_token_ids"] = True
    reply = mini.openai.chat.completions.create(**settings)
    tokens = reply.choices[0].token_ids[: reply.usage.completion_tokens_details.reasoning_tokens]
    assert mini.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == thought


def test_a_calls_deltas(mini):
    settings = request({"script": SCRIPT}, tools=TOOLS, stream=True)
    choices = [chunk.choices[0] for chunk in mini.openai.chat.completions.create(**settings)]
    deltas = [call for choice in choices for call in choice.delta.tool_calls or ()]
    for index, name in enumerate(["Weather", "Clock"]):
        first, *others = [delta for delta in deltas if delta.index == index]
        assert (first.id[:5], first.type, first.function.name) == ("call_", "function", name)
        assert all((d.id, d.type, d.function.name) == (None, None, None) for d in others)
    assert len({delta.id for delta in deltas if delta.id}) == 2
    assert [c.finish_reason for c in choices if c.finish_reason] == ["tool_calls"]


def test_a_call_that_is_cut_finishes_with_length(mini):
    create, settings = (
        mini.openai.chat.completions.create,
        request({"script": WEATHER}, tools=TOOLS),
    )
    whole = create(**settings)
    assert whole.choices[0].message.content is None
    _, _, [(name, arguments)], reason = parts(
        create(**settings, max_tokens=whole.usage.completion_tokens - 6).choices[0]
    )
    assert (name, reason) == ("Weather", "length")
    assert '{"city": "Zürich", "days": 2'.startswith(arguments)


def test_none_neither_shows_nor_reads_tools(mini):
    create, script = mini.openai.chat.completions.create, {"script": "A <tool_call>{}"}
    plain = create(**request(script))
    none = create(**request(script, tools=TOOLS, tool_choice="none"))
    auto = create(**request(script, tools=TOOLS))
    assert none.choices == plain.choices
    assert none.usage.prompt_tokens == plain.usage.prompt_tokens < auto.usage.prompt_tokens


def test_required_and_named_calls_follow_their_schemas(mini):
    settings = {"tools": TOOLS, "n": 6, "variables": {"enable_thinking": False}, "temperature": 5}
    choices = both_ways(mini, tool_choice="required", parallel_tool_calls=False, **settings)
    named = {"type": "function", "function": {"name": "Weather"}}
    choices += both_ways(mini, tool_choice=named, **settings | {"n": 1})
    assert {(c.finish_reason, c.message.content) for c in choices} == {("tool_calls", None)}
    kinds = [type(call.function.parsed_arguments) for c in choices for call in c.message.tool_calls]
    assert (set(kinds[:6]), kinds[6:]) == ({Weather, Clock}, [Weather])


@pytest.mark.parametrize("forced", ["schema", "tool"])
def test_reasoning_comes_before_what_is_forced(mini, forced):
    [end] = mini.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
    settings = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    settings = {"response_format": Weather} if forced == "schema" else settings
    settings |= {"variables": {"enable_thinking": True}, "n": 2, "max_tokens": 200}
    settings |= {"logit_bias": {end: 100}, "temperature": 14}  # thinks for a few tokens
    choices = both_ways(mini, **settings)
    for choice in choices:
        calls = choice.message.tool_calls
        answer = choice.message.parsed if forced == "schema" else calls[0].function.parsed_arguments
        assert isinstance(answer, Weather)
    assert any(parts(choice)[0] for choice in choices)


def test_the_async_client_sends_a_calls_result_back(mini):
    async def converse():
        url = mini.openai.base_url
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            completions = client.chat.completions
            async with completions.stream(**request({"script": CLOCK}, tools=TOOLS)) as stream:
                first = await stream.get_final_completion()
            message = first.choices[0].message
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "12:00"}
            settings = request({"script": "Noon."}, tools=TOOLS, messages=[*HI, message, result])
            return first, await completions.parse(**settings)

    first, second = asyncio.run(converse())
    assert json.loads(first.choices[0].message.tool_calls[0].function.arguments) == {"utc": True}
    assert parts(second.choices[0]) == (None, "Noon.", [], "stop")
