"""What particular clients lean on."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import HI

ORIGIN = "https://app.example"


def test_usage_in_every_chunk_as_guidellm_asks(mini):
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "ignore_eos": True,
        "stop": None,
        "max_completion_tokens": 30,
    }
    *events, done = filter(None, mini.post("chat/completions", body).text.splitlines())
    usages = [json.loads(event.removeprefix("data: "))["usage"] for event in events]
    counts = [usage["completion_tokens"] for usage in usages]
    assert (done, counts[-1], counts) == ("data: [DONE]", 30, sorted(counts))
    assert len({usage["prompt_tokens"] for usage in usages}) == 1
    assert "cached_tokens" in usages[-1]["prompt_tokens_details"]


@pytest.mark.parametrize("tier", ["auto", "default", "flex", "scale", "priority", "fast"])
def test_every_service_tier_is_served(mini, tier):
    create = mini.openai.chat.completions.create
    assert create(model="mini", messages=HI, max_tokens=1, service_tier=tier).choices


def test_whole_numbers_may_be_written_as_data_frames_write_them(mini):
    body = {"messages": HI, "max_completion_tokens": 3.0, "n": 2.0, "ignore_eos": True}
    assert mini.post("chat/completions", body).json()["usage"]["completion_tokens"] == 6
    assert mini.post("chat/completions", body | {"n": 2.5}).json()["error"]["param"] == "n"


def test_completions_take_max_completion_tokens_too(mini):
    body = {"prompt": "a", "max_completion_tokens": 20, "ignore_eos": True}
    assert mini.post("completions", body).json()["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(
    ("field", "harmless", "value", "advice"),
    [
        ("mirostat", 0, 2, ""),
        ("repeat_penalty", 1.0, 1.1, ": use repetition_penalty"),
        ("max_new_tokens", None, 5, ": use max_tokens"),
        ("top_logprobs", 0, 5, " on this route"),
    ],
)
def test_another_servers_field_is_refused_if_it_matters(mini, field, harmless, value, advice):
    body = {"prompt": "a", "max_tokens": 1, "user": "ann"}
    assert mini.post("completions", body | {field: harmless}).status_code == 200
    error = mini.post("completions", body | {field: value}).json()["error"]
    assert (error["param"], error["message"]) == (field, f"{field} is not implemented{advice}")


def test_open_webuis_side_requests_leave_the_chats_prefix(mini):
    def ask(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8}
        return mini.post("chat/completions", body).json()["usage"]

    chat = "Tell me about lists. " * 20
    with ThreadPoolExecutor() as pool:
        first, *_ = pool.map(ask, [chat, *(f"{task}: {chat}" for task in ("Title", "Tags"))])
    assert ask(chat)["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - 16


def test_routes_that_are_out_of_scope_say_so(mini):
    with pytest.raises(openai.NotFoundError, match="compaction is not implemented"):
        mini.openai.responses.compact(model="mini", input="Hi")
    with pytest.raises(openai.BadRequestError, match="generates text, and cannot embed texts"):
        mini.openai.embeddings.create(model="mini", input="Hi")


def test_cors(mini):
    def preflight(origin):
        asked = {"access-control-request-method": "POST"}
        asked["access-control-request-headers"] = "authorization,x-stainless-os"
        return mini.http.options("/v1/chat/completions", headers={"origin": origin, **asked})

    allowed = preflight(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    for body in ({}, {"messages": HI, "max_tokens": 1, "stream": True}):
        headers = mini.post("chat/completions", body, headers={"origin": ORIGIN}).headers
        assert headers["access-control-allow-origin"] == ORIGIN
        assert "x-request-id" in headers["access-control-expose-headers"]
