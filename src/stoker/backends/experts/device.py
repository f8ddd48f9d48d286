"""One device's tier."""

import torch
from torch import Tensor

from stoker.backends.experts.cache import DeviceCache
from stoker.backends.experts.decode import Decode
from stoker.backends.experts.exchange import Exchange
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import Link
from stoker.backends.experts.prefill import Prefill
from stoker.errors import ConfigError
from stoker.planning.experts import ExpertSizes
from stoker.planning.memory_plan import human
from stoker.planning.plan import ExpertPlan, Strategy


class DeviceTier:
    def __init__(self, link: Link, layers: list[Layer], plan: ExpertPlan, device: str, rows: int) -> None:
        budget = plan.device_bytes[device]
        sizes = ExpertSizes.of(layer.op for layer in layers)
        least = sizes.staging_bytes if plan.strategy == "cpu" else sizes.least_device_bytes
        if budget < least:
            raise ConfigError(
                f"the strategy {plan.strategy} needs {human(least)} of {link.device} for experts, not {human(budget)}"
            )
        self.link, self.layers = link, layers
        self._prefill_uses_cpu = plan.adaptive or plan.strategy != "offload"
        self._strategy: Strategy | None = None  # for decoding
        self._serving = False
        width, routed = layers[0].op.inputs[0].width, max(layer.op.inputs[1].width // 2 for layer in layers)
        slots = 0 if plan.strategy == "cpu" else sizes.cache_slots(budget)
        lent = min(plan.lent_bytes.get(device, 0) // sizes.slot_bytes, sum(sizes.counts) - slots) if slots else 0
        self.cache = DeviceCache(link, sizes, slots, lent)
        self._exchange = Exchange(link, rows, width, routed, sizes.least_slots)
        self._decode = Decode(self.cache, self._exchange, sizes)
        self._prefill = Prefill(self.cache, self._exchange, sizes, layers)

    def warm_up(self) -> None:
        for layer in self.layers if self.cache.slots else ():
            self._decode.warm_up(layer)

    def begin_step(self, strategy: Strategy | None) -> None:
        """None for a step with prompts in it."""
        self._strategy = strategy
        with self.link.selected():
            self.cache.begin_step(decoding=strategy is not None)
        self._exchange.begin_step()
        self._prefill.begin_step()

    def end_step(self) -> None:
        if not self._serving:  # warming up routed the same few tokens over and over
            self._serving = True
            self.cache.state.steady.zero_()
        self._exchange.end_step()
        self._decode.end_step()

    def capturable(self, layer: Layer) -> bool:
        return self._strategy is not None and self._decode.stays_on_device(layer, self._strategy)

    def __call__(self, layer: Layer, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if not len(x):
            return torch.zeros_like(x, dtype=torch.float32)
        with self.link.selected():
            if self._strategy is None:
                return self._prefill(layer, self._prefill_uses_cpu, x, chosen, shares)
            return self._decode(layer, self._strategy, x, chosen, shares)
