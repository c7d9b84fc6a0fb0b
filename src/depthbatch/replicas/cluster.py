"""Starts a Ray that keeps to this machine, or joins a cluster."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
from collections.abc import Iterator
from unittest import mock

from depthbatch.core.errors import ConfigError

_OBJECT_STORE_BYTES = 512 << 20  # only large bodies pass through it
_LOOPBACK_NAMES = "localhost", "127.0.0.1"
_QUIET = {
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # of Ray, about itself
}


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """Call this before anything imports Ray, which reads its environment only once."""
    if not importlib.util.find_spec("ray"):
        raise ConfigError("replicas need Ray: install depthbatch with its extra, as in '.[ray]'")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None or address.rpartition(":")[0] in _LOOPBACK_NAMES:
        # Despite its name, this holds on Linux too. Without it Ray listens on every interface,
        # and finds its own address by opening a socket to a public DNS server.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if address is None:  # or any user of this machine could run code as ours
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    import ray

    try:
        try:
            if address is None:
                _start(cpus)
            else:
                ray.init(address, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            what = f"join the Ray cluster at {address}" if address else "start a local Ray"
            raise ConfigError(f"cannot {what}: {error}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Serve opens a gRPC port on every interface, even where Ray itself listens on loopback."""
    import ray
    from ray.serve._private import replica

    if (host := ray.util.get_node_ip_address()) in _LOOPBACK_NAMES:
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, f"{host}:0")


def _start(cpus: int) -> None:
    import ray

    # Ray's API server asks the clouds' metadata addresses where it runs, even with the dashboard
    # and usage reports off. No setting prevents that, and we need none of the server.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # describing a TPU would ask a metadata address too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
