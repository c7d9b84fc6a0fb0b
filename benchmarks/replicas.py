"""Replicas on a local Ray, with ouro-mini. docs/replicas.md describes each experiment.

python benchmarks/replicas.py scaling [STEP_MS]|prefixes|kill|autoscale|vllm-router
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
from serving import launched

HERE = Path(__file__).resolve().parent
MINI = HERE.parent / "tests/data/ouro-mini"
LINES = (HERE.parent / "tests/data/ouro-mini-prompts.jsonl").read_text().splitlines()
PROMPTS = [json.loads(line)["prompt"] for line in LINES]
REPLICA = "x-depthbatch-replica"
SEATS, ROUNDS, ROUND_SECONDS = 8, 3, 8
CONVERSATIONS, AT_ONCE, TURNS = 20, 8, 5
# The environment must be set before Ray is imported, so the delay is changed as the front deploys.
SHRINKING_SOON = """
from depthbatch.replicas import run
deployed = run._deployed

def soon(*arguments):
    from depthbatch.replicas import deployment
    deployment._SHRINK_AFTER_SECONDS = 20
    return deployed(*arguments)

run._deployed = soon
import depthbatch.__main__
"""


@contextlib.asynccontextmanager
async def serving(*flag_lines, step_ms=None, **launch):
    """A server for each line of flags, as (address, process)."""
    environment = dict(os.environ)
    if step_ms:
        environment["STEP_MS"] = str(step_ms)
        paths = str(HERE / "sleeping_runner"), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with contextlib.ExitStack() as stack:
        servers = []
        for line in flag_lines:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags = "--threads=1", "--speculation=off", *line.split()
            server = launched(MINI, folder, *flags, env=environment, **launch)
            servers.append(stack.enter_context(server))
        yield servers


async def get(http, url):
    async with http.get(url) as reply:
        return await reply.json()


async def stream(http, url, tokens, tally):
    """Counts tokens as they come, and then the outcome by replica."""
    body = {"prompt": [random.randrange(3, 4096) for _ in range(8)], "max_tokens": tokens}
    body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
    async with http.post(f"{url}/v1/completions", json=body) as reply:
        outcome = "cut" if reply.ok else f"status {reply.status}"
        async for line in reply.content:
            if line.startswith(b"data: [DONE]"):
                outcome = "ok"
            elif line.startswith(b'data: {"error"'):
                outcome = "error event"
            elif line.startswith(b"data: "):
                tally["chunks"] += 1
                tally["tokens"] += len(json.loads(line[6:])["choices"][0]["token_ids"])
        tally[reply.headers.get(REPLICA), outcome] += 1


@contextlib.asynccontextmanager
async def load(http, url, clients):
    async def client():
        while True:
            await stream(http, url, random.randint(16, 48), tally)

    tally = Counter()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client()) for _ in range(clients)]
        yield tally
        for task in tasks:
            task.cancel()


async def scaling(http, step_ms=100):
    cases = {"no Ray": ("", 1), "1 replica": ("--replicas 1", 1), "4 replicas": ("--replicas 4", 4)}
    flags = [f"--max-num-seqs {SEATS} {flags}" for flags, _ in cases.values()]
    rates, costs, waits = ({name: [] for name in cases} for _ in range(3))
    async with serving(*flags, step_ms=step_ms) as servers:
        for _, (name, (url, front)) in itertools.product(
            range(ROUNDS), zip(cases, servers, strict=True)
        ):
            for _ in range(10):
                began = time.monotonic()
                await stream(http, url, 1, Counter())
                waits[name].append(1000 * (time.monotonic() - began))
            async with load(http, url, 2 * SEATS * cases[name][1]) as tally:
                await asyncio.sleep(2)
                before, used, began = tally.copy(), sum(front.cpu_times()[:2]), time.monotonic()
                await asyncio.sleep(max(ROUND_SECONDS, 0.16 * float(step_ms)))  # 40 tokens a seat
                made = tally - before
                rates[name].append(made["tokens"] / (time.monotonic() - began))
                costs[name].append(1000 * (sum(front.cpu_times()[:2]) - used) / made["chunks"])
            await asyncio.sleep(0.5)
    for name in cases:
        ratios = [rate / one for rate, one in zip(rates[name], rates["1 replica"], strict=True)]
        print(
            f"{name}: {statistics.median(rates[name]):.0f} tokens/s;",
            "times 1 replica, by round:",
            *(f"{ratio:.2f}" for ratio in ratios),
            f"; one token alone {statistics.median(waits[name]):.1f} ms;",
            f"the front's processor time {statistics.median(costs[name]):.2f} ms a chunk",
        )


async def converse(http, urls):
    """Each turn goes to any of `urls`. Gives the share of prompt tokens that were cached."""
    tally, places = Counter(), asyncio.Semaphore(AT_ONCE)

    async def conversation(rng):
        messages = [{"role": "system", "content": "You write short Python functions."}]
        for turn in range(TURNS):
            messages.append({"role": "user", "content": "\n".join(rng.sample(PROMPTS, 2))})
            body = {"messages": messages, "max_tokens": 12, "temperature": 0, "model": str(MINI)}
            async with http.post(f"{rng.choice(urls)}/v1/chat/completions", json=body) as reply:
                assert reply.ok, (turn, await reply.text())
                answer = await reply.json()
            messages.append(answer["choices"][0]["message"])
            tally["prompt"] += answer["usage"]["prompt_tokens"]
            tally["cached"] += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            await asyncio.sleep(rng.expovariate(5))

    async def in_turn(seed):
        async with places:
            await conversation(random.Random(seed))

    await asyncio.gather(*map(in_turn, range(CONVERSATIONS)))
    return f"{tally['cached'] / tally['prompt']:.1%} of {tally['prompt']:,} prompt tokens cached"


async def shares(http, urls):
    """Prompt tokens by engine."""
    counts = []
    for url in urls:
        async with http.get(f"{url}/metrics") as reply:
            text = await reply.text()
        counts += re.findall(r"^vllm:gpu_prefix_cache_queries_total\S* (\S+)", text, re.MULTILINE)
    return f"by engine {[int(float(count)) for count in counts]}"


async def prefixes(http):
    for name, flags in {
        "one server": [""],
        "two replicas": ["--replicas 2"],
        "two servers, at random": ["", ""],
    }.items():
        async with serving(*flags) as servers:
            urls = [url for url, _ in servers]
            print(f"{name}: {await converse(http, urls)}, {await shares(http, urls)}", flush=True)


async def replica_names(http, url):
    return {replica["name"] for replica in (await get(http, f"{url}/health"))["replicas"]}


async def kill(http):
    async with serving("--replicas 2") as [(url, front)], load(http, url, 16) as tally:
        await asyncio.sleep(3)
        before = await replica_names(http, url)
        engines = [p for p in front.children(True) if "depthbatch.engine.worker" in p.cmdline()]
        engines[0].parent().kill()
        began = time.monotonic()
        while not (new := await replica_names(http, url) - before):
            await asyncio.sleep(0.5)
        print(f"a new replica after {time.monotonic() - began:.0f} s")
        await asyncio.sleep(3)
        living = await replica_names(http, url)
        roles = dict.fromkeys(before, "killed") | dict.fromkeys(living, "other")
        roles |= dict.fromkeys(new, "new")
        for key, count in tally.items():
            if isinstance(key, tuple):
                print(f"{roles.get(key[0], 'no')} replica: {count} {key[1]}")


async def autoscale(http):
    flags = f"--max-replicas 3 --max-num-seqs {SEATS}"
    async with serving(flags, step_ms=50, program=("-c", SHRINKING_SOON)) as [(url, _)]:
        for clients, seconds in (SEATS // 2, 40), (3 * SEATS, 90), (SEATS // 2, 80):
            async with load(http, url, clients) as tally:
                for second in range(5, seconds + 1, 5):
                    before = tally["tokens"]
                    await asyncio.sleep(5)
                    health = await get(http, f"{url}/health")
                    print(
                        f"{clients} clients, {second} s: {len(health['replicas'])} replicas,",
                        f"{health['waiting']} waiting, {(tally['tokens'] - before) / 5} tokens/s",
                        flush=True,
                    )
            print({key: count for key, count in tally.items() if isinstance(key, tuple)})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


async def vllm_router(http):
    """Needs `vllm-router` on the PATH."""
    async with serving("", "") as servers:
        urls, port = [url for url, _ in servers], free_port()
        command = ["vllm-router", "--worker-urls", *urls, "--policy", "cache_aware"]
        command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with subprocess.Popen(command) as router, contextlib.ExitStack() as stack:
            stack.callback(router.terminate)
            url, tally = f"http://127.0.0.1:{port}", Counter()
            while not tally:
                assert router.poll() is None
                await asyncio.sleep(1)
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    await stream(http, url, 8, tally)
            print("a stream:", dict(tally))
            print(f"two servers: {await converse(http, [url])}, {await shares(http, urls)}")


async def main(name, *arguments):
    experiments = scaling, prefixes, kill, autoscale, vllm_router
    experiment = {each.__name__.replace("_", "-"): each for each in experiments}[name]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await experiment(http, *arguments)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
