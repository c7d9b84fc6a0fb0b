"""Each cause is staged on a real server, many times larger than all else, and must be named."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest
from pydantic import TypeAdapter

from depthbatch.observe.explanations import explain_many, explain_one, explain_two
from depthbatch.observe.record import Record
from tests.observe.helpers import complete, explanation, fresh_prompt, held, samples, value
from tests.server.running import wait_for


def on_a_quiet_machine(server, id):
    """Other tests take the engine's CPU, and the server rightly says so. Take that time out."""
    record = explanation(server, id)["record"]
    record["total_ms"] -= record["causes"].pop("machine", 0)
    return TypeAdapter(Record).validate_python(record)


def check(server, id, cause, batching, setting):
    staged = cause == "machine"
    answer = explanation(server, id) if staged else explain_one(on_a_quiet_machine(server, id))
    verdict, record = answer["verdict"], answer["record"]
    assert (verdict["cause"], verdict["batching"]) == (cause, batching), record
    assert ("Batching is not the cause" in verdict["sentence"]) != batching
    assert setting in verdict["setting"]
    return answer


@contextlib.contextmanager
def crowd(server, **fields):
    with held(server, **fields):
        wait_for(lambda: server.load()["running"] and server.load()["waiting"])
        yield


def outlast(began, times=4):
    """Waits in proportion to how slow the machine has just been."""
    time.sleep(max(0.3, times * (time.monotonic() - began)))


def behind_a_crowd(server, workload, fields):
    """The id of a request that waits for a crowd, which stays for long on any machine."""
    with contextlib.ExitStack() as stack:
        with crowd(server, max_tokens=1000, **fields):
            began = time.monotonic()
            id, connection = stack.enter_context(held(server, workload=workload))
            wait_for(lambda: "request_not_ended" in server.http.get(f"/v1/requests/{id}").text)
            outlast(began)
        connection.recv(1)
    return id


@pytest.mark.parametrize("others", [0, 100])
def test_the_engines_causes_add_up_to_the_clients_own_clock(server, others):
    def share_of_the_wait():
        with crowd(server, n=others, max_tokens=20) if others else contextlib.nullcontext():
            began = time.monotonic()
            id = complete(server, max_tokens=300)
            waited = 1000 * (time.monotonic() - began)
        causes = explanation(server, id)["record"]["causes"]
        measured = sum(ms for name, ms in causes.items() if name not in ("server", "client"))
        assert measured <= waited
        return measured / waited

    # A stall of the client or the front can only lower the share, so one good try shows it.
    assert any(share_of_the_wait() >= 0.8 for _ in range(5))


def test_a_merely_long_answer(server):
    answer = check(server, complete(server, max_tokens=200), "own_reply", False, "max_tokens")
    assert "200 tokens" in answer["verdict"]["sentence"]


def test_a_long_prompt(server):
    check(server, complete(server, prompt=fresh_prompt(1000)), "own_prompt", False, "prompt")


def test_the_window(server):
    check(server, complete(server, workload="held"), "window", True, "[workloads.held]")


def test_places(server):
    id = behind_a_crowd(server, "single", {"workload": "single", "n": 60})
    answer = check(server, id, "places", True, "max_batch_size")
    assert "held by 1 single request." in answer["verdict"]["sentence"]
    assert "--max-num-seqs" not in answer["verdict"]["setting"]


@pytest.mark.parametrize("fields", [{"n": 8}, {"prompt": [[5]] * 8}])
def test_its_own_choices(server, fields):
    id = complete(server, workload="single", max_tokens=20, **fields)
    answer = check(server, id, "own_choices", False, "Lower n")
    assert "other requests" not in answer["verdict"]["sentence"]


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
    id = behind_a_crowd(server, "low", {"prompt": [[5]] * 2, "n": 128})
    check(server, id, "priority", True, "min_share")


def test_a_stalled_engine(server):
    with held(server, max_tokens=1000) as (running, _):
        wait_for(lambda: server.load()["running"])
        server.engine.suspend()
        try:
            with held(server, workload="few") as (id, connection):
                time.sleep(0.6)
                server.engine.resume()
                connection.recv(1)
        finally:
            server.engine.resume()
    check(server, id, "machine", False, "a paused process")
    assert explanation(server, running)["record"]["causes"]["machine"] > 550


def test_another_program_takes_the_cpu(server):
    cores = server.engine.cpu_affinity()
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        for process in (server.engine, *(psutil.Process(hog.pid) for hog in hogs)):
            process.cpu_affinity(cores[:1])
        id = complete(server, max_tokens=60)
    finally:
        server.engine.cpu_affinity(cores)
        for hog in hogs:
            hog.kill()
            hog.wait()
    answer = check(server, id, "machine", False, "other programs")
    assert "max_tokens" not in answer["verdict"]["setting"]


def test_neighbours_prompts(server):
    with crowd(server, workload="few", prompt=[fresh_prompt(256) for _ in range(200)]):
        id = complete(server, max_tokens=40)  # so that it is mostly its reply that they delay
    check(server, id, "prompts", True, "target_gap_ms")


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
            answer = check(server, id, "preemption", True, "--max-num-seqs")
    assert "--kv-cache-tokens" not in answer["verdict"]["setting"]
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
        outlast(began, times=4)
        while reader.recv(1 << 20):
            pass
    assert check(server, id, "client", False, "the client")["record"]["status"] == "ok"


def test_work_outside_the_engine(server):
    slow = {"messages": [{"role": "user", "content": "def"}], "max_tokens": 1}
    reply = server.post("chat/completions", slow | {"chat_template_kwargs": {"spins": 200}})
    check(server, reply.json()["id"], "server", False, "--threads")


def test_two_requests_that_differ_in_depth(server):
    deep, shallow = (complete(server, max_tokens=200, depth=depth) for depth in (4, 1))
    answer = explain_two(*(on_a_quiet_machine(server, id) for id in (shallow, deep)))
    assert (answer["verdict"]["cause"], answer["verdict"]["batching"]) == ("depth", False)
    assert answer["differences"] == {"depth": [1, 4], "mean_depth": [1, 4]}


def test_two_identical_requests_and_the_prefix_cache(server):
    prompt = fresh_prompt(1000)
    cold, warm = (complete(server, prompt=prompt) for _ in range(2))
    answer = explain_two(*(on_a_quiet_machine(server, id) for id in (cold, warm)))
    assert answer["verdict"]["cause"] == "prefix_cache"
    assert explanation(server, cold, against=warm)["differences"] == {"cached_tokens": [0, 992]}


def test_the_tail_of_each_workload(server):
    since, ids = time.time(), []
    for length in [2] * 9 + [200]:
        ids.append(complete(server, workload="few", max_tokens=length))
        ids.append(complete(server, workload="single"))
    full = crowd(server, workload="single", n=60, max_tokens=1000)
    with full, held(server, workload="single") as (last, _):
        time.sleep(0.5)
    server.wait_until_idle()
    served = server.http.get("/v1/requests", params={"since": since}).json()["workloads"]
    assert [each["tail_requests"] for each in served] == [1, 2]
    answer = explain_many([on_a_quiet_machine(server, id) for id in (*ids, last)], since, since)
    verdicts = {each["workload"]: each["verdict"] for each in answer["workloads"]}
    assert {name: (v["cause"], v["batching"]) for name, v in verdicts.items()} == {
        "few": ("own_reply", False),
        "single": ("places", True),
    }
