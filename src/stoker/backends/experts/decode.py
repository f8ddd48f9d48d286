"""A layer of a decoding step, under each strategy."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from stoker.backends.experts.cache import DeviceCache
from stoker.backends.experts.exchange import Exchange, distinct
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.split import DecodeSplit
from stoker.planning.experts import ExpertSizes
from stoker.planning.plan import Strategy


class Decode:
    def __init__(self, cache: DeviceCache, exchange: Exchange, sizes: ExpertSizes) -> None:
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
