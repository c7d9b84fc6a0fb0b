"""Every route that the server has, with bodies drawn from OpenAI's schemas and from ours."""

import json
import random
import re
from collections import Counter
from urllib.parse import quote

import pytest
from openai import types
from openai.types import chat
from openai.types.batch_create_params import BatchCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from depthbatch import SamplingParams
from depthbatch.server.dialects.chat import ChatBody
from depthbatch.server.dialects.completions import CompletionBody
from depthbatch.server.exchange import ENCODING_ROUTES
from depthbatch.server.tokens import DetokenizeBody, TokenizeBody
from tests.faults.shapes import ODD, draw_fields, fields_of
from tests.support import HI

OPEN = {"/health", "/health/live", "/dashboard"}
LINE = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
QUERIES = "after", "limit", "order", "purpose", "since", "until", "against", "workload"
WORDS = [
    "1",
    "0",
    "-1",
    "9" * 5000,
    "1e999",
    "nan",
    "5m",
    "asc",
    "\0",
    "..",
    "é",
    "%ff",
    "0001-01-01",
]


def ours(body):
    return {name: field.annotation for name, field in body.model_fields.items()}


SAMPLING = fields_of(SamplingParams)
SCHEMAS = {
    "/v1/chat/completions": SAMPLING | ours(ChatBody) | fields_of(ChatParams),
    "/v1/completions": SAMPLING | ours(CompletionBody) | fields_of(CompletionParams),
    "/v1/batches": fields_of(BatchCreateParams),
    "/tokenize": ours(TokenizeBody) | {"messages": fields_of(ChatParams)["messages"]},
    "/detokenize": ours(DetokenizeBody) | {"tokens": list[int]},
}
REPLIES = {
    ("POST", "/v1/chat/completions"): chat.ChatCompletion,
    ("POST", "/v1/completions"): types.Completion,
    ("POST", "/v1/batches"): types.Batch,
    ("POST", "/v1/batches/{id}/cancel"): types.Batch,
    ("GET", "/v1/batches/{id}"): types.Batch,
    ("POST", "/v1/files"): types.FileObject,
    ("GET", "/v1/files/{id}"): types.FileObject,
    ("DELETE", "/v1/files/{id}"): types.FileDeleted,
    ("GET", "/v1/models/{name}"): types.Model,
}


@pytest.fixture(scope="module")
def routes(tiny):
    paths = tiny.http.get("/inside").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert {*REPLIES, *(("POST", path) for path in SCHEMAS)} < set(routes)
    return routes


def check(method, path, response, sent):
    note = f"{method} {path} {sent!a:.1500} gave {response.text[:500]}"
    assert response.status_code < 500 and response.headers["x-request-id"], note
    if response.status_code >= 400:
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}, note
        assert 0 < len(error["message"]) < 1000, note
    elif response.headers.get("content-type") == "text/event-stream":
        *events, last = (event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1])
        assert last == "[DONE]" or json.loads(last)["error"]["code"] == "grammar_failed", note
        for event in events if "chat" in path else ():
            chat.ChatCompletionChunk.model_validate_json(event, strict=True)
    # OpenAI's own type has no place for the null that its API gives an echo's first token.
    elif (method, path) in REPLIES and '"token_logprobs":[null' not in response.text:
        REPLIES[method, path].model_validate_json(response.content, strict=True)


def upload(tiny):
    return tiny.openai.files.create(file=json.dumps(LINE).encode(), purpose="batch").id


@pytest.mark.parametrize("path", SCHEMAS)
def test_bodies(tiny, path):
    rng, statuses, file = random.Random(path), Counter(), upload(tiny)
    for _ in range(500 if "completions" in path else 100):
        body = draw_fields(SCHEMAS[path], rng, rng.choice([0, 0.03, 0.2]))
        if rng.random() < 0.95:  # or few would get past the first checks, and some would run long
            body |= {"model": "tiny", "max_tokens": 2}
            body |= {"input_file_id": file, "endpoint": LINE["url"]} if "batches" in path else {}
        response = tiny.http.post(path, content=json.dumps(body))
        check("POST", path, response, body)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > statuses.total() / 10, statuses


def test_paths_queries_and_forms(tiny, routes):
    rng, answered = random.Random(0), set()
    for method, path in routes:
        file = upload(tiny)
        job = tiny.openai.batches.create(
            input_file_id=file, endpoint=LINE["url"], completion_window="24h"
        )
        known = {"files": file, "batches": job.id, "models": "tiny"}.get(f"{path}//".split("/")[2])
        for word in [known or "a", *WORDS]:
            url = re.sub("{.*}", quote(word, safe="%").replace(".", "%2E"), path)
            query = {name: rng.choice(WORDS) for name in rng.sample(QUERIES, 3) if word in WORDS}
            options = {"content": json.dumps(rng.choice(ODD))} if method == "POST" else {}
            if (method, path) == ("POST", "/v1/files"):
                form = {"purpose": "batch"} | {f"expires_after[{k}]": v for k, v in query.items()}
                options = {"data": form, "files": {"file": (word, b"{}")}}
            response = tiny.http.request(method, url, params=query, **options)
            check(method, path, response, (url, query))
            answered |= {(method, path)} if response.status_code == 200 else set()
    assert len(answered) > (len(routes) - len(ENCODING_ROUTES)) / 2  # it has no encoder


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_with_include_usage_the_other_chunks_have_a_null_one(tiny, route):
    body = {"prompt": "a", "messages": HI, "max_tokens": 2, "stream": True}
    text = tiny.post(route, body | {"stream_options": {"include_usage": True}}).text
    *others, last = [json.loads(event[6:])["usage"] for event in text.split("\n\n")[:-2]]
    assert others == [None] * max(1, len(others)) and last["completion_tokens"]


def test_every_route_but_health_needs_the_key_and_no_file_holds_it(tiny, routes, state):
    wrong = ["", "Bearer", tiny.secret, f"Basic {tiny.secret}", f"Bearer {tiny.secret}x"]
    for method, path in routes:
        for given in wrong:
            response = tiny.http.request(method, path, headers={"authorization": given})
            due = 307 if path == "/" else 200 if path in OPEN else 401
            assert response.status_code == due, (method, path, given)
            assert tiny.secret not in response.text
    for path in [tiny.log, *state.rglob("*")]:
        assert path.is_dir() or tiny.secret.encode() not in path.read_bytes()
