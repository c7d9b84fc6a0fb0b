"""Holds the port, and serves until a signal comes."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from depthbatch.core.config import ConfigFile, Settings, read_config
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import ServerOptions
from depthbatch.core.state import default_state_dir, holding
from depthbatch.server.access import Access
from depthbatch.server.connection import Connection
from depthbatch.server.tls import renew_certificate, tls_context

logger = logging.getLogger("depthbatch")

_KEEP_ALIVE_SECONDS = 120  # longer than proxies keep an idle connection
_LAST_WORDS_SECONDS = 1  # after the drain, for clients to read their errors


@dataclass(frozen=True)
class Endpoint:
    """What answers on the port: one engine, or the front of several."""

    app: ASGIApp
    access: Access
    close: Callable[[str], None]  # ends every open request with this error
    set_workloads: Callable[[ConfigFile], None]  # raises ConfigError, and then changes nothing


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, endpoint: Endpoint, drain_seconds: float) -> None:
        super().__init__(config)
        self._endpoint, self._drain_seconds = endpoint, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ahead of uvicorn's own deadline, which cuts requests off with no error to read.
        reason = "the server shut down before this request was finished"
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_seconds, self._endpoint.close, reason)
        loop.call_later(self._drain_seconds + _LAST_WORDS_SECONDS, self._drop_connections)
        logger.info("Shutting down. Open requests have %g seconds.", self._drain_seconds)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.contextmanager
def claimed(options: ServerOptions) -> Iterator[tuple[socket.socket, Path]]:
    """The port and the state folder."""
    host, port = options.host, options.port
    tls_context(options)  # its errors, before the wait for the model
    # Leave by an exception, so that the engine is ended. Uvicorn passes this on after draining.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    with _claiming(host, port):
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _claiming(host, port):  # now, not after the wait for the model
            listener.bind((host, port))
        state_dir = options.state_dir or default_state_dir(listener.getsockname()[1])
        with holding(state_dir):
            yield listener, state_dir


async def answer_on(
    listener: socket.socket, starting: AbstractAsyncContextManager[Endpoint], settings: Settings
) -> None:
    options = settings.server
    async with starting as endpoint:
        config = uvicorn.Config(
            endpoint.app,
            http=Connection,
            lifespan="off",
            ws="none",
            log_level="error",  # it warns of each malformed request, which a client can repeat
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(options.drain_seconds) + _LAST_WORDS_SECONDS + 2,
        )
        config.load()
        config.ssl = tls = tls_context(options)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, _reload, endpoint, settings, tls)
        gc.freeze()
        host, port = listener.getsockname()[:2]
        # Another server may have bound it too, and been ready first.
        with _claiming(host, port):
            listener.listen(config.backlog)
        if not endpoint.access.has_keys and not ipaddress.ip_address(host).is_loopback:
            logger.warning("Anyone who can reach %s can use this server: set --api-key.", host)
        scheme, host = "https" if tls else "http", f"[{host}]" if ":" in host else host
        logger.info("Ready at %s://%s:%d/v1", scheme, host, port)
        await _Server(config, endpoint, options.drain_seconds).serve([listener])


def _reload(endpoint: Endpoint, settings: Settings, tls: ssl.SSLContext | None) -> None:
    """Read the certificate, workloads and keys again. Other settings last as long as the server."""
    if tls:
        try:
            renew_certificate(tls, settings.server)
            logger.info("Reloaded the certificate.")
        except ConfigError as error:
            logger.error("The certificate was not reloaded, and the old one stays: %s", error)
    if settings.path is None:
        if not tls:
            logger.warning("There is no --config file to reload.")
        return
    try:
        file = read_config(settings.path)
        api_key = settings.given.get("api_key", file.flags.get("api_key"))
        if endpoint.access.has_keys and not (api_key or file.keys):
            raise ConfigError("it has no keys, and only a restart opens the server to everyone")
        Access(file, api_key)  # so that nothing can fail once the workloads have changed
        endpoint.set_workloads(file)
    except ConfigError as error:
        logger.error("The configuration was not reloaded, and the old one stays: %s", error)
        return
    endpoint.access.load(file, api_key)
    flags, old_flags = ({**each.flags, "api_key": None} for each in (file, settings.file))
    if (flags, file.extra_models) != (old_flags, settings.file.extra_models):
        logger.warning("Flags in %s have changed, and wait for a restart.", settings.path)
    logger.info("Reloaded %d workloads and %d keys.", len(file.workloads), len(file.keys))


@contextlib.contextmanager
def _claiming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # TypeError: it is no host name
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}") from None
