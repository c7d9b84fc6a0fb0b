"""LiteLLM against a running server: python with_litellm.py URL"""

import asyncio
import json
import os
import sys
import time
from typing import Literal

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it downloads a price list

import litellm
from pydantic import BaseModel

MODEL, HELLO = "HuggingFaceTB/SmolLM2-135M-Instruct", "Hello! How can I help you today?"
SERVER = {"api_base": f"{sys.argv[1]}/v1", "api_key": "none"}
HI = [{"role": "user", "content": "Hi"}]


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


def error_of(**settings):
    try:
        litellm.completion(**settings)
    except Exception as error:
        return type(error)


def check_chat(provider):
    model = {"model": f"{provider}/{MODEL}", "temperature": 0, **SERVER}
    hi = {"messages": HI, "max_tokens": 60, **model}
    assert litellm.completion(**hi).choices[0].message.content == HELLO
    assert asyncio.run(litellm.acompletion(**hi)).choices[0].message.content == HELLO
    chunks = litellm.completion(**hi, stream=True, stream_options={"include_usage": True})
    whole = litellm.stream_chunk_builder(list(chunks))
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (HELLO, 31)
    reply = litellm.completion(**hi, response_format=Place)
    Place.model_validate_json(reply.choices[0].message.content)

    function = {"name": "weather", "parameters": Place.model_json_schema()}
    function["parameters"]["additionalProperties"] = False
    tools = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    chunks = litellm.completion(**hi, **tools, tool_choice="required", stream=True)
    [choice] = litellm.stream_chunk_builder(list(chunks)).choices
    assert choice.finish_reason == "tool_calls"
    Place.model_validate_json(choice.message.tool_calls[0].function.arguments)
    assert litellm.text_completion(prompt="1, 2, 3,", max_tokens=4, **model).choices[0].text

    assert error_of(**hi | {"max_tokens": 9000}) is litellm.ContextWindowExceededError
    assert error_of(**hi | {"model": f"{provider}/other"}) is litellm.NotFoundError
    assert error_of(**hi | {"top_p": 7}) is litellm.BadRequestError


def check_batch(provider):
    server, route = {"custom_llm_provider": provider, **SERVER}, "/v1/chat/completions"
    body = {"model": MODEL, "messages": HI, "temperature": 0}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": route, "body": body})
    file = litellm.create_file(file=("in.jsonl", line.encode()), purpose="batch", **server)
    job = litellm.create_batch("24h", route, file.id, **server)
    while job.status in ("validating", "in_progress", "finalizing"):
        time.sleep(0.5)
        job = litellm.retrieve_batch(job.id, **server)
    result = json.loads(litellm.file_content(file_id=job.output_file_id, **server).content)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == HELLO


litellm.suppress_debug_info = True
for provider in "openai", "hosted_vllm":
    check_chat(provider)
    check_batch(provider)
print("LiteLLM works")
