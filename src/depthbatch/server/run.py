"""Starts both processes, and serves until a signal comes."""

import asyncio
import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
import uvloop
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from depthbatch.checkpoint import Checkpoint
from depthbatch.config import Settings, read_config
from depthbatch.engine.messages import Start
from depthbatch.engine.requests import check_workloads
from depthbatch.engine.supervisor import Supervisor
from depthbatch.errors import ConfigError
from depthbatch.intake import Intake
from depthbatch.server.access import Access
from depthbatch.server.batches import attach as batches
from depthbatch.server.connection import Connection
from depthbatch.server.gate import Gate
from depthbatch.server.hub import Hub
from depthbatch.server.observe import attach as observe
from depthbatch.server.routes import make_app
from depthbatch.server.service import Service
from depthbatch.server.site import Site
from depthbatch.state import default_state_dir, holding
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer

logger = logging.getLogger("depthbatch")

_KEEP_ALIVE_SECONDS = 120  # longer than proxies keep an idle connection
_LAST_WORDS_SECONDS = 1  # after the drain, for clients to read their errors


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, hub: Hub, drain_seconds: float) -> None:
        super().__init__(config)
        self._hub, self._drain_seconds = hub, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ahead of uvicorn's own deadline, which cuts requests off with no error to read.
        reason = "the server shut down before this request was finished"
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_seconds, self._hub.close, reason)
        loop.call_later(self._drain_seconds + _LAST_WORDS_SECONDS, self._drop_connections)
        logger.info("Shutting down. Open requests have %g seconds.", self._drain_seconds)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(model: str, settings: Settings) -> None:
    host, port = settings.server.host, settings.server.port
    # Leave by an exception, so that the engine is ended. Uvicorn passes this on after draining.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    with _claiming(host, port):
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _claiming(host, port):  # now, not after the wait for the model
            listener.bind((host, port))
        state_dir = settings.server.state_dir or default_state_dir(listener.getsockname()[1])
        with holding(state_dir):
            uvloop.run(_run(model, settings, listener, state_dir))


@contextlib.asynccontextmanager
async def running_service(model: str, settings: Settings) -> AsyncIterator[Service]:
    """An engine's process, and all that it takes to answer a request but HTTP."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    server, options = settings.server, settings.engine
    access = Access(settings.file, server.api_key)
    checkpoint = Checkpoint.open(model, options.revision)
    logger.info("Loading %s. The first start on a machine also compiles the kernels.", model)
    with Supervisor(Start(checkpoint, options, access.workloads)) as engine:
        tokenizer, template = Tokenizer(checkpoint), ChatTemplate(checkpoint, server.chat_template)
        ready = await engine.ready()
        logger.info("%s", ready.summary)
        if not tokenizer.exists:
            logger.warning(
                "There is no tokenizer.json: prompts must be token ids, and text is empty."
            )
        hub, intake = Hub(engine, options.max_num_seqs), Intake(ready.info, tokenizer, template)
        pump = asyncio.create_task(hub.pump())
        try:
            yield Service(hub, intake, access, server.served_model_name or model, options)
        finally:
            pump.cancel()


async def _run(model: str, settings: Settings, listener: socket.socket, state_dir: Path) -> None:
    async with running_service(model, settings) as service:
        hub, access, options = service.hub, service.access, settings.server
        site = Site(make_app(service), hub, service, access, options, state_dir, service.model_name)
        async with observe.attach(site), batches.attach(site):
            config = uvicorn.Config(
                _outer_app(site),
                http=Connection,
                lifespan="off",
                ws="none",
                log_level="error",  # it warns of each malformed request, which a client can repeat
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(options.drain_seconds) + _LAST_WORDS_SECONDS + 2,
            )
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, service, settings)
            gc.freeze()
            host, port = listener.getsockname()[:2]
            # Another server may have bound it too, and been ready first.
            with _claiming(host, port):
                listener.listen(config.backlog)
            if not access.has_keys and not ipaddress.ip_address(host).is_loopback:
                logger.warning("Anyone who can reach %s can use this server: set --api-key.", host)
            logger.info("Ready at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
            await _Server(config, hub, options.drain_seconds).serve([listener])


def _outer_app(site: Site) -> ASGIApp:
    gate = Gate(site.app, site.access, site.hub)
    if not site.options.cors_origins:
        return gate
    # Outside the gate, since a browser's preflight carries no key.
    exposed = ["x-request-id", "retry-after", "server-timing"]
    return CORSMiddleware(gate, site.options.cors_origins, ["*"], ["*"], expose_headers=exposed)


def _reload(service: Service, settings: Settings) -> None:
    """Read workloads and keys again. Other settings last as long as the server."""
    if settings.path is None:
        logger.warning("There is no --config file to reload.")
        return
    try:
        file = read_config(settings.path)
        info = dataclasses.replace(service.intake.info, workloads=file.workloads)
        check_workloads(info)
        api_key = settings.given.get("api_key", file.flags.get("api_key"))
        if service.access.has_keys and not (api_key or file.keys):
            raise ConfigError("it has no keys, and only a restart opens the server to everyone")
        service.access.load(file, api_key)
    except ConfigError as error:
        logger.error("The configuration was not reloaded, and the old one stays: %s", error)
        return
    service.intake.info = info
    service.hub.engine.set_workloads(file.workloads)
    if {**file.flags, "api_key": None} != {**settings.file.flags, "api_key": None}:
        logger.warning("Flags in %s have changed, and wait for a restart.", settings.path)
    logger.info("Reloaded %d workloads and %d keys.", len(file.workloads), len(file.keys))


@contextlib.contextmanager
def _claiming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # TypeError: it is no host name
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}") from None
