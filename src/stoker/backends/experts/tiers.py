"""All of a model's experts that are not resident on a device, behind the hooks that a runner calls."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

from torch import Tensor

from stoker import _native
from stoker.backends.experts import lookup
from stoker.backends.experts.check import REFUSED, check_cache_kernels
from stoker.backends.experts.cpu import CpuExperts
from stoker.backends.experts.device import DeviceTier
from stoker.backends.experts.host import HostExperts
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import DeviceLink, open_link
from stoker.backends.torch.kernels import Kernels, RoutedExperts
from stoker.config.schema import human
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import PackedExperts, Packer
from stoker.planning.plan import ExpertPlan, Strategy
from stoker.system.progress import Advance

_SAMPLES = 16
_SETTLING = 4  # steps that may capture graphs or learn a split
_FIRST_TRIAL = 48
_HYSTERESIS = 0.07
_HOPELESS = 2.0
_DRIFT = 1.3
_LEAST_WAIT, _MOST_WAIT = 256, 4096
_MOST_REGRET = 0.03  # the share of all time that trials may lose
log = logging.getLogger("stoker")
_GIVEN_BACK = 8  # one layer in this many: after a refusal the driver has nothing left for its own needs


class StrategyTuner:
    """Now and then it tries the rival for a few steps, and it changes over only for a clear gain.

    Trials grow rarer while the answer stays the same, and come sooner when the times of steps drift.
    """

    def __init__(self, preferred: Strategy, rival: Strategy) -> None:
        self.preferred, self._rival = preferred, rival
        self._times: deque[float] = deque(maxlen=_SAMPLES)
        self._trial: list[float] | None = None
        self._steps = self._earliest = 0
        self._due, self._wait = _FIRST_TRIAL, _LEAST_WAIT
        self._compared_at: float | None = None

    @property
    def current(self) -> Strategy:
        return self.preferred if self._trial is None else self._rival

    def record(self, seconds: float) -> None:
        """A step that ran with `current`."""
        if self._trial is not None:
            self._trial.append(seconds)
            self._judge(self._trial)
            return
        self._times.append(seconds)
        self._steps += 1
        drifted = self._compared_at and not 1 / _DRIFT < median(self._times) / self._compared_at < _DRIFT
        if self._steps >= max(self._earliest, _FIRST_TRIAL if drifted else self._due):
            self._trial = []

    def _judge(self, trial: list[float]) -> None:
        samples, usual = trial[_SETTLING:], median(self._times)
        if len(samples) < 3 or (len(samples) < _SAMPLES and min(samples) < _HOPELESS * usual):
            return
        if median(samples) < (1 - _HYSTERESIS) * usual:
            self.preferred, self._rival = self._rival, self.preferred
            self._times, self._wait = deque(samples, _SAMPLES), _LEAST_WAIT
        lost = abs(median(samples) - usual) * len(trial)
        self._compared_at = median(self._times)
        self._earliest = int(lost / _MOST_REGRET / self._compared_at)
        self._trial, self._steps, self._due, self._wait = None, 0, self._wait, min(2 * self._wait, _MOST_WAIT)


# Pinning filled layers, within a budget. Pinning memory before it is filled would first zero every page.


def pin_layers(layers: Sequence[tuple[DeviceLink, Layer]], budget: int) -> None:
    pinned: list[tuple[DeviceLink, Layer]] = []
    spent, why = 0, f"the budget is {human(budget)} (--pinned-memory)"
    for link, layer in layers:
        memory = layer.store.blobs
        if spent + memory.nbytes > budget:
            continue
        with link.selected():
            if not link.pin(memory):
                why = f"the system refused more than {human(spent)} (see `ulimit -l`, or WSL2's memory setting)"
                for _ in range(-(-len(pinned) // _GIVEN_BACK)):
                    owner, last = pinned.pop()
                    owner.unpin(last.store.blobs)
                break
        pinned.append((link, layer))
        spent += memory.nbytes
    for _, layer in pinned:
        layer.pinned = True
    if left := len(layers) - len(pinned):
        log.warning("%d of %d layers' experts are not pinned, so they are slower to copy: %s.", left, len(layers), why)


class ExpertTiers:
    """Ask for each layer with `routed` or `place_experts`, then `load`. Every step lies between the two step hooks.

    `generation` changes when slots move, which is the only thing that makes a captured graph stale.
    """

    def __init__(
        self,
        plan: ExpertPlan,
        ops: Sequence[Experts],
        pool: _native.ThreadPool,
        isa: str,
        step_tokens: int,
        links: Callable[[str, bool], DeviceLink] = open_link,
    ) -> None:
        self.host = HostExperts(ops, plan.host_bytes, pool.threads)
        self.place_experts = self.host.place
        self.devices: dict[str, DeviceTier] = {}
        self._plan, self._threads, self._rows, self._open_link = plan, pool.threads, step_tokens, links
        self._packer = Packer()
        self._cpu = CpuExperts(pool, isa, ops[0].inputs[0].width if ops else 1)
        self._layers: dict[str, tuple[DeviceLink, list[Layer]]] = {}
        self._choices: dict[int, StrategyTuner] = {}
        self._timing: tuple[StrategyTuner, float] | None = None

    def routed(self, op: Experts, device: str, kernels: Kernels) -> RoutedExperts:
        if device not in self._layers:
            self._layers[device] = self._open_link(device, kernels.capturable), []
        layers = self._layers[device][1]
        if not (layer := next((each for each in layers if each.op.first_weight is op.first_weight), None)):
            store = self.host.place(experts := PackedExperts(op.projections), self._packer)
            layers.append(layer := Layer(len(layers), op, experts, store, kernels, self._cpu))
        return _Routed(self.devices, device, layer)

    @property
    def generation(self) -> int:
        return sum(tier.cache.allocations - 1 for tier in self.devices.values())

    @property
    def nbytes(self) -> int:
        """What `load` reads."""
        return self._packer.arena.nbytes

    def load(self, advance: Advance = lambda _: None) -> None:
        self._packer.fill(self._threads, advance)
        for device, (link, layers) in self._layers.items():
            with link.selected():
                self.devices[device] = DeviceTier(link, layers, self._plan, device, self._rows)
        # Slots over a disk are refilled at any time, which is safe only if a copy has read them when it returns.
        if self.host.disk is None:
            layers_of = self._layers.values()
            pin_layers([(link, layer) for link, layers in layers_of for layer in layers], self._plan.pinned_bytes)
        for device, tier in self.devices.items():
            with tier.link.selected():
                tier.warm_up()
            strategy = f"{self._plan.strategy}{' at first' * self._plan.adaptive}"
            count = sum(layer.count for layer in tier.layers)
            slots = min(count, tier.cache.decoding_slots)
            log.info("Experts  %d of %d cached on %s while decoding; strategy %s", slots, count, device, strategy)

    @property
    def strategies(self) -> tuple[Strategy, ...]:
        """Those that a decoding step may take, the planned one first."""
        planned = self._plan.strategy
        if not self._plan.adaptive or planned == "cpu" or not self.devices:
            return (planned,)
        return planned, "hybrid" if planned == "offload" else "offload"

    def lookup_is_right(self, device: str) -> bool:
        tier = self.devices.get(device)
        # A link that may pin nothing cannot be tried, and gathers nothing either.
        return not (tier and tier.cache.slots) or check_cache_kernels(tier.link) in (None, REFUSED)

    def use_reference_lookup(self, device: str) -> None:
        link = self.devices[device].link
        link.gathers, link.look_up = False, lookup.look_up

    def begin_step(self, rows: int, decoding: bool, strategy: Strategy | None = None) -> None:
        """A step with a given `strategy` is not timed."""
        self._timing = None
        if strategy is None and decoding and len(self.strategies) > 1:
            if (size := rows.bit_length()) not in self._choices:
                self._choices[size] = StrategyTuner(*self.strategies)
            strategy, self._timing = self._choices[size].current, (self._choices[size], self._now())
        for tier in self.devices.values():
            tier.begin_step((strategy or self._plan.strategy) if decoding else None)

    def end_step(self) -> None:
        """Once the step's results are on the host. A step that does not end is not learnt from."""
        for tier in self.devices.values():
            tier.end_step()
        if self._timing:
            (choice, began), self._timing = self._timing, None
            before = choice.preferred
            choice.record(self._now() - began)
            if choice.preferred != before:
                log.info("Experts  strategy %s has measured faster than %s, and takes over", choice.preferred, before)

    def shed_memory(self) -> int:
        """Gives back some slots on each device, between steps. Returns the bytes."""
        return self._resize(lambda tier: tier.cache.shed())

    def regain_memory(self) -> int:
        return self._resize(lambda tier: tier.cache.regain())

    def _resize(self, change: Callable[[DeviceTier], int]) -> int:
        total = 0
        for tier in self.devices.values():
            with tier.link.selected():
                total += change(tier)
        return total

    def _now(self) -> float:
        return next(iter(self.devices.values())).link.now()


class _Routed:
    def __init__(self, tiers: dict[str, DeviceTier], device: str, layer: Layer) -> None:
        self._tiers, self._device, self._layer = tiers, device, layer

    @property
    def capturable(self) -> bool:
        return self._tiers[self._device].capturable(self._layer)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._tiers[self._device](self._layer, x, chosen, shares)
