"""A workload's settings for depth, on looped models that have no early exit."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.dialects import record_of
from tests.models.tiny import tiny_model
from tests.observe.helpers import explain
from tests.server.every_dialect import ROUTES, asking, ending
from tests.server.running import serving, wait_for
from tests.support import GOLDEN

CONFIG = """
threads = 1
state_dir = "state"
[workloads.shallow]
depth = 1
[workloads.thinking]
depth = 2
reasoning_depths = {low = 1, high = 3}
[workloads.busy]
depth = 3
min_depth = 2
max_batch_size = 1
overload_queue_ms = 1
"""
CASES = {"dory": {}, "inkling": {"unpadded_vocab_size": 320}}
GREEDY = {"temperature": 0, "ignore_eos": True, "tokens": 8}


@pytest.fixture(scope="module", params=CASES)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny_model(request.param, vocab_size=320, **CASES[request.param]).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(GOLDEN / "ouro" / name, folder)
    (config := folder / "config.toml").write_text(CONFIG)
    with serving(folder, "--config", config) as running:
        running.state_dir = folder / "state"
        yield running


def tokens_of(server, **fields):
    body = asking(ROUTES[0], return_token_ids=True, **GREEDY, **fields)
    return ending(server.post(ROUTES[0], body))["token_ids"]


def test_a_workloads_depth_gives_that_depths_answer(server):
    shallow = tokens_of(server, workload="shallow")
    assert shallow == tokens_of(server, depth=1) != tokens_of(server, depth=3)
    assert tokens_of(server, workload="shallow", depth=3) == tokens_of(server, depth=3)


@pytest.mark.parametrize(("effort", "depth"), [("low", 1), ("medium", 2), ("high", 3)])
def test_reasoning_effort_picks_a_depth_in_every_dialect(server, effort, depth):
    named = {"effort": effort}
    ways = {"reasoning_effort": effort}, {"reasoning": named}, {"output_config": named}
    for route, fields in zip(ROUTES, ways, strict=True):
        end = ending(server.post(route, asking(route, workload="thinking", **GREEDY, **fields)))
        assert end["timings"]["mean_depth"] == depth and "depth" not in end


def test_overload_lowers_the_depth_and_every_reply_says_so(server):
    def ask(route, **fields):
        return server.post(route, asking(route, workload="busy", **GREEDY, **fields))

    ahead = {"prompt": [5], "n": 64, "max_tokens": 400, "ignore_eos": True, "workload": "busy"}
    with ThreadPoolExecutor(7) as pool:
        with server.send_and_hold("completions", ahead):
            wait_for(lambda: server.load()["running"], 30)
            asked = [pool.submit(ask, r, stream=s) for r in ROUTES for s in (False, True)]
            own = pool.submit(ask, ROUTES[0], depth=3)
            wait_for(
                lambda: len(server.http.get("/v1/keys").json()["data"][0]["open_requests"]) == 8
            )
        replies = [each.result() for each in asked]
    for reply in replies:
        assert ending(reply)["depth"] == ending(reply)["timings"]["mean_depth"] == 2
        record = record_of(server, id := reply.headers["x-request-id"])
        assert (record["depth"], record["requested_depth"]) == (2, 3)
    said = "Overload lowered its depth from 3 to 2."
    wait_for(lambda: said in explain(id, "--state-dir", server.state_dir).output, 30)
    assert ending(own.result())["timings"]["mean_depth"] == 3 and "depth" not in ending(
        own.result()
    )
    again = ending(server.post(ROUTES[0], asking(ROUTES[0], depth=2, **GREEDY)))
    assert again["message"] == ending(replies[0])["message"]
    wait_for(
        lambda: ending(ask(ROUTES[0]))["timings"]["mean_depth"] == 3, 30
    )  # as the queue is gone
