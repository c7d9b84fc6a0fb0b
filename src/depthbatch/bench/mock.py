"""A server with known delays, stalls and errors, against which to check the benchmark.

    python -m depthbatch.bench.mock --port 8001 --ttft-ms 100 --gap-ms 10

Each flag is also a field of the request, so one mock can stand for several servers.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import time
from dataclasses import dataclass, fields, replace
from typing import Any

import uvloop
from aiohttp import web


@dataclass
class Behaviour:
    ttft_ms: float = 100
    gap_ms: float = 10
    stall_ms: float = 0  # added to one gap of each answer,
    stall_after: int = 1  # after this many tokens
    slots: int = 0  # how many it answers at once, while the rest queue; 0 for all
    refuse_every: int = 0  # every Nth request gets a 429,
    fail_every: int = 0  # or a 500,
    break_every: int = 0  # or an error event after one token,
    drop_every: int = 0  # or loses its connection after one token


class Mock:
    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour = behaviour
        self.numbers = itertools.count(1)
        self.rooms: dict[int, asyncio.Semaphore] = {}
        self.app = web.Application(client_max_size=1 << 26)
        self.app.router.add_get("/health", self.models)
        self.app.router.add_get("/v1/models", self.models)
        self.app.router.add_post("/v1/completions", self.complete)
        self.app.router.add_post("/v1/chat/completions", self.complete)

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "mock", "object": "model"}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        arrived, number, body = time.monotonic(), next(self.numbers), await request.json()
        how = replace(self.behaviour, **{k: body[k] for k in vars(self.behaviour) if k in body})
        for every, status in ((how.refuse_every, 429), (how.fail_every, 500)):
            if every and number % every == 0:
                return web.json_response({"error": {"message": "as planned"}}, status=status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        room = self.rooms.setdefault(how.slots, asyncio.Semaphore(how.slots or 1 << 30))
        with contextlib.suppress(ConnectionError):
            if "messages" in body:
                await response.write(_event(choices=[{"delta": {"role": "assistant"}}]))
            async with room:
                await _answer(request, response, body, how, number, arrived)
        return response


async def _answer(
    request: web.Request,
    response: web.StreamResponse,
    body: dict[str, Any],
    how: Behaviour,
    number: int,
    arrived: float,
) -> None:
    start, count = time.monotonic(), body.get("max_tokens") or body.get("max_completion_tokens", 16)
    choice = {"delta": {"content": " word"}} if "messages" in body else {"text": " word"}
    token = _event(id=f"mock-{number}", choices=[{"index": 0, **choice, "finish_reason": None}])
    for index in range(count):
        # Each token is due at a fixed time, so that late timers do not add up.
        due_ms = how.ttft_ms + index * how.gap_ms + how.stall_ms * (index >= how.stall_after)
        await asyncio.sleep(max(start + due_ms / 1000 - time.monotonic(), 0))
        await response.write(token)
        if how.break_every and number % how.break_every == 0:
            return await response.write(_event(error={"message": "as planned"}))
        if how.drop_every and number % how.drop_every == 0 and request.transport:
            return request.transport.close()
    prompt = body.get("prompt") or " ".join(str(turn["content"]) for turn in body["messages"])
    inputs = len(prompt.split() if isinstance(prompt, str) else prompt)
    usage = {"prompt_tokens": inputs, "completion_tokens": count, "total_tokens": inputs + count}
    last = _event(choices=[], usage=usage, timings={"queue_ms": (start - arrived) * 1000})
    finish = _event(choices=[{"index": 0, "finish_reason": "length"}])
    return await response.write(finish + last + b"data: [DONE]\n\n")


def _event(**chunk: Any) -> bytes:
    return f"data: {json.dumps({'object': 'chunk', 'model': 'mock', **chunk})}\n\n".encode()


def main() -> None:
    parser = argparse.ArgumentParser(description="A server with known delays, stalls and errors.")
    parser.add_argument("--port", type=int, default=8001)
    for field in fields(Behaviour):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=field.type, default=field.default
        )
    flags = vars(parser.parse_args())
    port = flags.pop("port")
    app = Mock(Behaviour(**flags)).app
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main()
