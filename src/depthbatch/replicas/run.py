"""`depthbatch serve --replicas`: the front runs in this process, on the one server's listener."""

import contextlib
import dataclasses
import logging
import re
import socket
from collections.abc import Iterator
from typing import Any

import uvloop

from depthbatch.core import host
from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.replicas.cluster import connected
from depthbatch.server.access import Access
from depthbatch.server.listen import answer_on, claimed
from depthbatch.weights.opening import open_checkpoint

logger = logging.getLogger("depthbatch")


def serve(model: str, settings: Settings) -> None:
    options = settings.server
    Access(settings.file, options.api_key)  # its errors, before the wait for Ray
    if options.ray_address is None:
        settings = _sharing_this_machine(settings)
    cpus = options.most_replicas * (settings.engine.threads or 1)
    with claimed(options) as (listener, state_dir):
        if options.ray_address is None:
            for each in settings.models(model):
                open_checkpoint(each.source, each.options)  # one download for all
        name = f"depthbatch-{socket.gethostname()}-{listener.getsockname()[1]}"
        with connected(options.ray_address, cpus), _deployed(name, model, settings) as replicas:
            from depthbatch.replicas.front import running_front

            front = running_front(model, settings, replicas, state_dir)
            uvloop.run(answer_on(listener, front, settings))


def _sharing_this_machine(settings: Settings) -> Settings:
    engine, count = settings.engine, settings.server.most_replicas
    engine = dataclasses.replace(
        engine,
        threads=engine.threads or max(1, host.usable_cores() // count),
        cache_memory_share=engine.cache_memory_share / count,
    )
    return dataclasses.replace(settings, engine=engine)


@contextlib.contextmanager
def _deployed(name: str, model: str, settings: Settings) -> Iterator[Any]:
    from ray import cluster_resources, serve

    from depthbatch.replicas.deployment import replicas_of

    options, gpus = settings.server, int(cluster_resources().get("GPU", 0))
    # A cluster may grow, but here a replica would wait for its GPU for ever.
    if (
        settings.engine.device == "cuda"
        and not options.ray_address
        and gpus < options.most_replicas
    ):
        raise ConfigError(f"each replica needs a GPU of its own, and Ray finds {gpus} here")
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    logger.info("Starting replicas of %s on Ray.", model)
    # On a cluster, Serve's warnings say why a replica finds no node. Here they are only tracebacks.
    level = "WARNING" if options.ray_address else "CRITICAL"
    serve.start(proxy_location="Disabled", logging_config={"log_level": level})
    try:
        try:
            handle = serve.run(replicas_of(model, settings), name=name, route_prefix=None)
        except RuntimeError:
            [status] = serve.status().applications[name].deployments.values()
            causes = re.findall(r"^depthbatch\.errors\.\w+: (.*)", status.message, re.MULTILINE)
            raise ConfigError(causes[-1] if causes else status.message) from None
        yield handle
    finally:
        if options.ray_address:  # a cluster outlives us, and may serve others
            serve.delete(name)
            if not ((left := serve.status()).applications or left.proxies):
                serve.shutdown()
