"""One device's tier of experts, and how a layer runs on it: in decoding under each strategy, and in prefill."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from stoker.backends.experts.cache import DeviceCache
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import DeviceLink, Mark
from stoker.backends.experts.policy import Ints, after_prompt
from stoker.backends.experts.split import Cost, DecodeSplit, PrefillSplit
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.planning.experts import ExpertSizes
from stoker.planning.plan import ExpertPlan, Strategy

_SURE_USES = 16  # an expert that is expected this often in a step is sent before its router has run


class TransferBuffers:
    """Its buffers serve every layer. Each layer first waits for a download, and so for all that used them before."""

    def __init__(self, link: DeviceLink, rows: int, width: int, routed: int, experts: int) -> None:
        self.link = link
        self._inputs = link.buffer(rows * (width + routed), torch.float32)
        self._indexes = link.buffer(2 * (rows * routed + experts), torch.int32)
        self._result = link.buffer(rows * width, torch.float32)
        self._step: list[tuple[Cost, int, int, float | tuple[Mark, Mark]]] = []
        self._unread: deque[tuple[Cost, int, int, float | tuple[Mark, Mark]]] = deque()

    def download(self, *tensors: Tensor) -> tuple[Mark, list[Tensor]]:
        """Floats become fp32. The results are good once the host has waited for the mark."""
        left, copies = {True: self._inputs, False: self._indexes}, []
        for tensor in tensors:
            floats, size = tensor.is_floating_point(), tensor.numel()
            copies.append((left[floats][:size].view(tensor.shape), tensor.float() if floats else tensor))
            left[floats] = left[floats][size:]
        return self.link.download(copies), [target for target, _ in copies]

    def on_cpu(self, layer: Layer, x: Tensor, chosen: Ints, shares: Tensor) -> Tensor:
        """From downloaded inputs to a result on the device."""
        out = self._result[: x.numel()].view(x.shape)
        layer.on_cpu(x, chosen, shares, out)
        result = torch.empty_like(out, device=self.link.device)
        self.link.copy([(result, out)])
        return result

    def note(self, cost: Cost, experts: int, extra: int, took: float | tuple[Mark, Mark]) -> None:
        self._step.append((cost, experts, extra, took))

    def begin_step(self) -> None:
        """A step that never ended was a warm-up or a failure, and its times say nothing."""
        self._step = []

    def end_step(self) -> None:
        """Times that the device has not reached yet are left for a later step."""
        self._unread += self._step
        self._step = []
        while self._unread:
            cost, experts, extra, took = self._unread[0]
            seconds = self.link.seconds(*took) if isinstance(took, tuple) else took
            if seconds is None:
                break
            cost.record(experts, extra, seconds)
            self._unread.popleft()


def distinct(chosen: Ints) -> int:
    return int(np.count_nonzero(np.bincount(chosen.ravel() + 1)[1:]))


class Decode:
    def __init__(self, cache: DeviceCache, exchange: TransferBuffers, sizes: ExpertSizes) -> None:
        self._cache, self._exchange, self._link, self._sizes = cache, exchange, exchange.link, sizes
        self._every_miss = torch.arange(sizes.least_slots + 1, dtype=torch.int32, device=self._link.device)
        self._splits: dict[tuple[int, bool], DecodeSplit] = {}
        self._quotas: dict[DecodeSplit, tuple[bytes, Tensor]] = {}
        self._in_use: set[DecodeSplit] = set()

    def stays_on_device(self, layer: Layer, strategy: Strategy) -> bool:
        return strategy == "offload" and self._gathers(layer)

    def __call__(self, layer: Layer, strategy: Strategy, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if strategy == "cpu":
            return self._on_cpu(layer, x, chosen, shares)
        if not self.stays_on_device(layer, strategy):
            return self._with_host(layer, strategy == "hybrid", x, chosen, shares)
        cache = self._cache
        with self._filling():
            slots = self._link.look_up(cache.state, layer.index, chosen, cache.decoding_slots, self._every_miss, 0.0)
            self._gather(layer, chosen)
        return layer.on_device(x, slots, shares, cache.blobs)

    def end_step(self) -> None:
        while self._in_use:
            self._in_use.pop().revise()

    def warm_up(self, layer: Layer) -> None:
        """Compiles the kernels. A padding row changes nothing."""
        cache, padding = self._cache, torch.full((1, 1), -1, dtype=torch.int32, device=self._link.device)
        self._link.look_up(cache.state, layer.index, padding, cache.decoding_slots, self._every_miss, 0.0)
        if self._gathers(layer):
            self._gather(layer, padding)

    def _on_cpu(self, layer: Layer, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        arrived, (x, chosen, shares) = self._exchange.download(x, chosen, shares)
        self._link.host_waits(arrived)
        layer.fetch(chosen.numpy(), decoding=True)
        return self._exchange.on_cpu(layer, x, chosen.numpy(), shares)

    def _with_host(self, layer: Layer, hybrid: bool, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """The device is given all its work before the CPU starts on the misses that were not admitted."""
        cache, link, exchange = self._cache, self._link, self._exchange
        split = self._split(layer, len(x)) if hybrid else None
        quotas, margin = (self._quotas_of(split), split.margin) if split else (self._every_miss, 0.0)
        with self._filling():
            slots = link.look_up(cache.state, layer.index, chosen, cache.decoding_slots, quotas, margin)
            arrived, on_host = exchange.download(chosen, slots, cache.state.moves, *((x, shares) if hybrid else ()))
            routed, found, (experts, targets) = (each.numpy() for each in on_host[:3])
            if self._gathers(layer):
                started = arrived
                self._gather(layer, chosen)
            else:
                link.host_waits(arrived)
                admitted = experts[targets >= 0]
                layer.fetch(np.where(found < 0, routed, layer.among(routed, admitted)), decoding=True)
                started = link.mark()
                link.copy(layer.copies(admitted, targets[targets >= 0], cache.blobs))
        copied = link.mark()
        total = layer.on_device(x, slots, shares, cache.blobs)
        if split is None:
            return total

        link.host_waits(arrived)
        began, left = link.now(), np.where(found < 0, routed, -1)
        computed, moved = distinct(left), int(np.count_nonzero(targets >= 0))
        if computed:
            total += exchange.on_cpu(layer, on_host[3], left, on_host[4])
        if computed or moved:
            exchange.note(split.cpu, computed, 1, link.now() - began)
            exchange.note(split.device, moved, 1, (started, copied))
        return total

    def _gathers(self, layer: Layer) -> bool:
        return layer.pinned and self._link.gathers

    def _gather(self, layer: Layer, chosen: Tensor) -> None:
        self._link.gather(layer.source, self._cache.state.moves, min(layer.count, chosen.numel()), self._cache.blobs)

    @contextmanager
    def _filling(self) -> Iterator[None]:
        """A lookup claims slots before they are filled. If filling fails, none of them may count as a hit later."""
        try:
            yield
        except BaseException:
            self._cache.state.clear()
            raise

    def _split(self, layer: Layer, rows: int) -> DecodeSplit:
        key = rows.bit_length(), layer.pinned
        if key not in self._splits:
            self._splits[key] = DecodeSplit(self._sizes.slot_bytes, layer.pinned, self._sizes.least_slots)
        self._in_use.add(self._splits[key])
        return self._splits[key]

    def _quotas_of(self, split: DecodeSplit) -> Tensor:
        wanted = split.quotas.tobytes()
        if split not in self._quotas or self._quotas[split][0] != wanted:
            self._quotas[split] = wanted, torch.tensor(split.quotas, device=self._link.device)
        return self._quotas[split][1]


# A layer of a step with prompts in it. It changes no slot, so decoding finds its experts where it left them.


class Prefill:
    """Cached experts are used in place. The other routed ones pass through staging in waves, or stay with the CPU."""

    def __init__(
        self, cache: DeviceCache, exchange: TransferBuffers, sizes: ExpertSizes, layers: Sequence[Layer]
    ) -> None:
        self._cache, self._exchange, self._link, self._layers = cache, exchange, exchange.link, layers
        self._wave = sizes.wave_slots
        self._splits = {pinned: PrefillSplit(sizes.slot_bytes, pinned) for pinned in (False, True)}
        self._uses_a_row = np.zeros((len(layers), sizes.least_slots))  # in each layer's last prefill
        self._ahead: dict[Layer, list[tuple[Ints, Mark]]] = {}

    def begin_step(self) -> None:
        self._ahead = {}

    def __call__(self, layer: Layer, use_cpu: bool, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        link, exchange, split = self._link, self._exchange, self._splits[layer.pinned]
        arrived, on_host = exchange.download(chosen, self._cache.state.slots[layer.index : layer.index + 2])
        link.host_waits(arrived)
        routed, (cached, *cached_next) = (each.numpy().copy() for each in on_host)
        uses = np.bincount(routed[routed >= 0], minlength=len(cached)).astype(np.int32)
        self._observe(layer, uses, int(np.count_nonzero(routed[:, 0] >= 0)))

        ahead, self._ahead = self._ahead.get(layer, []), {}
        missing = (uses > 0) & (cached < 0)
        for wave, _ in ahead:
            missing[wave] = False
        misses = _fewest_first(missing, uses)
        kept, sent = np.split(misses, [split.for_cpu(uses[misses], len(x)) if use_cpu else 0])
        layer.fetch(layer.among(routed, misses), decoding=False)
        waves = [wave for wave, _ in ahead] + self._in_waves(sent)
        tables, experts = self._tables(cached, waves), chosen.long()

        def compute(table: int, most: int) -> Tensor:
            return layer.on_device(x, tables[table][experts], shares, self._cache.blobs, most)

        started, inputs = exchange.download(*((x, shares) if len(kept) else ()))
        # Even with no hits, so that a warm-up compiles the kernels for this size whatever its split.
        total = compute(0, max(1, int(np.count_nonzero(cached[uses > 0] >= 0))))
        free = [started, started]
        # A wave is sent after the one before it has been launched, since a copy of unpinned memory blocks the host.
        for index, wave in enumerate(waves):
            link.device_waits(ahead[index][1] if index < len(ahead) else self._send(layer, index, wave, free))
            total += compute(1 + index, len(wave))
            free[index % 2] = link.mark()
        finished = link.mark()
        if cached_next:
            self._send_ahead(self._layers[layer.index + 1], cached_next[0], len(x), free)

        link.host_waits(started)
        began = link.now()
        if len(kept):
            total += exchange.on_cpu(layer, inputs[0], layer.among(routed, kept), inputs[1])
        if len(misses):
            exchange.note(split.cpu, len(kept), int(uses[kept].sum()), link.now() - began)
            exchange.note(split.device, len(sent), len(x), (started, finished))
        return total

    def _observe(self, layer: Layer, uses: Ints, rows: int) -> None:
        if rows:
            steady = self._cache.state.steady[layer.index]
            steady.copy_(after_prompt(steady, torch.tensor(uses, dtype=torch.float32, device=steady.device), rows))
            self._uses_a_row[layer.index] = uses / max(rows, 4 * _SURE_USES)  # a few rows prove little

    def _send_ahead(self, layer: Layer, cached: Ints, rows: int, free: list[Mark]) -> None:
        """Fills both buffers while the next layer's attention runs, when the link would be idle."""
        if layer.pinned and not layer.op.inputs[0].wanted:
            expected = (self._uses_a_row[layer.index] * rows).astype(np.int32)
            waves = self._in_waves(_fewest_first((expected >= _SURE_USES) & (cached < 0), expected)[::-1])[:2]
            self._ahead = {layer: [(wave, self._send(layer, index, wave, free)) for index, wave in enumerate(waves)]}

    def _send(self, layer: Layer, index: int, wave: Ints, free: list[Mark]) -> Mark:
        copies = layer.copies(wave, self._cache.staging(index)[: len(wave)], self._cache.blobs)
        return self._link.send(copies, after=free[index % 2])

    def _in_waves(self, experts: Ints) -> list[Ints]:
        return [experts[first : first + self._wave] for first in range(0, len(experts), self._wave)]

    def _tables(self, cached: Ints, waves: list[Ints]) -> Tensor:
        """Each expert's slot in each wave, after a row for the cached ones. The last column is for an expert of -1."""
        tables = np.full((1 + len(waves), len(cached) + 1), -1, np.int32)
        tables[0, :-1] = cached
        for index, wave in enumerate(waves):
            tables[1 + index, wave] = self._cache.staging(index)[: len(wave)]
        return torch.tensor(tables, device=self._link.device)


def _fewest_first(wanted: np.typing.NDArray[np.bool_], uses: Ints) -> Ints:
    experts = np.flatnonzero(wanted).astype(np.int32)
    return experts[uses[experts].argsort(kind="stable")]


class DeviceTier:
    def __init__(self, link: DeviceLink, layers: list[Layer], plan: ExpertPlan, device: str, rows: int) -> None:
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
        width, routed = layers[0].op.inputs[0].width, max(layer.op.routed for layer in layers)
        slots = 0 if plan.strategy == "cpu" else sizes.cache_slots(budget)
        lent = min(plan.lent_bytes.get(device, 0) // sizes.slot_bytes, sum(sizes.counts) - slots) if slots else 0
        self.cache = DeviceCache(link, sizes, slots, lent)
        self._exchange = TransferBuffers(link, rows, width, routed, sizes.least_slots)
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
