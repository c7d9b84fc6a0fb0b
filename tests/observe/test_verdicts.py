"""Each cause is staged on a real server, many times larger than all else, and must be named."""

import contextlib
import time

import pytest

from tests.observe.helpers import complete, explanation, fresh_prompt, held, samples, value
from tests.server.running import wait_for


def check(server, id, cause, batching, setting):
    answer = explanation(server, id)
    verdict, record = answer["verdict"], answer["record"]
    assert (verdict["cause"], verdict["batching"]) == (cause, batching), record
    assert ("Batching is not the cause" in verdict["sentence"]) != batching
    assert setting in verdict["setting"]
    assert sum(record["causes"].values()) == pytest.approx(record["total_ms"], abs=0.05)
    return answer


@contextlib.contextmanager
def crowd(server, **fields):
    with held(server, **fields):
        wait_for(lambda: server.load()["running"] and server.load()["waiting"])
        yield


def outlast(began, times=4):
    """Waits in proportion to how slow the machine has just been."""
    time.sleep(max(0.3, times * (time.monotonic() - began)))


def test_a_merely_long_answer(server):
    answer = check(server, complete(server, max_tokens=200), "own_reply", False, "max_tokens")
    assert "200 tokens" in answer["verdict"]["sentence"]


def test_a_long_prompt(server):
    check(server, complete(server, prompt=fresh_prompt(1000)), "own_prompt", False, "prompt")


def test_the_window(server):
    check(server, complete(server, workload="held"), "window", True, "[workloads.held]")


def test_places(server):
    with crowd(server, workload="single", n=8, max_tokens=40):
        id = complete(server, workload="single")
    answer = check(server, id, "places", True, "max_batch_size")
    assert "held by 1 single request." in answer["verdict"]["sentence"]


def test_cache_memory(server):
    with crowd(server, prompt=[fresh_prompt(900) for _ in range(60)], max_tokens=100):
        began, waiting = time.monotonic(), server.load()["waiting"]
        with held(server, prompt=fresh_prompt(900)) as (id, _):
            wait_for(lambda: server.load()["waiting"] > waiting)
            outlast(began, times=1)
    answer = check(server, id, "cache", True, "--kv-cache-tokens")
    assert "held by 4 interactive requests" in answer["verdict"]["sentence"]
    assert answer["record"]["status"] == "aborted"


def test_a_higher_priority(server):
    with crowd(server, n=128, max_tokens=20):
        id = complete(server, workload="low")
    check(server, id, "priority", True, "min_share")


def test_a_long_step(server):
    with held(server, max_tokens=1000):
        wait_for(lambda: server.load()["running"])
        server.engine.suspend()
        try:
            with held(server, workload="few") as (id, connection):
                time.sleep(0.6)
                server.engine.resume()
                connection.recv(1)
        finally:
            server.engine.resume()
    check(server, id, "step", True, "--max-num-batched-tokens")


def test_neighbours_prompts(server):
    with crowd(server, workload="few", prompt=[fresh_prompt(256) for _ in range(64)]):
        id = complete(server, max_tokens=5)
    check(server, id, "prompts", True, "--max-num-batched-tokens")


def test_neighbours_replies(server):
    with crowd(server, workload="many", prompt=[[5]] * 8, n=128, max_tokens=50):
        id = complete(server, max_tokens=30)
    check(server, id, "neighbours", True, "--max-num-seqs")


def test_preemption(server):
    began = time.monotonic()
    with held(server, workload="low", max_tokens=1000) as (id, connection):
        wait_for(lambda: server.load()["running"])
        with crowd(server, prompt=[[5]] * 2, n=128, max_tokens=50):
            assert value(samples(server), "depthbatch_requests_waiting", workload="low") == 1
            outlast(began)
            connection.close()
            answer = check(server, id, "preemption", True, "--kv-cache-tokens")
    assert answer["record"]["timings"]["preemptions"] == 1


def test_a_client_that_sends_slowly(server):
    with held(server, withheld=1) as (id, connection):
        time.sleep(0.6)
        connection.sendall(b" ")
        connection.recv(1)
    check(server, id, "client", False, "No setting of the server")


def test_a_client_that_reads_slowly(server):
    # Enough to fill the sockets' buffers, or no server could tell.
    wordy = {"logprobs": True, "top_logprobs": 20, "n": 60, "max_tokens": 60, "depth": 1}
    messages, began = [{"role": "user", "content": "def"}], time.monotonic()
    with held(server, "chat/completions", messages=messages, stream=True, **wordy) as (id, reader):
        reader.recv(1)
        wait_for(lambda: server.load()["running"])
        server.wait_until_idle()
        outlast(began, times=2)
        while reader.recv(1 << 20):
            pass
    assert check(server, id, "client", False, "the client")["record"]["status"] == "ok"


def test_work_outside_the_engine(server):
    slow = {"messages": [{"role": "user", "content": "def"}], "max_tokens": 1}
    reply = server.post("chat/completions", slow | {"chat_template_kwargs": {"spins": 200}})
    check(server, reply.json()["id"], "server", False, "--threads")


def test_two_requests_that_differ_in_depth(server):
    deep, shallow = (complete(server, max_tokens=200, depth=depth) for depth in (4, 1))
    answer = explanation(server, shallow, against=deep)
    assert (answer["verdict"]["cause"], answer["verdict"]["batching"]) == ("depth", False)
    assert answer["differences"] == {"depth": [1, 4], "mean_depth": [1, 4]}


def test_two_identical_requests_and_the_prefix_cache(server):
    prompt = fresh_prompt(1000)
    cold, warm = (complete(server, prompt=prompt) for _ in range(2))
    answer = explanation(server, cold, against=warm)
    assert answer["verdict"]["cause"] == "prefix_cache"
    assert answer["differences"] == {"cached_tokens": [0, 992]}


def test_the_tail_of_each_workload(server):
    since = time.time()
    for length in [2] * 9 + [200]:
        complete(server, workload="few", max_tokens=length)
        complete(server, workload="single")
    with crowd(server, workload="single", n=60, max_tokens=1000), held(server, workload="single"):
        time.sleep(0.5)
    server.wait_until_idle()
    answer = server.http.get("/v1/requests", params={"since": since}).json()
    verdicts = {each["workload"]: each["verdict"] for each in answer["workloads"]}
    assert {name: (v["cause"], v["batching"]) for name, v in verdicts.items()} == {
        "few": ("own_reply", False),
        "single": ("places", True),
    }
