"""The default deployer: each deployment is a supervised `stoker serve` process, with its share of this machine."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from httpx2 import HTTPError

from stoker.config import FleetConfig, ServerConfig
from stoker.config.schema import human
from stoker.errors import ConfigError, StokerError
from stoker.fleet.artifacts import Artifacts, remove_folder
from stoker.fleet.children import Children, Job
from stoker.fleet.deployer import Address, Deployment, Log
from stoker.llm.bundle import open_bundle
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.plan import CUDA_CONTEXT_BYTES, Allowance, ModelOutline
from stoker.planning.planner import plan_model
from stoker.planning.sharing import budget_of, cache_for
from stoker.system.http import client
from stoker.system.supervisor import Backoff, keep_running

# What a plan leaves out: the interpreter and tokenizer, then PyTorch. Estimates.
_PROCESS_BYTES, _TORCH_BYTES = 192 * 2**20, 2 * 2**30
_HEALTH_SECONDS, _HEALTH_PATIENCE, _HEALTH_FAILURES = 5.0, 10.0, 3
_BACKOFF = Backoff((0, 1, 2, 4, 8, 16, 32, 60))


@dataclass(frozen=True)
class Allotment:
    """`gpus` has the bytes taken on each, by its name in the control process. `settings` keep it to them."""

    ram: int
    settings: Mapping[str, Any]
    gpus: Mapping[str, int] = field(default_factory=dict)

    def visible_devices(self, inherited: str | None) -> str:
        """CUDA_VISIBLE_DEVICES, given the control process's own."""
        ordinals = [int(device.removeprefix("cuda:")) for device in self.gpus if device != "mps"]
        return ",".join(inherited.split(",")[each].strip() if inherited else str(each) for each in ordinals)


def allot(model: ModelOutline, machine: Hardware, budget: int, taken: Sequence[Allotment]) -> Allotment:
    """Raises ConfigError if it does not fit beside those that are `taken`."""
    room = budget - sum(each.ram for each in taken)
    allowance = Allowance(model.config.kv_cache_memory or cache_for(model, model.program.context) or None)
    if machine.gpus:
        found = _on_gpus(model, allowance, replace(machine, ram=max(0, room)), taken)
    else:
        ram = plan_model(model, replace(machine, ram=2**60), allowance).taken["cpu"]
        found = Allotment(ram + _PROCESS_BYTES, {"device": "cpu", "kv_cache_memory": allowance.cache_bytes})
    if found.ram > room:
        raise ConfigError(
            f"it needs {human(found.ram)} of RAM, and {human(max(0, room))} of the memory budget of {human(budget)} "
            "is left; deactivate another submission, or see --memory-budget"
        )
    return found


def _on_gpus(model: ModelOutline, allowance: Allowance, machine: Hardware, taken: Sequence[Allotment]) -> Allotment:
    """Small models share a GPU. One that no choice holds whole gets every idle GPU, and puts the rest in RAM."""
    beside = CUDA_CONTEXT_BYTES
    used = {gpu.device: sum(each.gpus.get(gpu.device, 0) for each in taken) for gpu in machine.gpus}
    left = [replace(gpu, free=gpu.free - used[gpu.device] - beside) for gpu in machine.gpus if not gpu.problem]
    left = [gpu for gpu in left if gpu.free > 0]
    idle = [gpu for gpu in left if not used[gpu.device]]
    config = replace(model.config, device="mps" if model.config.device == "mps" else "cuda")
    refusal = "none has memory to spare"
    for gpus, last_resort in _choices(left, idle, config.local_ranks):
        names = [gpu.device if gpu.device == "mps" else f"cuda:{index}" for index, gpu in enumerate(gpus)]
        seen = tuple(replace(gpu, device=name) for gpu, name in zip(gpus, names, strict=True))
        try:
            plan = plan_model(replace(model, config=config), replace(machine, gpus=seen), allowance)
        except ConfigError as error:
            refusal = str(error)
            continue
        if plan.whole or last_resort:
            shares = {
                gpu.device: (plan.taken[name] if plan.whole and len(gpus) == 1 else gpu.free) + beside
                for gpu, name in zip(gpus, names, strict=True)
            }
            # Left to itself, it would size its steps by all that is free when it starts.
            settings = {
                "device": config.device,
                "kv_cache_memory": allowance.cache_bytes,
                "max_num_batched_tokens": plan.placement.step_tokens,
                "max_num_seqs": plan.placement.sequences,
            }
            return Allotment(plan.taken["cpu"] + _TORCH_BYTES * config.local_ranks, settings, shares)
    raise ConfigError(f"no GPU has room for it ({refusal}); deactivate another submission")


