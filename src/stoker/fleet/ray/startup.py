"""`stoker serve --replicas N`."""

import logging
import os
import socket
from contextlib import suppress
from dataclasses import replace
from functools import partial

from stoker.config import ServerConfig
from stoker.errors import ConfigError
from stoker.fleet.ray.connection import connected
from stoker.server.http.listener import Listener
from stoker.server.web import DrainingServer


def serve_replicas(config: ServerConfig, listener: Listener) -> None:
    if config.nnodes > 1:
        raise ConfigError("a replica must fit on one machine, so replicas cannot be combined with nnodes")
    with connected(config, config.threads):
        from ray import serve

        from stoker.fleet.ray.application import launch, resources_of, wait_until_running
        from stoker.fleet.ray.front import front_app, log_line

        # The same after a crash, so that the next start replaces what was left on a shared cluster.
        name = f"stoker-{socket.gethostname()}-{listener.url.removeprefix('http://').replace(':', '-')}"
        fewest, most = config.replica_range
        resources = resources_of(config, most)
        shown = "Replicas %s, each with %d of Ray's CPUs and %d of its GPUs"
        count = f"{fewest} to {most}" if most > fewest else fewest
        logging.getLogger("stoker").info(shown, count, resources["num_cpus"], resources["num_gpus"])
        behind = replace(config, api_key=None)  # the front checks it, so it need not travel
        try:
            launch(name, partial(_in_folder, os.getcwd(), behind), config, resources)
            app = front_app(wait_until_running(name, log_line), config, on_loopback=listener.on_loopback, say=log_line)
            DrainingServer(app, listener, [each.name for each in config.each_model()]).serve_until_stopped()
        finally:
            if config.ray_address:
                serve.delete(name)


def _in_folder(folder: str, config: ServerConfig) -> ServerConfig:
    """So that relative paths mean the same, on machines that share the folder."""
    with suppress(OSError):
        os.chdir(folder)
    return config
