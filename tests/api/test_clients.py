"""What particular clients lean on."""

import json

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


def test_routes_that_are_out_of_scope_say_so(mini):
    with pytest.raises(openai.NotFoundError, match="not implemented: use /v1/chat/completions"):
        mini.openai.responses.create(model="mini", input="Hi")
    with pytest.raises(openai.NotFoundError, match="embeddings are not implemented"):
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
