"""`stoker fleet serve`: from a config to a running control process."""

import logging
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn

from stoker.config import FleetConfig, ServerConfig, settings_of
from stoker.config.sources import read_settings
from stoker.errors import ConfigError
from stoker.fleet.app import create_app
from stoker.fleet.artifacts import open_artifacts
from stoker.fleet.children import open_children
from stoker.fleet.database import database_url, open_database
from stoker.fleet.fleet import Fleet
from stoker.fleet.local import LocalDeployer
from stoker.fleet.pipeline.attempt import Workshop
from stoker.fleet.pipeline.safety import read_prompts
from stoker.fleet.pipeline.workflows import running_pipeline
from stoker.fleet.ray.connection import connected
from stoker.fleet.store import Store
from stoker.planning.devices import find_hardware
from stoker.server.http.listener import Listener
from stoker.server.web import DRAIN_SECONDS, uvicorn_settings
from stoker.system.files import try_lock
from stoker.system.textfile import read_text

log = logging.getLogger("stoker")

# The fleet gives each deployment its own.
_RESERVED = frozenset(
    """model revision hf_token quant lora chat_template reward_model served_model_name extra_model alias host port
    api_key memory_budget nnodes node_rank log_format log_requests replicas max_replicas replica_load
    ray_address""".split()  # noqa: SIM905
)


def serve(config: FleetConfig) -> None:
    with closing(Listener(config.host, config.port)) as listener, open_fleet(config) as fleet:
        if not listener.on_loopback and not config.api_key:
            text = "anyone who can reach %s may chat and vote, though such votes retire no model; see --api-key"
            log.warning(text, listener.url)
        if not config.safety_model:
            log.info("Safety is not scored, and gates no promotion; --safety-model names a judge.")
        app = create_app(fleet, on_loopback=listener.on_loopback)
        settings = uvicorn_settings(app, lifespan="on", timeout_graceful_shutdown=DRAIN_SECONDS)
        listener.listen()
        log.info("Ready: the fleet is at %s", listener.url)
        _Server(settings).run([listener.socket])


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        """Uvicorn's would raise the signal again once it has stopped, before the deployments have."""
        self.force_exit, self.should_exit = self.should_exit, True


@contextmanager
def open_fleet(config: FleetConfig) -> Iterator[Fleet]:
    """With its pipeline running. Whatever is wrong with the settings shows before any work resumes."""
    serve_settings, prompts, url = _serve_settings(config), read_prompts(config), database_url(config)
    if config.quality_text:
        read_text(Path(config.quality_text))
    artifacts = open_artifacts(config.artifacts or str(config.folder / "artifacts"))
    serving = ServerConfig(model="any", **serve_settings)
    with ExitStack() as stack:
        config = _enter_home(config, stack)
        artifacts.check()
        store = Store(stack.enter_context(open_database(url)))
        children = stack.enter_context(open_children(config.folder))
        if config.uses_ray:
            stack.enter_context(connected(config, serving.threads))
            from stoker.fleet.ray.deployer import RayDeployer

            fleet = Fleet(config, store, RayDeployer(config, artifacts.location))
        else:
            fleet = Fleet(config, store, LocalDeployer(config, artifacts, children, find_hardware(serving)))
        stack.enter_context(running_pipeline(Workshop(fleet, artifacts, children, serve_settings, prompts)))
        yield fleet


def _enter_home(config: FleetConfig, stack: ExitStack) -> FleetConfig:
    """Claims the folder, and returns the config with its admin key."""
    home, key_file = config.folder, config.folder / "admin-key"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        if not (lock := try_lock(home / "control.lock")):
            raise ConfigError(f"another `stoker fleet serve` is using {home}")
        stack.enter_context(lock)
        if config.admin_key:
            return config
        if not (key_file.exists() and read_text(key_file).strip()):
            with open(key_file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(secrets.token_urlsafe())
    except OSError as error:
        raise ConfigError(f"cannot use {home} as the fleet's home: {error.strerror}") from None
    log.info("Changes need the admin key: export STOKER_ADMIN_KEY=$(cat %s)", shlex.quote(str(key_file)))
    return replace(config, admin_key=read_text(key_file).strip())


def _serve_settings(config: FleetConfig) -> dict[str, Any]:
    settings = read_settings(Path(config.serve_config)) if config.serve_config else {}
    usable = {setting.name for setting in settings_of(ServerConfig)} - _RESERVED
    if refused := sorted(settings.keys() - usable):
        raise ConfigError(f"{config.serve_config}: {refused[0]} cannot be set for every deployment")
    return settings
