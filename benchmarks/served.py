"""A real server for the soak, the limits and the growth benchmarks, and their verdicts."""

import asyncio
import contextlib
import json
import resource
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import psutil
from replies import CHAT, COMPLETIONS, Json, read_stream, read_whole
from serving import launched

DATA = Path(__file__).parents[1] / "tests/data"
TINY = DATA / "golden/ouro"


def copy_tokenizer(folder: Path) -> None:
    """A real one, of 4,096 tokens."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((DATA / "ouro-mini" / name).read_bytes())


def long_model(folder: Path) -> Path:
    """The tiny model's shape with a real tokenizer and a long context, for random weights."""
    folder.mkdir()
    copy_tokenizer(folder)
    config = json.loads((TINY / "config.json").read_text())
    config |= {"vocab_size": 4096, "max_position_embeddings": 131_072}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Cost:
    """What a process has spent since this was made. Linux only."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # starts its peak afresh
        self._before = self._read()

    def seconds_and_mib(self) -> tuple[float, float]:
        """Processor time, and the rise of its peak memory."""
        seconds, mib = self._read()
        return seconds - self._before[0], mib - self._before[1]

    def _read(self) -> tuple[float, float]:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return sum(self._process.cpu_times()[:2]), int(status.split("VmHWM:")[1].split()[0]) / 1024


def route_of(body: Json) -> str:
    return CHAT if "messages" in body else COMPLETIONS


@dataclass
class Server:
    process: psutil.Process
    port: int
    state: Path
    http: aiohttp.ClientSession

    @property
    def engine(self) -> psutil.Process:
        children = self.process.children()
        return next(child for child in children if "depthbatch.engine.worker" in child.cmdline())

    async def wait_until(self, **wanted: Any) -> None:
        async with asyncio.timeout(180):
            while True:
                async with self.http.get("/health") as reply:
                    if reply.status == 200 and wanted.items() <= (await reply.json()).items():
                        return
                await asyncio.sleep(0.2)

    async def ask(
        self, name: str, body: Json, route: str | None = None, pause: float = 0
    ) -> tuple[int, Any]:
        """The status, and each choice's answer or the error. Raises unless it ends."""
        route = route or route_of(body)
        request = self.http.post(route, data=json.dumps(body), headers={"x-request-id": name})
        async with request as reply:
            if reply.status != 200:
                return reply.status, (await reply.json())["error"]
            if not body.get("stream"):
                return 200, read_whole(route, await reply.json())
            data = b""
            while piece := await reply.content.read(256 if pause else -1):
                data += piece
                await asyncio.sleep(pause)
        return read_stream(route, data)

    async def send(
        self, name: str, body: Json, route: str | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        data = json.dumps(body)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"Connection: close\r\nX-Request-Id: {name}\r\nContent-Length: {len(data)}"
        writer.write(f"POST {route or route_of(body)} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        return reader, writer


@contextlib.asynccontextmanager
async def serving(folder: Path, config: str, model: Path | str = TINY) -> AsyncIterator[Server]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    folder.mkdir()
    (folder / "config.toml").write_text(config)
    with launched(model, folder, "--config", folder / "config.toml") as (url, process):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            yield Server(process, urlsplit(url).port, folder, http)
        process.terminate()
        check(process.wait(60) == 0, "the server ended with status 0")
    log = (folder / "log").read_text()
    check("Traceback" not in log, "its log has no traceback", log)


failures: list[str] = []


def check(holds: bool, claim: str, evidence: object = "") -> None:
    print(f"ok      {claim}" if holds else f"FAILED  {claim}: {str(evidence)[-4000:]}", flush=True)
    failures.extend([] if holds else [claim])
