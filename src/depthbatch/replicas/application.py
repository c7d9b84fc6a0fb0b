"""`build` is the `import_path` of a Serve config. There the front is a deployment too."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.state import default_state_dir, holding
from depthbatch.replicas.cluster import keep_replica_on_loopback
from depthbatch.replicas.deployment import replicas_of
from depthbatch.replicas.front import running_front
from depthbatch.server.connection import MAX_CONNECTIONS

_SERVE_DECIDES = "host", "port", "ray_address", "ssl_certfile"


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are `model`, and what a configuration file may hold."""
    model, settings = _read(args)
    front = serve.deployment(
        Front,
        max_ongoing_requests=MAX_CONNECTIONS,
        # Batch jobs and the log have one owner, which must find its folder again.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        graceful_shutdown_timeout_s=settings.server.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return front.bind(args, replicas_of(model, settings))


def _read(args: Mapping[str, Any]) -> tuple[str, Settings]:
    table = dict(args)
    if not isinstance(model := table.pop("model", None), str):
        raise ConfigError("args needs a model: a Hugging Face name, or a folder")
    key = os.environ.get("DEPTHBATCH_API_KEY")
    settings = Settings.from_table(table, {} if key is None else {"api_key": key})
    for name in settings.file.flags.keys() & _SERVE_DECIDES:
        raise ConfigError(f"{name} has no effect in args: Serve's own settings decide it")
    return model, settings


@serve.ingress()
class Front:
    async def __init__(  # type: ignore[misc]
        self, args: Mapping[str, Any], replicas: DeploymentHandle[Any]
    ) -> None:
        keep_replica_on_loopback()
        model, settings = _read(args)
        state_dir = settings.server.state_dir or default_state_dir(settings.server.port)
        self._stack = contextlib.AsyncExitStack()
        self._stack.enter_context(holding(state_dir))
        front = running_front(model, settings, replicas, state_dir)
        self._app = (await self._stack.enter_async_context(front)).app

    async def __del__(self) -> None:
        await self._stack.aclose()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_without_id(message: Message) -> None:
                if "headers" in message:  # Serve's proxy adds the same one
                    message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
                await send(message)

            if scope["type"] == "http":  # we need no lifespan events
                await self._app(scope, receive, send_without_id)

        return app
