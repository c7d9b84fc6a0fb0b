"""Sends a request at each limit and one past it, to a front whose memory is capped. Linux only.

    python benchmarks/limits.py

The exit status is 1 if a status is not the one due, or a request takes too long.
"""

import asyncio
import io
import json
import resource
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
from replies import Json
from served import Cost, Server, check, failures, long_model, serving

from depthbatch.core import params
from depthbatch.frontend import bounded_json, conversation, grammar, intake, tools
from depthbatch.server import allowance, bodies, connection, service
from depthbatch.server.batches.upload import MAX_FILE_BYTES

MEMORY_CAP = 1536 << 20
MOST_SECONDS = 5  # of the front's processor time, for one request
CONFIG = "random_weights = true\nthreads = 1\ndepth = 1\n[workloads.interactive]\nmax_queue = 1024"
PLAIN = {"prompt": [5], "max_tokens": 1}
HI = {"role": "user", "content": ""}


def padded(size: int) -> bytes:
    return json.dumps(PLAIN).encode().ljust(size)


def ignored(value: str) -> bytes:
    return f'{{"prompt":5,"x":{value}}}'.replace("5", '"a"', 1).encode()


def schema(size: int) -> Json:
    fields = {
        f"f{i:04}": {"type": "null", "description": "a" * 207} for i in range(size // 256 - 1)
    }
    content = {"type": "object", "properties": fields, "required": [*fields]}
    return PLAIN | {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


def offering(count: int) -> Json:
    offered = [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]
    return {"messages": [HI], "tools": offered, "tool_choice": "none", "max_tokens": 1}


# Each limit's route, its size, how far past it to go, and the body of a given size.
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
LIMITS: dict[str, tuple[str, int, int, Callable[[int], Any]]] = {
    "body": (COMPLETE, bodies.MAX_BODY_BYTES, 1, padded),
    "nesting": (
        COMPLETE,
        bounded_json.MAX_NESTING,
        1,
        lambda n: ignored("[" * (n - 1) + "]" * (n - 1)),
    ),
    "JSON items": (COMPLETE, bounded_json.MAX_ITEMS, 1, lambda n: ignored(str([{}] * (n - 5)))),
    "JSON values": (COMPLETE, bounded_json.MAX_VALUES, 1, lambda n: ignored(str([1.25] * (n - 1)))),
    "messages": ("/tokenize", conversation.MAX_MESSAGES, 1, lambda n: {"messages": [HI] * n}),
    "n": (COMPLETE, params.MAX_CHOICES, 1, lambda n: PLAIN | {"n": n}),
    "prompts": (COMPLETE, service.MAX_SEQUENCES, 1, lambda n: PLAIN | {"prompt": ["a"] * n}),
    "stop strings": (
        COMPLETE,
        params.MAX_STOP_STRINGS,
        1,
        lambda n: PLAIN | {"stop": ["a" * 1024] * n},
    ),
    "stop length": (COMPLETE, params.MAX_STOP_LENGTH, 1, lambda n: PLAIN | {"stop": "a" * n}),
    "logit_bias": (
        COMPLETE,
        params.MAX_LOGIT_BIAS,
        1,
        lambda n: PLAIN | {"logit_bias": dict.fromkeys(range(n), 1)},
    ),
    "schema": (COMPLETE, grammar.MAX_SCHEMA_CHARACTERS, 512, schema),
    "tools": (CHAT, tools.MAX_TOOLS, 1, offering),
    "tokenize": ("/tokenize", intake.MAX_LENGTH, 1, lambda n: {"prompt": ("a, " * n)[:n]}),
}


async def attempt(server: Server, name: str, route: str, data: Any, due: tuple[int, ...]) -> None:
    cost = Cost(server.process)
    async with server.http.post(route, data=data) as reply:
        text = await reply.text()
    seconds, mib = cost.seconds_and_mib()
    claim = f"{name:34} {reply.status} in {seconds:5.2f} s, with {mib:4.0f} MiB more"
    check(reply.status in due and seconds < MOST_SECONDS, claim, text[:300])


def upload(size: int) -> aiohttp.FormData:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, size, 1 << 20):
            yield bytes(min(1 << 20, size - start))

    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", pieces(), filename="large")
    return form


async def many_connections(server: Server, name: str, count: int, data: bytes, due: int) -> None:
    """`count` connections send `data` and stay open. Then a further request must get `due`."""
    cost, writers = Cost(server.process), []
    for _ in range(count):
        writers.append((await asyncio.open_connection("127.0.0.1", server.port))[1])
        writers[-1].write(data)
        await writers[-1].drain()
    async with aiohttp.ClientSession() as http:
        url = f"http://127.0.0.1:{server.port}{COMPLETE}"
        async with http.post(url, data=io.BytesIO(padded(bodies.MAX_BODY_BYTES))) as reply:
            text = await reply.text()
    seconds, mib = cost.seconds_and_mib()
    claim = f"{name:34} {reply.status} in {seconds:5.2f} s, with {mib:4.0f} MiB more"
    check(reply.status == due, claim, text[:300])
    for writer in writers:
        writer.transport.abort()
    while server.process.num_fds() > 100:
        await asyncio.sleep(0.1)


async def run(folder: Path) -> None:
    async with serving(folder / "server", CONFIG, long_model(folder / "model")) as server:
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        for name, (route, limit, excess, make) in LIMITS.items():
            for size, due in ((limit, (200,)), (limit + excess, (400, 413))):
                body = make(size)
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                await attempt(server, f"{name} {size:,}", route, io.BytesIO(data), due)
        for size in (10**6, 4 * 10**6, 16 * 10**6):
            data = json.dumps(PLAIN | {"prompt": "a," * (size // 2)}).encode()
            await attempt(server, f"prompt characters {size:,}", COMPLETE, io.BytesIO(data), (400,))
        for size, status in ((MAX_FILE_BYTES, 200), (MAX_FILE_BYTES + 1, 413)):
            await attempt(server, f"upload {size:,}", "/v1/files", upload(size), (status,))

        size = bodies.MAX_BODY_BYTES
        head = f"POST {COMPLETE} HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode()
        count = 4 * allowance.MAX_HELD_BYTES // size
        await many_connections(
            server, f"{count} unfinished bodies", count, head + bytes(size - 1), 429
        )
        count = connection.MAX_CONNECTIONS
        await many_connections(server, f"connections {count:,}", count, head, 503)
        await attempt(
            server, "a plain request, after all that", COMPLETE, json.dumps(PLAIN), (200,)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(run(Path(name)))
    sys.exit(bool(failures))
