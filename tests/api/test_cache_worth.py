"""Which conversations a server's full cache keeps."""

import itertools

import pytest

from tests.api.dialects import SCRIPTING, WEATHER, call_text, record_of, saying
from tests.observe.helpers import fresh_prompt
from tests.server.every_dialect import asking
from tests.server.running import serving
from tests.text.templates import THINKING, with_tag_tokens

CACHE, CHAT = 1600, "chat/completions"
_salts = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = with_tag_tokens(tmp_path_factory.mktemp("model"), THINKING)
    with serving(model, "--kv-cache-tokens", str(CACHE), patch=SCRIPTING) as running:
        yield running


def kept_share(server, route, body, times, workload="interactive"):
    """Of a prompt, after other prompts have filled the cache so many times."""
    body = body | {"cache_salt": str(next(_salts))}
    assert server.post(route, body).status_code == 200
    others = [fresh_prompt(160) for _ in range(round(times * CACHE / 160))]
    flush = {"prompt": others, "max_tokens": 1, "depth": 4, "workload": workload}
    assert server.post("completions", flush).status_code == 200
    id = server.post(route, body).headers["x-request-id"]
    record = record_of(server, id)
    return record["prompt_tokens"], record["cached_tokens"] / record["prompt_tokens"]


def test_a_conversation_outlives_background_prompts(server):
    body = asking(CHAT, " a" * 990, 1)
    length, share = kept_share(server, CHAT, body, 3, "background")
    assert length >= 1000 and share >= 0.98


def test_among_equals_a_cache_key_keeps_a_prefix_longer(server):
    def share(route, **fields):
        return kept_share(server, route, asking(route, " a" * 100, 1, **fields), 1.1)[1]

    system = {"type": "text", "text": "Be brief."}
    assert share("messages", system=[system]) == 0
    assert share("messages", system=[system | {"cache_control": {"type": "ephemeral"}}]) > 0.85
    assert share("responses", prompt_cache_key="task 1") > 0.85
    assert share(CHAT, prompt_cache_key="task 2") > 0.85


def test_so_does_a_reply_that_calls_a_tool(server):
    def share(script):
        tool = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
        body = asking(CHAT, " a" * 100, 60, tools=[tool], **saying(script))
        return kept_share(server, CHAT, body, 1.5)[1]

    assert share("No.") == 0 and share(call_text("weather", city="Oslo")) > 0.85
