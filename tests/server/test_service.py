"""What the frontend hands to the engine, and what it refuses first. No engine runs."""

import asyncio
import json

import pytest

from depthbatch import LLM
from depthbatch.core.config import ConfigFile
from depthbatch.core.errors import RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.server.access import Access, Caller
from depthbatch.server.exchange import CHAT_ROUTE, COMPLETION_ROUTE, Exchange
from depthbatch.server.models import Models, ServedModel
from depthbatch.server.service import Service
from tests.support import HI, OURO_MINI


@pytest.fixture(scope="module")
def service():
    intake = LLM(OURO_MINI)._intake
    models = Models([ServedModel(0, ["mini"], intake, intake.template)])
    return Service(None, models, Access(ConfigFile(), None), EngineOptions(max_num_seqs=4))


def prepared(service, **body):
    route = CHAT_ROUTE if "messages" in body else COMPLETION_ROUTE
    exchange = Exchange("id", route, Caller("key"), body=json.dumps(body).encode())
    asyncio.run(service.prepare(exchange))
    return exchange


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ["a"] * 1025}, "1 to 1024, not 1025"),
        ({"prompt": ["a"] * 9, "n": 128}, "1 to 1024, not 1152"),
        ({"prompt": ["a"] * 261}, "261 sequences.*holds 260"),
        ({"prompt": ["a"] * 250, "logprobs": 20, "max_tokens": 200}, "1,050,000 logprobs"),
    ],
)
def test_too_many_prompts_are_refused_before_any_is_tokenized(service, monkeypatch, body, cause):
    monkeypatch.setattr(service.models.usual().tokenizer, "encode", pytest.fail)
    with pytest.raises(RequestError, match=cause):
        prepared(service, **body)


@pytest.mark.parametrize(
    "prompts", [{"prompt": ["a", "b"]}, {"messages": HI}], ids=["completions", "chat"]
)
def test_every_choice_has_its_requests_priority_salt_and_parent(service, prompts):
    def seen(**fields):
        requests = [choice.request for choice in prepared(service, n=2, **fields).choices]
        [shared] = {(r.owner, r.priority, r.cache_salt, r.parent_id) for r in requests}
        return shared

    *first, first_parent = seen(priority=-5, cache_salt="north", **prompts)
    *second, second_parent = seen(**prompts)
    assert (first, second) == (["key", -5, "north"], ["key", 0, ""])
    assert first_parent != second_parent


def test_a_body_is_logged_without_its_salt(service):
    exchange = prepared(service, cache_salt='no"rth', prompt="a")
    assert json.loads(exchange.body_for_log(1000)) == {"cache_salt": "...", "prompt": "a"}
    assert exchange.body_for_log(18) == '{"cache_salt": "..."'
