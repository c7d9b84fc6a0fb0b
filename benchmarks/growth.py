"""The processor time and memory of a job, and of one ten times its size. Linux only.

    python benchmarks/growth.py

The model is tiny, so that our own work shows. Sizes take turns, and the least time is kept.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop
from replies import Json
from served import Cost, Server, long_model, serving

REPEATS = 2
CONFIG = "random_weights = true\nthreads = 1\ndepth = 1\nprefix_caching = false"
PLAIN = {"prompt": [5], "max_tokens": 1, "ignore_eos": True, "return_token_ids": True}


async def ask(server: Server, settings: Json) -> None:
    status, answer = await server.ask("growth", PLAIN | settings)
    if status != 200:
        raise RuntimeError(answer)


async def queue(server: Server, count: int) -> None:
    """All wait before any runs. A stream's headers say that it is queued."""
    body = PLAIN | {"prompt": [[5]] * 20, "max_tokens": 8, "workload": "background", "stream": True}
    server.engine.suspend()
    sent = (server.http.post("/v1/completions", json=body) for _ in range(count // 20))
    replies = await asyncio.gather(*sent)
    server.engine.resume()
    for reply in replies:
        if not (await reply.read()).endswith(b"[DONE]\n\n"):
            raise RuntimeError("a queued request failed")
        reply.close()


async def prompt(server: Server, count: int) -> None:
    for _ in range(10):
        await ask(server, {"prompt": " a" * count})


async def output(server: Server, count: int) -> None:
    await ask(server, {"max_tokens": count, "stream": True})


async def stops(server: Server, count: int, length: int) -> None:
    """The worst case: the reply is all "a", one stop holds it back, and the others nearly match."""
    async with server.http.post("/tokenize", json={"prompt": "a"}) as reply:
        [token] = (await reply.json())["tokens"]
    strings = ["a" * (length - 1) + "b", *(f"a{n}".ljust(length, "b") for n in range(count - 1))]
    await ask(server, {"max_tokens": 1500, "logit_bias": {token: 100}, "stop": strings})


JOBS: dict[str, tuple[int, Callable[[Server, int], Awaitable[None]]]] = {
    "sequences in the queue": (400, queue),
    "prompt tokens, ten times": (1000, prompt),
    "output tokens": (500, output),
    "stop strings of 1,000": (6, lambda server, count: stops(server, count, 1000)),
    "length of 60 stop strings": (100, lambda server, length: stops(server, 60, length)),
}


async def run(folder: Path) -> None:
    async with serving(folder / "server", CONFIG, long_model(folder / "model")) as server:
        print(f"{'':34}  front s  front MiB  engine s  engine MiB")
        for name, (usual, job) in JOBS.items():
            runs: dict[int, list[tuple[float, ...]]] = {usual: [], 10 * usual: []}
            for size in [*runs] * REPEATS:
                front, engine = Cost(server.process), Cost(server.engine)
                await job(server, size)
                runs[size].append((*front.seconds_and_mib(), *engine.seconds_and_mib()))
            for size, costs in runs.items():
                columns = zip((min, max, min, max), zip(*costs, strict=True), strict=True)
                line = "{:26} {:7,} {:8.2f} {:10.0f} {:9.2f} {:11.0f}"
                print(line.format(name, size, *(pick(c) for pick, c in columns)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(run(Path(name)))
