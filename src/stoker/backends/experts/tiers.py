"""All of a model's experts that are not resident on a device, behind the hooks that a runner calls."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor

from stoker import _native
from stoker.backends.cpu.packing import PackedExperts, Packer
from stoker.backends.experts import lookup
from stoker.backends.experts.check import REFUSED, check_cache_kernels
from stoker.backends.experts.choice import Choice
from stoker.backends.experts.cpu import CpuExperts
from stoker.backends.experts.device import DeviceTier
from stoker.backends.experts.host import HostExperts
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import Link, open_link
from stoker.backends.experts.pinning import pin_layers
from stoker.backends.torch.kernels import Kernels, RoutedExperts
from stoker.graph.program import Experts
from stoker.planning.plan import ExpertPlan, Strategy
from stoker.system.progress import Advance

log = logging.getLogger("stoker")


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
        links: Callable[[str, bool], Link] = open_link,
    ) -> None:
        self.host = HostExperts(ops, plan.host_bytes, pool.threads)
        self.place_experts = self.host.place
        self.devices: dict[str, DeviceTier] = {}
        self._plan, self._threads, self._rows, self._open_link = plan, pool.threads, step_tokens, links
        self._packer = Packer()
        self._cpu = CpuExperts(pool, isa, ops[0].inputs[0].width if ops else 1)
        self._layers: dict[str, tuple[Link, list[Layer]]] = {}
        self._choices: dict[int, Choice] = {}
        self._timing: tuple[Choice, float] | None = None

    def routed(self, op: Experts, device: str, kernels: Kernels) -> RoutedExperts:
        if device not in self._layers:
            self._layers[device] = self._open_link(device, kernels.capturable), []
        experts, layers = PackedExperts(op.projections), self._layers[device][1]
        layers.append(Layer(len(layers), op, experts, self.host.place(experts, self._packer), kernels, self._cpu))
        return _Routed(self.devices, device, layers[-1])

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
                self._choices[size] = Choice(*self.strategies)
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
