"""The load generator for any server that speaks OpenAI's protocol, of streams or of embeddings."""

import asyncio
import contextlib
import json
import os
import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
import uvloop
from pydantic import TypeAdapter
from yarl import URL

from depthbatch.bench.schedule import Record, Schedule, Status
from depthbatch.bench.settings import BenchError
from depthbatch.bench.targets import TargetSpec, without_password
from depthbatch.bench.traffic import Request, is_chat

HEARTBEAT = 0.02
MAX_EVENT_BYTES = 16 << 20
TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
_parse_reply = TypeAdapter(dict[str, Any]).validate_json


class Post(NamedTuple):
    url: URL
    headers: dict[str, str]
    data: bytes


class StreamError(Exception):
    """The server answered 200, then failed."""


class HttpTarget:
    def __init__(self, spec: TargetSpec, timeout: float) -> None:
        self.spec, self.timeout = spec, timeout
        self.model, self._has_one_model = spec.settings.get("model"), False
        self.shown, self.checked = without_password(spec.address), False
        try:
            url = URL(spec.address if "://" in spec.address else f"http://{spec.address}")
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError("it needs http:// or https:// and a host")
        except ValueError as error:
            raise BenchError(f"{self.shown} is not a URL: {error}") from None
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        has_version = path != url.path.rstrip("/") or "/v1" in path
        self.base = url.with_path(path if has_version else f"{path}/v1", keep_query=True)
        self.chat_only = url.path.rstrip("/").endswith("/chat/completions")
        self.cache_key = str(url.origin())
        with contextlib.suppress(ValueError, OSError):  # each open request is a socket
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def _route(self, name: str) -> URL:
        return (self.base / name).with_query(self.base.query)

    def _headers(self, key: str | None) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        key = key or self.spec.settings.get("api_key")
        return headers | {"Authorization": f"Bearer {key.strip()}"} if key else headers

    def open(self) -> bool:
        is_cold, self.checked = not self.checked, True
        if is_cold:
            uvloop.run(self._check())
        return is_cold

    async def _check(self) -> None:
        """See that the server is there, and ask it for its model's name if none was given."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30)) as session,
                session.get(
                    self._route("models"), headers=self._headers(None), allow_redirects=False
                ) as response,
            ):
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BenchError(f"cannot reach {self.shown}: {_reason(error)}") from None
        if status in (401, 403) and not self.model:
            raise BenchError(f"{self.shown} answered {status}: give it a valid --api-key")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            listed = json.loads(text)["data"]
            self.model, self._has_one_model = self.model or listed[0]["id"], len(listed) == 1

    def prepare(self, request: Request) -> Post:
        headers = self._headers(os.environ.get(request.stream.api_key_env or ""))
        if request.texts:
            # Given no name, a server of several models picks its embedder.
            name = self.spec.settings.get("model", self.model if self._has_one_model else None)
            fields = {"model": name, **request.body, "input": request.texts}
            return Post(self._route("embeddings"), headers, _json(fields))
        prompt = request.prompt_to_send("chat" if self.chat_only else "text")
        body = {"model": self.model, "max_tokens": request.output_tokens, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if request.stream.send_as == "ids":
            body["return_token_ids"] = True  # a server without a tokenizer has no text to send
        body |= {**request.body, "messages" if is_chat(prompt) else "prompt": prompt}
        route = self._route("chat/completions" if is_chat(prompt) else "completions")
        return Post(route, headers, _json(body))

    def run(self, schedule: Schedule, tick: Callable[[], None]) -> dict[str, Any]:
        return {"generator": uvloop.run(self._run(schedule, tick))}

    async def _run(self, schedule: Schedule, tick: Callable[[], None]) -> dict[str, float]:
        loop, wake = asyncio.get_running_loop(), asyncio.Event()
        tasks: set[asyncio.Task[None]] = set()
        longest_pause = 0.0

        async def send(record: Record, post: Post) -> None:
            record.sent = clock()
            status, error = await self._exchange(session, post, record, clock)
            schedule.finish(record, clock(), status, error)
            wake.set()

        def clock() -> float:
            return time.perf_counter() - start

        # No limit on connections: a pool would close the loop, and hide the server's queue.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            start, cpu_start = time.perf_counter(), time.process_time()
            try:
                async with asyncio.TaskGroup() as group:
                    while not schedule.done:
                        for record, post in schedule.take_due(clock()):
                            task = group.create_task(send(record, post))
                            tasks.add(task)
                            task.add_done_callback(tasks.discard)
                        tick()
                        until = min(schedule.next_due, clock() + HEARTBEAT)
                        timer = loop.call_later(max(until - clock(), 0.001), wake.set)
                        await wake.wait()
                        wake.clear()
                        timer.cancel()
                        longest_pause = max(longest_pause, clock() - until)
                    for task in tasks:
                        task.cancel()
            finally:
                schedule.cancel_open(clock())
        cpu_share = (time.process_time() - cpu_start) / clock()
        return {"cpu_share": cpu_share, "longest_pause_ms": longest_pause * 1000}

    async def _exchange(
        self, session: aiohttp.ClientSession, post: Post, record: Record, clock: Callable[[], float]
    ) -> tuple[Status, str | None]:
        try:
            async with (
                asyncio.timeout(self.timeout),
                session.post(
                    post.url, data=post.data, headers=post.headers, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    text = (await response.content.read(1 << 16)).decode(errors="replace")
                    refused = 400 <= response.status < 500 or response.status == 503
                    error = f"HTTP {response.status}: {_message(text)}"
                    return "refused" if refused else "failed", error
                await (_read_vectors if record.texts else _read_stream)(response, record, clock)
        except TimeoutError:
            return "failed", f"timeout: not finished after {self.timeout:g} s"
        except (aiohttp.ClientError, OSError) as error:
            return "failed", f"connection: {_reason(error)}"
        except StreamError as error:
            return "failed", f"stream: {error}"
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            return "failed", f"protocol: an event is not an OpenAI chunk ({_reason(error)})"
        return "ok", None


def _json(fields: dict[str, Any]) -> bytes:
    return json.dumps({key: value for key, value in fields.items() if value is not None}).encode()


async def _read_vectors(
    response: aiohttp.ClientResponse, record: Record, clock: Callable[[], float]
) -> None:
    reply = _parse_reply(await response.read())  # several times faster at floats than `json`
    if (count := len(reply.get("data") or ())) != record.texts:
        raise StreamError(f"the reply has {count} vectors for {record.texts} texts")
    record.input_tokens = _count((reply.get("usage") or {}).get("prompt_tokens"))
    record.output_tokens, record.id = 0, str(reply["id"]) if "id" in reply else None
    record.timings = reply["timings"] if isinstance(reply.get("timings"), dict) else None


async def _read_stream(
    response: aiohttp.ClientResponse, record: Record, clock: Callable[[], float]
) -> None:
    rest, finished = b"", False
    async for data in response.content.iter_any():
        now = clock()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            finished |= _read_line(line, record, now)
        if len(rest) > MAX_EVENT_BYTES:
            raise StreamError("an event is longer than 16 MiB")
    if not (_read_line(rest, record, clock()) or finished):
        if response.content_type != "text/event-stream":
            raise StreamError(f"the reply is {response.content_type}, not a stream of events")
        raise StreamError("it ended without a finish reason or [DONE]")


def _read_line(line: bytes, record: Record, now: float) -> bool:
    """Note what a line of server-sent events says. Returns whether it finishes the answer."""
    if line.startswith(b"error:"):  # llama.cpp
        raise StreamError(_message(line[6:].decode(errors="replace")))
    if not line.startswith(b"data:") or not (text := line[5:].decode(errors="replace").strip()):
        return False
    if text == "[DONE]":
        return True
    chunk, finished = json.loads(text), False
    if chunk.get("error"):
        raise StreamError(_message(text))
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta")
        if choice.get("text") or choice.get("token_ids") or (delta and _has_tokens(delta)):
            record.arrivals.append(now)
        if reason := choice.get("finish_reason"):
            if reason in ("error", "abort"):
                raise StreamError(f"it finished with {reason}")
            finished = True
    if usage := chunk.get("usage"):
        record.input_tokens = _count(usage.get("prompt_tokens"))
        record.output_tokens = _count(usage.get("completion_tokens"))
        record.cached_tokens = _count(
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        )
    if isinstance(chunk.get("timings"), dict):
        record.timings = json.loads(text, parse_constant=lambda _: None)["timings"]  # NaN
    if record.id is None and "id" in chunk:
        record.id = str(chunk["id"])
    return finished


def _has_tokens(delta: dict[str, Any]) -> bool:
    return any(map(delta.get, TOKEN_FIELDS))


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def _message(text: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = json.loads(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    return " ".join(text.split())[:300]


def _reason(error: BaseException) -> str:
    return without_password(str(error))[:300] or type(error).__name__
