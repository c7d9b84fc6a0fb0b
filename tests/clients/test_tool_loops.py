"""Each client streams a call, runs the tool, and streams an answer that uses its result.

The first turn is made to call, since a small model seldom chooses to.
"""

import asyncio
import json
import os
from typing import Literal

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

MODEL, QUESTION, MAX_TOKENS = "local", "What is the weather in Oslo?", 80
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
ABOUT = {"name": "weather", "description": "Today's weather in a city."}
GREEDY = {"temperature": 0}
calls = []


def weather(city: Literal["Oslo"]) -> str:
    """Today's weather in a city."""
    calls.append(city)
    return f"The weather in {city} is foggy."


def check(streamed, final):
    assert calls == ["Oslo"]
    assert len(streamed) > 1 and "".join(streamed) == final
    assert "fog" in final.lower()


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def test_openai_chat():
    client, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA, "strict": True}}]
    ask = {"model": MODEL, "tools": tools, "max_tokens": MAX_TOKENS, **GREEDY}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.stream(messages=messages, **forced, **ask) as stream:
        turn = stream.get_final_completion().choices[0].message
    [call] = turn.tool_calls
    result = weather(**call.function.parsed_arguments)
    messages += [turn, {"role": "tool", "tool_call_id": call.id, "content": result}]
    with client.stream(messages=messages, tool_choice="none", **ask) as stream:
        streamed = [event.delta for event in stream if event.type == "content.delta"]
        check(streamed, stream.get_final_completion().choices[0].message.content)


def test_openai_responses():
    client, tools = openai.OpenAI().responses, [{"type": "function", "parameters": SCHEMA, **ABOUT}]
    ask = {"model": MODEL, "tools": tools, "max_output_tokens": MAX_TOKENS, **GREEDY}
    forced = {"type": "function", "name": "weather"}
    with client.stream(input=QUESTION, tool_choice=forced, **ask) as stream:
        first = stream.get_final_response()
    [call] = first.output
    output = weather(**json.loads(call.arguments))
    ask["input"] = [{"type": "function_call_output", "call_id": call.call_id, "output": output}]
    with client.stream(previous_response_id=first.id, tool_choice="none", **ask) as stream:
        streamed = [e.delta for e in stream if e.type == "response.output_text.delta"]
        check(streamed, stream.get_final_response().output_text)


def test_anthropic():
    client, messages = anthropic.Anthropic().messages, [{"role": "user", "content": QUESTION}]
    tools = [ABOUT | {"input_schema": SCHEMA}]
    ask = {"model": MODEL, "tools": tools, "max_tokens": MAX_TOKENS, "extra_body": GREEDY}
    forced = {"type": "tool", "name": "weather"}
    with client.stream(messages=messages, tool_choice=forced, **ask) as stream:
        turn = stream.get_final_message()
    [call] = turn.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with client.stream(messages=messages, tool_choice={"type": "none"}, **ask) as stream:
        check(list(stream.text_stream), stream.get_final_text())


@pytest.mark.parametrize("by_id", [False, True], ids=["whole history", "previous response"])
def test_agents_sdk(by_id):
    agents.set_tracing_disabled(True)

    async def run():
        settings = agents.ModelSettings(tool_choice="weather", max_tokens=MAX_TOKENS, **GREEDY)
        tools = [agents.function_tool(weather, is_enabled=lambda *_: not calls)]
        model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI())
        agent = agents.Agent("forecaster", model=model, tools=tools, model_settings=settings)
        result = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=by_id)
        events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        streamed = [event.delta for event in events if event.type == "response.output_text.delta"]
        return streamed, result.final_output

    check(*asyncio.run(run()))


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai(kind):
    def settings(context):
        choice = "none" if calls else ["weather"]
        limits = {"max_tokens": MAX_TOKENS, "parallel_tool_calls": False}
        version = {"anthropic-version": "2023-06-01"}  # with a later one it drops the temperature
        return {"tool_choice": choice, "extra_headers": version, **limits, **GREEDY}

    async def run():
        agent = pydantic_ai.Agent(kind(MODEL), tools=[weather], model_settings=settings)
        agent.instrument = False
        async with agent.run_stream(QUESTION) as result:
            streamed = [text async for text in result.stream_text(delta=True, debounce_by=None)]
            return streamed, await result.get_output()

    check(*asyncio.run(run()))


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_langchain(dialect):
    @wrap_model_call
    def call_once(request, handler):
        changes = {"tools": []} if calls else {"tool_choice": "weather"}
        return handler(request.override(**changes))

    ask = {"model": MODEL, "max_tokens": MAX_TOKENS, **GREEDY}
    if dialect == "messages":
        model = ChatAnthropic(base_url=os.environ["ANTHROPIC_BASE_URL"], **ask)
    else:
        url = os.environ["OPENAI_BASE_URL"]
        model = ChatOpenAI(base_url=url, use_responses_api=dialect == "responses", **ask)
    agent = create_agent(model, [weather], middleware=[call_once])
    events = list(
        agent.stream({"messages": [("user", QUESTION)]}, stream_mode=["messages", "values"])
    )
    chunks = [data[0] for mode, data in events if mode == "messages" and data[0].type != "tool"]
    check([chunk.text for chunk in chunks if chunk.text], events[-1][1]["messages"][-1].text)
