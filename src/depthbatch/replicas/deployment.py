"""How Ray Serve is to run, route to and scale the replicas."""

import dataclasses
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from depthbatch.core.config import Settings
from depthbatch.replicas.replica import Replica
from depthbatch.replicas.router import PrefixRouter
from depthbatch.server.connection import MAX_CONNECTIONS

_TARGET_FILL = 0.8  # of a replica's seats, counting the requests that wait for one
_SHRINK_AFTER_SECONDS = 600  # a removed replica takes its prefix cache with it


def replicas_of(model: str, settings: Settings) -> serve.Application:
    engine, options = settings.engine, settings.server
    count: dict[str, Any] = {"num_replicas": options.replicas or 1}
    if options.most_replicas > count["num_replicas"]:
        scaling = {
            "min_replicas": count["num_replicas"],
            "max_replicas": options.most_replicas,
            "target_ongoing_requests": _TARGET_FILL * engine.max_num_seqs,
            "downscale_delay_s": _SHRINK_AFTER_SECONDS,
        }
        count = {"autoscaling_config": scaling}
    routing: dict[str, Any] = {
        "request_router_class": PrefixRouter,
        "request_router_kwargs": {"seats": engine.max_num_seqs},
    }
    deployment = serve.deployment(
        Replica,
        **count,
        ray_actor_options={
            "num_cpus": engine.threads or 1,
            "num_gpus": int(engine.device == "cuda"),
        },
        request_router_config=RequestRouterConfig(**routing),
        # Ray's queue knows no priorities, so requests wait in the engine's.
        max_ongoing_requests=10 * MAX_CONNECTIONS,
        max_queued_requests=MAX_CONNECTIONS,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=options.drain_seconds,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    return deployment.bind(model, _for_a_replica(settings))


def _for_a_replica(settings: Settings) -> Settings:
    """No secret, since Ray stores these, and no log, which is the front's."""
    return Settings(
        dataclasses.replace(settings.engine, threads=settings.engine.threads or 1),
        dataclasses.replace(settings.server, api_key=None, request_log_mb=0, log_stdout=False),
        dataclasses.replace(settings.file, flags={}, keys={}),
        path=None,
        given={},
    )
