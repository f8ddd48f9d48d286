"""A layer of a step with prompts in it. It changes no slot, so decoding finds its experts where it left them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.backends.experts.cache import DeviceCache
from stoker.backends.experts.exchange import Exchange
from stoker.backends.experts.layer import Layer
from stoker.backends.experts.link import Mark
from stoker.backends.experts.policy import Ints, after_prompt
from stoker.backends.experts.split import PrefillSplit
from stoker.planning.experts import ExpertSizes

_SURE_USES = 16  # an expert that is expected this often in a step is sent before its router has run


class Prefill:
    """Cached experts are used in place. The other routed ones pass through staging in waves, or stay with the CPU."""

    def __init__(self, cache: DeviceCache, exchange: Exchange, sizes: ExpertSizes, layers: Sequence[Layer]) -> None:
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
