"""Each deployment is a `stoker serve` process. None outlives the control process, so none needs adopting."""

import os
import threading
from dataclasses import dataclass, field, replace
from functools import partial

from stoker.config import FleetConfig, ServerConfig
from stoker.errors import StokerError
from stoker.fleet.artifacts import Artifacts, remove_folder
from stoker.fleet.children import Children
from stoker.fleet.deployer import Address, Deployment, Log
from stoker.fleet.local.allotment import Allotment, Need, allot
from stoker.fleet.local.supervisor import Supervisor
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import human
from stoker.server.budget import budget_of


@dataclass
class _Slot:
    allotment: Allotment | None = None
    supervisor: Supervisor | None = None
    removed: bool = False
    files: threading.Lock = field(default_factory=threading.Lock)


class LocalDeployer:
    def __init__(self, config: FleetConfig, artifacts: Artifacts, children: Children, machine: Hardware) -> None:
        self._config, self._artifacts, self._children, self._machine = config, artifacts, children, machine
        self._budget = budget_of(config.memory_budget, replace(machine, gpus=()))
        self._cache = config.folder / "cache"
        self._slots: dict[str, _Slot] = {}
        self._lock, self._closed = threading.Lock(), False

    def deploy(self, deployment: Deployment, log: Log) -> None:
        with self._lock:
            slot = self._slots.setdefault(deployment.name, _Slot())
        try:
            with slot.files:
                supervisor = slot.supervisor or self._start(slot, deployment, log)
            supervisor.wait_until_ready()
        except StokerError:
            if not self._closed and self._slots.get(deployment.name) is slot:
                self.remove(deployment.name)
            raise

    def address(self, name: str) -> Address | None:
        slot = self._slots.get(name)
        return slot.supervisor.address if slot and slot.supervisor else None

    def names(self) -> set[str]:
        return {*self._slots, *(folder.name for folder in self._cache.glob("*"))}

    def remove(self, name: str) -> None:
        with self._lock:
            slot = self._slots.get(name, _Slot())
            slot.removed = True
        if slot.supervisor:
            slot.supervisor.stop()
        with slot.files:
            remove_folder(self._cache / name)
        with self._lock:  # only now is its memory free
            if self._slots.get(name) is slot:
                del self._slots[name]

    def close(self) -> None:
        """Fetched files stay, for the next start."""
        with self._lock:
            self._closed, slots = True, list(self._slots.values())
        for slot in slots:
            if slot.supervisor:
                slot.supervisor.stop()

    def _start(self, slot: _Slot, deployment: Deployment, log: Log) -> Supervisor:
        name, artifact = deployment.name, deployment.artifact
        self._require_wanted(slot)
        settings = deployment.settings_in(self._artifacts.fetch(artifact, self._cache / name))
        need = Need.of(ServerConfig(**settings), self._machine)
        with self._lock:
            self._require_wanted(slot)
            taken = [each.allotment for each in self._slots.values() if each.allotment]
            slot.allotment = given = allot(need, self._machine, self._budget, taken)
            variables = {"CUDA_VISIBLE_DEVICES": given.visible_devices(os.environ.get("CUDA_VISIBLE_DEVICES"))}
            launch = partial(self._children.serve, name, {**settings, **given.settings}, log, variables)
            slot.supervisor = Supervisor(launch, self._config.deploy_timeout, log)
        shares = "".join(f", and {human(size)} of {device}" for device, size in given.gpus.items())
        log(f"Given {human(given.ram)} of the memory budget of {human(self._budget)}{shares}")
        return slot.supervisor

    def _require_wanted(self, slot: _Slot) -> None:
        if slot.removed or self._closed:
            raise StokerError("it was stopped")
