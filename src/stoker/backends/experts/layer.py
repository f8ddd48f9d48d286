"""One layer's experts, as the host holds them and a device computes them."""

import numpy as np
import torch
from torch import Tensor

from stoker.backends.experts.cpu import CpuExperts
from stoker.backends.experts.link import Copies
from stoker.backends.experts.policy import Ints
from stoker.backends.matrix import Packed
from stoker.backends.torch.kernels import ExpertWeights, Kernels
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import ExpertStore, PackedExperts, PagedStore


class Layer:
    """`index` is its place among its device's layers."""

    def __init__(
        self, index: int, op: Experts, experts: PackedExperts, store: ExpertStore, kernels: Kernels, cpu: CpuExperts
    ) -> None:
        self.index, self.op, self.store, self.pinned = index, op, store, False
        self.count, self.blob_bytes = experts.count, experts.blob_bytes
        self.source = torch.from_numpy(store.blobs)
        self._paged = store if isinstance(store, PagedStore) else None
        self._kernels, self._cpu, self._on_cpu = kernels, cpu, cpu.add(op, experts, store)
        self._gate, self._up, self._down = (
            Packed.of(matrix, projection.weight.rows, projection.weight.columns, at)
            for (matrix, at), projection in zip(experts.parts, op.projections, strict=False)
        )

    def fetch(self, needed: Ints, decoding: bool) -> None:
        """Makes sure that the host has them. `needed` is [row, count], with -1 for none."""
        if self._paged and (needed >= 0).any():
            self._paged.fetch(needed, decoding)

    def copies(self, experts: Ints, slots: Ints | range, blobs: Tensor) -> Copies:
        rows, size = self.store.slots[experts].tolist(), self.blob_bytes
        return [(blobs[int(slot), :size], self.source[row, :size]) for row, slot in zip(rows, slots, strict=True)]

    def on_device(self, x: Tensor, slots: Tensor, shares: Tensor, blobs: Tensor, most: int = 0) -> Tensor:
        """`most` bounds the different slots, where that is fewer than the layer's experts."""
        weights = ExpertWeights(self._gate, self._up, self._down, blobs, most or self.count)
        return self._kernels.experts(x, slots, shares, weights, self.op.gating, self.op.weigh_inputs)

    def on_cpu(self, x: Tensor, chosen: Ints, shares: Tensor, out: Tensor) -> None:
        self._cpu(self._on_cpu, x.numpy(), chosen, shares.numpy(), out.numpy())

    def among(self, chosen: Ints, experts: Ints) -> Ints:
        """`chosen`, with -1 in place of any other expert."""
        kept = np.full(self.count + 1, -1, np.int32)
        kept[experts] = experts
        return kept[chosen]
