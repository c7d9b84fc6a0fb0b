"""LangChain against a running server: python with_langchain.py URL"""

import asyncio
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

MODEL, HELLO = "HuggingFaceTB/SmolLM2-135M-Instruct", "Hello! How can I help you today?"
SERVER = {"model": MODEL, "base_url": f"{sys.argv[1]}/v1", "api_key": "none", "temperature": 0}


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Oslo"]
    is_large: bool


@tool
def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Today's weather in a city."""
    return f"It rains in {city}."


chat = ChatOpenAI(**SERVER, max_tokens=60, max_retries=0, stream_usage=True)
reply = chat.invoke("Hi")
assert (reply.content, reply.usage_metadata["input_tokens"]) == (HELLO, 31)
first, *others = chat.stream("Hi")
streamed = sum(others, first)
assert (streamed.content, streamed.usage_metadata["input_tokens"]) == (HELLO, 31)
assert [reply.content for reply in asyncio.run(chat.abatch(["Hi"] * 3))] == [HELLO] * 3
assert chat.bind(logprobs=True).invoke("Hi").response_metadata["logprobs"]["content"]

for method in "json_schema", "function_calling":
    structured = chat.with_structured_output(Capital, method=method, strict=True)
    assert isinstance(structured.invoke("What is the capital of France?"), Capital)

question = HumanMessage("What is the weather in Oslo?")
calling = chat.bind_tools([weather], tool_choice="any", strict=True, parallel_tool_calls=False)
first, *others = calling.stream([question])
called = sum(others, first)
[call] = called.tool_calls
assert call["args"] == calling.invoke([question]).tool_calls[0]["args"]
after = chat.bind_tools([weather]).invoke([question, called, weather.invoke(call)])
assert after.content or after.tool_calls

plain = OpenAI(**SERVER, max_tokens=6)
texts = plain.batch(["Once upon a time", "1, 2, 3,"])
assert texts[0] and texts[0] == "".join(plain.stream("Once upon a time")) != texts[1]
print("LangChain works")
