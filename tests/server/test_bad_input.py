"""Bad input gets an OpenAI-shaped 400 that names its cause, and harms nobody."""

import dataclasses

import pytest

from depthbatch import SamplingParams
from depthbatch.server.bodies import MAX_BODY_BYTES
from tests.support import HI, HI_REPLY

HALF = "\ud83d"


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"abc": 1}),
        ("logit_bias", {"49152": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {"5": float("nan")}),
        ("logit_bias", dict.fromkeys(map(str, range(1025)), 1)),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [1.5]),
        ("seed", 2**64),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", -1),
        ("temperature", "0"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("n", 0),
        ("n", 129),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("max_completion_tokens", -2),
        ("max_tokens", -2),
        ("min_tokens", 9000),
        ("repetition_penalty", 0),
        ("top_logprobs", 21),
        ("stop", [""]),
        ("stop", ["a"] * 65),
        ("stream", "yes"),
        ("depth", 2),
        ("exit_threshold", 0.5),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", [tool(name="a b")]),
        ("tools", [tool(parameters={"type": "string"})]),
        ("tools", [tool(), tool()]),
        ("tools", [tool(name=f"f{index}") for index in range(513)]),
        ("tool_choice", "required"),
        ("response_format", {"type": "yaml"}),
        ("echo", True),
        ("moderation", {"model": "any"}),
        ("messages", HI * 10_001),
        ("messages", [{"role": "assistant", "tool_calls": [tool(arguments="[" * 101)]}]),
        ("messages", []),
        ("messages", ["Hi"]),
        ("messages", [{"role": "wizard", "content": "Hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": HALF}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_chat_fields(server, field, value):
    error = refusal(server.post("chat/completions", {"messages": HI, "stream": True, field: value}))
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [-1], [49152], [1, "a"], [True], HALF, 5], ids=ascii
)
def test_bad_prompts(server, prompt):
    assert refusal(server.post("completions", {"prompt": prompt}))["param"] == "prompt"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"{}", b"\xff\xfe\xfd", b"[" * 100_000], ids=len
)
def test_bad_bodies(server, body):
    assert refusal(server.http.post("/v1/completions", content=body))["message"]


@pytest.mark.parametrize(
    ("value", "count", "limit"),
    [
        (b"[],", 5_000_000, "250,000 strings, lists and objects"),
        (b'"",', 5_000_000, "250,000 strings, lists and objects"),
        (b"1,", 7_000_000, "2,000,000 values"),
        (b"[", 100, "100 levels"),
    ],
    ids=str,
)
def test_json_that_would_take_long_to_parse(server, value, count, limit):
    body = b'{"prompt": "a", "unknown": [' + value * count + b"1]}"
    assert limit in refusal(server.http.post("/v1/completions", content=body))["message"]


def test_a_forced_tool_that_cannot_be_called_is_named(server):
    tools = [tool(), tool(name="g", parameters={"properties": {"x": {"type": "wizard"}}})]
    for choice, param, cause in [
        ("required", "tools", "tool g cannot be used"),
        (tool(name="h"), "tool_choice", "'h', which is not in tools"),
    ]:
        body = {"messages": HI, "tools": tools, "tool_choice": choice}
        error = refusal(server.post("chat/completions", body))
        assert error["param"] == param and cause in error["message"]


def test_the_edge_of_the_context(server):
    error = refusal(server.post("chat/completions", {"messages": HI, "max_tokens": 8162}))
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 8192" in error["message"]
    assert "8193: 31 in the prompt and 8162" in error["message"]


@pytest.mark.parametrize("words", [9000, 1_000_000])
def test_an_oversized_prompt_is_blamed_before_the_stream_begins(server, words):
    body = {"messages": [{"role": "user", "content": " word" * words}], "stream": True}
    error = refusal(server.post("chat/completions", body))
    assert (error["code"], "The prompt has" in error["message"]) == (
        "context_length_exceeded",
        True,
    )


def test_limits_and_routes(server):
    pieces = (b" " * (1 << 20) for _ in range(MAX_BODY_BYTES // (1 << 20) + 1))
    assert "limit" in refusal(server.http.post("/v1/completions", content=pieces), 413)["message"]
    assert "1024" in refusal(server.post("completions", {"prompt": ["a"] * 1025}))["message"]
    many = {"messages": HI, "n": 128, "logprobs": True}
    assert refusal(server.post("chat/completions", many))["param"] == "logprobs"
    refusal(server.http.get("/v1/completions"), 405)
    refusal(server.post("nothing", {}), 404)


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_no_value_in_any_field_gives_a_500_or_harms_a_neighbour(server, route):
    fields = [field.name for field in dataclasses.fields(SamplingParams)]
    fields += ["model", "stream_options", "chat_template_kwargs", "top_logprobs", "user", HALF]
    fields += ["echo", "response_format", "tools", "tool_choice", "parallel_tool_calls"]
    values = [HALF, [HALF], {HALF: HALF}, [[]], [None], {}, 10**40, 2**31, -0.0, 1e-320, False]
    for field in fields:
        for value in values:
            body = {"prompt": [5], "messages": HI, "max_tokens": 1, field: value}
            assert server.post(route, body).status_code in (200, 400, 404), ascii(body)
    reply = server.post("chat/completions", {"messages": HI, "temperature": 0}).json()
    assert reply["choices"][0]["message"]["content"] == HI_REPLY
