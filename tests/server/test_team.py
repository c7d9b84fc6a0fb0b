"""Keys' limits and usage, and the admin key, against a real server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import anthropic
import openai
import pytest

from tests.batches.support import COMPLETIONS, jsonl, numbered
from tests.observe.helpers import bearer, samples, value
from tests.server.every_dialect import ROUTES, asking
from tests.server.running import serving, wait_for
from tests.support import HI, OURO_MINI

KEYS = {
    "boss": "admin = true",
    "ann": "",
    "bob": "",
    "counted": "tokens_per_minute = 600",
    "single": "max_concurrent_requests = 1",
    "patient": "requests_per_minute = 60",
    "wordy": "tokens_per_minute = 60",
    "raised": "requests_per_minute = 1",
    **{f"slow-{i}": "requests_per_minute = 2" for i in range(len(ROUTES))},
}
CONFIG = "threads = 1\n[workloads.held]\nwindow_ms = 600_000\n" + "".join(
    f'[keys.{name}]\nsecret = "{name}"\n{rest}\n' for name, rest in KEYS.items()
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("team") / "depthbatch.toml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def server(config):
    with serving(OURO_MINI, "--config", config, "--state-dir", config.parent / "state") as running:
        running.http.headers.update(bearer("boss"))
        yield running


@pytest.fixture
def hold(server):
    """Sends a request that stays queued, and gives its future reply."""

    def send(key, id, route=ROUTES[0], **fields):
        body, headers = asking(route, workload="held", **fields), {"x-request-id": id}
        waiting = server.load()["waiting"]
        reply = pool.submit(server.post, route, body, headers=headers | bearer(key))
        wait_for(lambda: server.load()["waiting"] > waiting, 30)
        return reply

    server.wait_until_idle()
    with ThreadPoolExecutor() as pool:
        yield send


def ask(server, key, route=ROUTES[0], **fields):
    return server.post(route, asking(route, **fields), headers=bearer(key))


def cancel(server, caller, id, **query):
    return server.http.post(f"/v1/requests/{id}/cancel", headers=bearer(caller), params=query)


def keys(server, viewer="boss"):
    data = server.http.get("/v1/keys", headers=bearer(viewer)).json()["data"]
    return {each["name"]: each for each in data}


@pytest.mark.parametrize("route", ROUTES)
def test_requests_a_minute(server, route):
    key = f"slow-{ROUTES.index(route)}"
    replies = [ask(server, key, route, stream=stream) for stream in (False, True, False, True)]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == [*"1000"]
    first, headers, error = replies[0].headers, replies[3].headers, replies[3].json()["error"]
    assert first["x-ratelimit-limit-requests"] == "2" and "x-ratelimit-limit-tokens" not in first
    assert 15 < float(first["x-ratelimit-reset-requests"].removesuffix("s")) <= 30
    assert 15 < int(headers["retry-after"]) <= 30  # a refusal has not made it longer
    assert (error["type"], error["code"]) == ("rate_limit_error", "rate_limit_exceeded")
    assert "2 requests a minute" in error["message"]
    assert server.http.get("/v1/models", headers=bearer(key)).status_code == 200
    assert ask(server, "ann", route).status_code == 200
    assert keys(server)[key]["usage"]["rate_limited"] == 2


def test_the_official_clients_know_the_refusal_and_wait_as_told(server):
    wait_for(lambda: [ask(server, "patient", tokens="x") for _ in range(9)][-1].status_code == 429)
    client, body = server.openai.with_options(api_key="patient"), {"model": "", "max_tokens": 1}
    url = f"http://127.0.0.1:{server.port}"
    other = anthropic.Anthropic(base_url=url, api_key="patient", max_retries=0)
    with pytest.raises(openai.RateLimitError):
        for _ in range(60):
            client.chat.completions.create(messages=HI, **body)
    with pytest.raises(anthropic.RateLimitError) as refusal:
        for _ in range(60):
            other.messages.create(messages=HI, **body)
    headers = refusal.value.response.headers
    assert headers["anthropic-ratelimit-requests-remaining"] == "0"
    assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]) > datetime.now(UTC)
    assert client.with_options(max_retries=1).chat.completions.create(messages=HI, **body).choices


def test_tokens_count_from_a_requests_start_and_until_the_debt_is_paid(server, hold):
    held = hold("wordy", "long", text="a b " * 100)
    refused = ask(server, "wordy")
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 100
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert "60 tokens a minute" in refused.json()["error"]["message"]
    cancel(server, "wordy", "long")
    assert held.result().status_code == 499
    server.wait_until_idle()
    # Its prompt never ran, and so is given back. This one's reply is charged.
    assert ask(server, "wordy", tokens=150, ignore_eos=True).status_code == 200
    assert 60 < int(ask(server, "wordy").headers["retry-after"]) < 120


def test_requests_at_once(server, hold):
    held = hold("single", "first")
    refused = ask(server, "single")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    cancel(server, "single", "first")
    held.result()
    for route in ROUTES * 2:  # each place is free by the time that its reply has come
        assert ask(server, "single", route, stream=route != "messages").status_code == 200


def test_a_background_response_holds_a_place_until_it_ends(server):
    id = ask(server, "single", "responses", background=True, workload="held").json()["id"]
    assert ask(server, "single").status_code == 429
    assert cancel(server, "boss", id).status_code == 200
    wait_for(lambda: not keys(server)["single"]["open"], 30)
    stored = server.http.get(f"/v1/responses/{id}", headers=bearer("single"))
    assert stored.json()["status"] == "cancelled"


def test_usage_is_in_the_metrics_and_a_key_sees_only_its_own(server):
    used = [ask(server, "counted", text="a b " * 20).json()["usage"] for _ in range(2)]
    assert ask(server, "counted", tokens="x").status_code == 400
    found, cached = samples(server), used[1]["prompt_tokens_details"]["cached_tokens"]
    for name, expected in {
        "prompt_tokens_total": 2 * used[0]["prompt_tokens"],
        "cached_prompt_tokens_total": cached,
        "output_tokens_total": sum(each["completion_tokens"] for each in used),
        "requests_open": 0,
    }.items():
        assert value(found, f"depthbatch_key_{name}", key="counted") == expected
    assert cached and value(found, "depthbatch_key_requests_total", key="counted", status="ok") == 2
    own = server.http.get("/metrics", headers=bearer("ann")).text
    assert 'key="ann"' in own and "counted" not in own
    assert list(keys(server, "ann")) == ["ann"] and list(keys(server)) == list(KEYS)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_an_admin_sees_and_cancels_anyones_request(server, hold, route, stream):
    id = f"anns-{ROUTES.index(route)}-{stream}"
    held, path = hold("ann", id, route, stream=stream), f"/v1/requests/{id}"
    assert [each["id"] for each in keys(server)["ann"]["open_requests"]] == [id]
    assert "is queued" in server.http.get(path).text
    assert "is queued" not in server.http.get(path, headers=bearer("bob")).text
    assert cancel(server, "bob", id).status_code == 404
    assert cancel(server, "boss", id).status_code == 200
    assert "an admin key cancelled this request" in held.result().text
    record = wait_for(lambda: server.http.get(path).json().get("record"), 30)
    assert (record["status"], record["key"]) == ("aborted", "ann")


def test_an_id_that_two_keys_use_needs_the_keys_name(server, hold):
    anns, bobs = hold("ann", "twice"), hold("bob", "twice")
    assert cancel(server, "boss", "twice").status_code == 409
    assert cancel(server, "boss", "twice", key="bob").status_code == 200
    assert bobs.result().status_code == 499 and not anns.done()
    assert cancel(server, "ann", "twice").status_code == 200


def test_an_admin_sees_and_cancels_anyones_job(server):
    ann, bob, boss = (server.openai.with_options(api_key=key) for key in ("ann", "bob", "boss"))
    lines = jsonl(numbered(500, max_tokens=500, ignore_eos=True))
    file = ann.files.create(file=("a.jsonl", lines), purpose="batch")
    job = ann.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h")
    assert [(each.id, each.key) for each in boss.batches.list()] == [(job.id, "ann")]
    assert not list(bob.batches.list()) and not list(boss.files.list())
    with pytest.raises(openai.NotFoundError):
        bob.batches.cancel(job.id)
    boss.batches.cancel(job.id)
    wait_for(lambda: ann.batches.retrieve(job.id).status == "cancelled", 60)


def test_a_reload_changes_a_limit_and_keeps_what_was_used(server, config):
    assert [ask(server, "raised").status_code for _ in range(2)] == [200, 429]
    config.write_text(CONFIG.replace("requests_per_minute = 1\n", "requests_per_minute = 3\n"))
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: keys(server)["raised"]["limits"]["requests_per_minute"] == 3, 30)
    assert [ask(server, "raised").status_code for _ in range(3)] == [200, 200, 429]
