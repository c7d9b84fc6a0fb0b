"""Starts both processes, and serves until a signal comes."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvicorn
import uvloop

from depthbatch.checkpoint import Checkpoint
from depthbatch.engine.client import EngineProcess
from depthbatch.engine.messages import Start
from depthbatch.errors import ConfigError
from depthbatch.intake import Intake
from depthbatch.options import EngineOptions
from depthbatch.server.gate import Gate
from depthbatch.server.hub import Hub
from depthbatch.server.routes import make_app
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer

logger = logging.getLogger("depthbatch")

_KEEP_ALIVE_SECONDS = 120  # longer than proxies keep an idle connection
_DRAIN_SECONDS = 30


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    served_model_name: str | None
    chat_template: Path | None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, hub: Hub) -> None:
        super().__init__(config)
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ahead of uvicorn's own deadline, which cuts requests off with no error to read.
        reason = "the server shut down before this request was finished"
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._hub.fail, reason)
        await super().shutdown(sockets)


def serve(model: str, server: ServerOptions, options: EngineOptions) -> None:
    if server.api_key == "":
        raise ConfigError("the API key is empty; leave it out to serve without one")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    # Leave by an exception, so that the engine is ended. Uvicorn passes this on after draining.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with socket.socket(socket.AF_INET6 if ":" in server.host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _claiming(server.host, server.port):  # now, not after the wait for the model
            listener.bind((server.host, server.port))
        checkpoint = Checkpoint.open(model, options.revision)
        logger.info("Loading %s. The first start on a machine also compiles the kernels.", model)
        with EngineProcess(Start(checkpoint, options)) as engine:
            uvloop.run(
                _run(server.served_model_name or model, server, checkpoint, engine, listener)
            )


async def _run(
    name: str,
    server: ServerOptions,
    checkpoint: Checkpoint,
    engine: EngineProcess,
    listener: socket.socket,
) -> None:
    tokenizer, template = Tokenizer(checkpoint), ChatTemplate(checkpoint, server.chat_template)
    ready = await engine.ready()
    hub = Hub(engine)
    config = uvicorn.Config(
        Gate(make_app(hub, Intake(ready.info, tokenizer, template), name), server.api_key),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS + 2,
    )
    gc.freeze()
    host, port = listener.getsockname()[:2]
    with _claiming(host, port):  # another server may have bound it too, and been ready first
        listener.listen(config.backlog)
    logger.info("%s", ready.summary)
    if not tokenizer.exists:
        logger.warning("There is no tokenizer.json: prompts must be token ids, and text is empty.")
    if server.api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s can use this server: set --api-key.", host)
    logger.info("Ready at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    pump = asyncio.create_task(hub.pump())
    try:
        await _Server(config, hub).serve([listener])
    finally:
        pump.cancel()


@contextlib.contextmanager
def _claiming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None