def _choices(left: list[Gpu], idle: list[Gpu], ranks: int) -> Iterator[tuple[list[Gpu], bool]]:
    if ranks == 1:  # the emptiest first, so that models share compute only when they must
        yield from (([gpu], False) for gpu in sorted(left, key=lambda gpu: -gpu.free))
        yield from ((idle[:count], False) for count in range(2, len(idle)))
    if len(idle) >= ranks:
        yield (idle[:ranks] if ranks > 1 else idle), True


class _Server:
    """A deployment's process. It is started again if it dies or stops answering, unless its first start fails."""

    def __init__(self, launch: Callable[[], tuple[Job, str]], timeout: float, log: Log) -> None:
        self._launch, self._timeout, self._log = launch, timeout, log
        self._serving: tuple[Job, Address] | None = None
        self._child: Job | None = None
        self._failure: str | None = None
        self.outage: str | None = None
        self._stopped = threading.Event()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    @property
    def address(self) -> Address | None:
        serving = self._serving
        return serving[1] if serving and not serving[0].ended.is_set() else None

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.address or self._failure, self._timeout + max(_BACKOFF.pauses))
            if not self.address:
                raise StokerError(self._failure or "it keeps failing to restart")

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            child, self._serving = self._child, None
        if child:
            child.kill()
        self._thread.join()

    def _run(self) -> None:
        failure = "it was stopped"
        try:
            self._start()
            keep_running(self._watch, self._start, _BACKOFF, self._stopped, self._announce)
        except StokerError as error:
            failure = str(error)
        finally:
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _start(self) -> None:
        with self._changed:
            if self._stopped.is_set():
                return
            try:
                self._child, key = self._launch()
            except OSError as error:
                raise StokerError(f"cannot start a process: {error.strerror}") from None
        address = Address(self._child.wait_until_ready(self._timeout), key)
        with self._changed:
            self._serving, self.outage = (self._child, address), None
            self._changed.notify_all()

    def _watch(self) -> str:
        """Returns once it has ended, with the cause."""
        if not (serving := self._serving):
            return "it was stopped"
        (child, address), failures = serving, 0
        with client(address.url, seconds=_HEALTH_PATIENCE) as http:
            while not child.ended.wait(_HEALTH_SECONDS):
                failures += 1
                with suppress(HTTPError):
                    failures = 0 if http.get("/health").is_success else failures
                if failures >= _HEALTH_FAILURES:
                    child.kill()
                    return f"it failed {failures} health checks in a row"
        return child.cause()

    def _announce(self, cause: str, number: int, pause: float) -> None:
        self.outage = cause
        with suppress(Exception):  # the database may be away too
            self._log(f"Restarting in {pause:g} s: {cause}")


# Each deployment is a `stoker serve` process. None outlives the control process, so none needs adopting.


@dataclass
class _Slot:
    allotment: Allotment | None = None
    server: _Server | None = None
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
                server = slot.server or self._start(slot, deployment, log)
            server.wait_until_ready()
        except StokerError:
            if not self._closed and self._slots.get(deployment.name) is slot:
                self.remove(deployment.name)
            raise

    def address(self, name: str) -> Address | None:
        slot = self._slots.get(name)
        return slot.server.address if slot and slot.server else None

    def outage(self, name: str) -> str | None:
        slot = self._slots.get(name)
        return slot.server.outage if slot and slot.server else None

    def names(self) -> set[str]:
        return {*self._slots, *(folder.name for folder in self._cache.glob("*"))}

    def remove(self, name: str) -> None:
        with self._lock:
            slot = self._slots.get(name, _Slot())
            slot.removed = True
        if slot.server:
            slot.server.stop()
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
            if slot.server:
                slot.server.stop()

    def _start(self, slot: _Slot, deployment: Deployment, log: Log) -> _Server:
        name, artifact = deployment.name, deployment.artifact
        self._require_wanted(slot)
        settings = deployment.settings_in(self._artifacts.fetch(artifact, self._cache / name))
        model = open_bundle(ServerConfig(**settings), quiet=True).outline
        with self._lock:
            self._require_wanted(slot)
            taken = [each.allotment for each in self._slots.values() if each.allotment]
            slot.allotment = given = allot(model, self._machine, self._budget, taken)
            variables = {"CUDA_VISIBLE_DEVICES": given.visible_devices(os.environ.get("CUDA_VISIBLE_DEVICES"))}
            launch = partial(self._children.serve, name, {**settings, **given.settings}, log, variables)
            slot.server = _Server(launch, self._config.deploy_timeout, log)
        shares = "".join(f", and {human(size)} of {device}" for device, size in given.gpus.items())
        log(f"Given {human(given.ram)} of the memory budget of {human(self._budget)}{shares}")
        return slot.server

    def _require_wanted(self, slot: _Slot) -> None:
        if slot.removed or self._closed:
            raise StokerError("it was stopped")
