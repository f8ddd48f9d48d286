"""`Kernels`, in Triton. A CUDA graph can hold any of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.backends.torch.kernels import Dense, DeviceBatch, ExpertWeights, Norm, Pages, Weights
from stoker.backends.torch.reference.products import dense_linear
from stoker.backends.torch.triton import attention, convolution, delta_rule, routing, rowwise, sampling
from stoker.backends.torch.triton.fused import add_parts, multiply_by_row, multiply_by_tile
from stoker.backends.torch.triton.launch import aligned
from stoker.backends.torch.triton.product import Product
from stoker.backends.torch.triton.unpacked import multiply_unpacked
from stoker.graph import tiles
from stoker.graph.program import Gating, Reach


class TritonKernels:
    """For activations of type `dtype`."""

    capturable = True

    route = staticmethod(routing.route)
    gate = staticmethod(rowwise.gate)
    rope = staticmethod(rowwise.rope)
    causal_conv = staticmethod(convolution.causal_conv)
    adjust = staticmethod(sampling.adjust)
    draw = staticmethod(sampling.draw)

    def __init__(self, dtype: torch.dtype, card: tiles.Card) -> None:
        self.dtype, self.card = dtype, card if dtype.itemsize == 2 else tiles.Card()
        self.tensor_cores = self.card.tensor_cores

    def embed(self, batch: DeviceBatch, table: Weights | Dense, scale: float, out: Tensor) -> None:
        rowwise.embed(batch.tokens, table, scale, out)

    def linear(self, x: Tensor, weights: Weights | Dense, fp32: bool = False) -> Tensor:
        if isinstance(weights, Dense):
            return dense_linear(x, weights, fp32)
        return self._multiply(Product(aligned(x), weights), torch.float32 if fp32 else x.dtype)

    def gated_linear(self, x: Tensor, gate: Weights, up: Weights, gating: Gating) -> Tensor:
        return self._multiply(Product(aligned(x), gate, up, gating), x.dtype)

    def _multiply(self, product: Product, dtype: torch.dtype) -> Tensor:
        (rows, columns), outputs = product.x.shape, product.weights.packed.rows
        out = product.x.new_empty((rows, outputs), dtype=dtype)
        if tiles.by_row(rows, self.tensor_cores, routed=False):
            multiply_by_row(product, out)
        elif self.tensor_cores and product.x.element_size() == 2:
            multiply_by_tile(product, out, tiles.dot_tile(rows, outputs, columns, product.up is not None, routed=False))
        else:
            multiply_unpacked(product, out)
        return out

    def experts(
        self, x: Tensor, slots: Tensor, shares: Tensor, weights: ExpertWeights, gating: Gating, weigh_inputs: bool
    ) -> Tensor:
        (rows, count), blobs = slots.shape, weights.blobs
        slots, shares = aligned(slots).view(-1), aligned(shares).view(-1)
        experts, groups = weights.most or len(blobs), None
        tile = tiles.dot_tile(rows, weights.gate.rows, weights.gate.columns, gated=True, routed=True)
        size = tile.rows if self.tensor_cores else tiles.unpacked_group_size(len(slots), experts)
        if not tiles.by_row(rows, self.tensor_cores, routed=True):
            groups = routing.group(slots, experts, size)
            if not self.tensor_cores and rows > tiles.SOME_ROWS:  # cuBLAS cannot skip a spare group
                groups = routing.without_spares(groups)

        def multiply(product: Product, dtype: torch.dtype) -> Tensor:
            out = x.new_empty((len(slots), product.weights.packed.rows), dtype=dtype)
            if groups is None:
                multiply_by_row(product, out, slots)
            elif self.tensor_cores:
                multiply_by_tile(product, out, tile, groups)
            else:
                multiply_unpacked(product, out, groups, size)
            return out

        gate, up, down = (Weights(part, blobs) for part in (weights.gate, weights.up, weights.down))
        inner = multiply(Product(aligned(x), gate, up, gating, count, shares if weigh_inputs else None), x.dtype)
        parts = multiply(Product(inner, down), torch.float32)
        out = parts.new_empty((rows, parts.shape[1]))
        add_parts(parts, out, count, slots, None if weigh_inputs else shares)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.norm(x, weight, epsilon, x.new_empty(x.shape, dtype=self.dtype))

    def add_rms_norm(self, a: Tensor, b: Tensor, scale: float, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        total, out = a.new_empty(a.shape), a.new_empty(a.shape, dtype=self.dtype)
        return total, rowwise.norm(a, weight, epsilon, out, (b, scale, total))

    def gated_norm(self, gates: Tensor, x: Tensor, norm: Norm, gating: Gating) -> Tensor:
        return rowwise.norm(x, *norm, x.new_empty(x.shape, dtype=self.dtype), gates=(gates, gating))

    def attention(
        self,
        batch: DeviceBatch,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pages: Pages,
        scale: float,
        reach: Reach,
        sinks: Tensor | None,
    ) -> Tensor:
        return attention.attention(batch, (q, k, v), pages, scale, reach, sinks, self.card)

    def delta_rule(
        self, batch: DeviceBatch, inputs: Sequence[Tensor], key_size: int, rates: Tensor, biases: Tensor, states: Tensor
    ) -> Tensor:
        return delta_rule.delta_rule(batch, inputs, key_size, rates, biases, states, self.card)

    selective_scan = delta_rule
