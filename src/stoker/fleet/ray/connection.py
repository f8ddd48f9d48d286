"""Joins a Ray cluster, or starts a private one."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from stoker.config.server import ClusterConfig
from stoker.errors import ConfigError

_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first means loopback only
_OBJECT_STORE_BYTES = 256 * 2**20  # for request bodies alone; the default is 30% of RAM


@contextmanager
def connected(config: ClusterConfig, threads: int | None) -> Iterator[None]:
    """Ray reads its variables when it is imported, so import it inside this."""
    if not all(map(find_spec, ("ray", "fastapi", "grpc"))):
        raise ConfigError("replicas need Ray Serve. Run `pip install 'stoker[ray]'`")
    address = config.ray_address
    if address:
        _require_reachable(address)
    else:
        os.environ.update(_PRIVATE)
    import ray
    from ray import serve

    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address, **options)
        else:
            cpus = max(os.cpu_count() or 1, config.replica_range[1] * (threads or 1))
            sizes = {"num_cpus": cpus, "object_store_memory": _OBJECT_STORE_BYTES}
            with without_dashboard():
                ray.init("local", include_dashboard=False, **sizes, **options)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join Ray at {address or 'this machine'}: {error}") from None
    try:
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
        yield
    finally:
        ray.shutdown()


def without_dashboard() -> AbstractContextManager[object]:
    """Even with the dashboard and usage reports off, its process starts and probes the clouds' metadata services."""
    return patch("ray._private.node.Node.start_api_server")


def _require_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"ray_address must be the head node's HOST:PORT, or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ConfigError(f"cannot reach Ray at {address}: {error.strerror or error}") from None
