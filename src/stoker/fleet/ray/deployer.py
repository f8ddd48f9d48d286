"""The deployer for a Ray cluster. Each deployment's front runs in the control process, on loopback."""

import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stoker.config import FleetConfig, ServerConfig
from stoker.errors import StokerError
from stoker.fleet.artifacts import open_artifacts, remove_folder
from stoker.fleet.deployer import Address, Deployment, Log
from stoker.fleet.ray.application import launch, outage_of, resources_of, wait_until_running
from stoker.fleet.ray.front import Say, front_app
from stoker.server.http.listener import Listener
from stoker.server.web import DrainingServer
from stoker.system.files import lock
from stoker.system.textfile import read_text, write_text

_NEIGHBOURS = 4  # without `threads`, the deployments for which a cluster's CPUs are divided
_COPIES = "~/.cache/stoker/replicas"  # on each machine
_WATCH_SECONDS, _CLOSING_SECONDS = 2.0, 10.0


@dataclass
class _Front:
    address: Address
    server: DrainingServer
    log: Log
    outage: str | None = None


class RayDeployer:
    """An application has its deployment's name, so a repeated `deploy` replaces it and never doubles it."""

    def __init__(self, config: FleetConfig, artifacts: str) -> None:
        self._config, self._artifacts = config, artifacts
        self._prefix = f"stoker-{_identity(config.folder / 'ray-identity')}-"
        self._fronts: dict[str, _Front] = {}
        self._wanted: set[str] = set()
        self._turns: dict[str, threading.Lock] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="replicas", daemon=True)
        self._watcher.start()

    def deploy(self, deployment: Deployment, log: Log) -> None:
        name, config = deployment.name, self._config
        with self._turns.setdefault(name, threading.Lock()):
            deadline, application = time.monotonic() + config.deploy_timeout, self._prefix + name
            settings = ServerConfig(**deployment.settings_in(Path()))
            resources = resources_of(settings, config.replica_range[1] * _NEIGHBOURS)
            say: Say = lambda line: log(line["text"])  # noqa: E731

            def check() -> None:
                if name not in self._wanted or self._closed.is_set():
                    raise StokerError("it was stopped")
                if time.monotonic() > deadline:
                    raise StokerError(f"its replicas were not ready in {config.deploy_timeout} s")

            if front := self._fronts.get(name):
                while front.outage:
                    check()
                    self._closed.wait(_WATCH_SECONDS)
                return
            try:
                with self._lock:
                    self._wanted.add(name)
                    check()
                    launch(application, partial(_fetched, deployment, self._artifacts, application), config, resources)
                log(f"Each replica reserves {resources['num_cpus']} CPUs and {resources['num_gpus']} GPUs")
                handle, key = wait_until_running(application, say, check), secrets.token_urlsafe()
                guarded = ServerConfig(model=name, api_key=key, max_body_size=settings.max_body_size)
                with self._lock:
                    check()
                    listener = Listener("127.0.0.1", 0)
                    server = DrainingServer(front_app(handle, guarded, on_loopback=True, say=say), listener)
                    server.serve_on_thread()
                    self._fronts[name] = _Front(Address(listener.url, key), server, log)
            except StokerError:
                self.remove(name)
                raise

    def address(self, name: str) -> Address | None:
        front = self._fronts.get(name)
        return front.address if front and not front.outage else None

    def outage(self, name: str) -> str | None:
        front = self._fronts.get(name)
        return front.outage if front else None

    def names(self) -> set[str]:
        found = serve.status().applications
        return {each.removeprefix(self._prefix) for each in found if each.startswith(self._prefix)}

    def remove(self, name: str) -> None:
        self._stop(name)
        forget = ray.remote(num_cpus=0)(_forget)
        alive = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
        for task in [forget.options(scheduling_strategy=node).remote(self._prefix + name) for node in alive]:
            with suppress(ray.exceptions.RayError):  # the machine has gone
                ray.get(task)

    def close(self) -> None:
        """Fetched files stay, for the next start."""
        self._closed.set()
        self._watcher.join(_CLOSING_SECONDS)  # or its next look, with Ray shut down, would start a new cluster
        for name in list(self._wanted):
            self._stop(name)

    def _watch(self) -> None:
        """Ray replaces dead replicas by itself, and tells nobody."""
        while not self._closed.wait(_WATCH_SECONDS):
            fronts = dict(self._fronts)  # first, since the status may be older than a later one
            with suppress(ray.exceptions.RayError):  # replicas serve on while Serve's controller is away
                found = serve.status().applications if fronts else {}
                for name, front in fronts.items():
                    before, front.outage = front.outage, outage_of(found.get(self._prefix + name))
                    if front.outage != before and name in self._wanted:
                        with suppress(Exception):  # the database may be away too
                            front.log(f"Down: {front.outage}" if front.outage else "A replica is running again")

    def _stop(self, name: str) -> None:
        with self._lock:
            self._wanted.discard(name)
            if front := self._fronts.pop(name, None):
                front.server.should_exit = True
        serve.delete(self._prefix + name)


def _identity(path: Path) -> str:
    """Tells this fleet's applications from those of another on the same cluster."""
    if not path.exists():
        write_text(path, secrets.token_hex(4))
    return read_text(path).strip()


def _fetched(deployment: Deployment, location: str, application: str) -> ServerConfig:
    folder = Path(_COPIES).expanduser() / application
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as file:
        lock(file.fileno(), wait=True)  # replicas on one machine share a copy
        files = open_artifacts(location).fetch(deployment.artifact, folder / "files")
    return ServerConfig(**deployment.settings_in(files))


def _forget(application: str) -> None:
    remove_folder(Path(_COPIES).expanduser() / application)
