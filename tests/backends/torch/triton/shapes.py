"""Calls to the kernels at real models' shapes, on tensors that have no memory."""

import numpy as np
import torch

from stoker import _native
from stoker.backends.matrix import Packed
from stoker.backends.torch.kernels import DeviceBatch, Draws, Edits, ExpertWeights, Norm, Pages, Weights
from stoker.backends.torch.triton.kernels import TritonKernels
from stoker.graph.program import Gating, Reach
from stoker.graph.tiles import Card


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(format, rows, columns, at=0):
    matrix = _native.Matrix(format, rows, columns, format in ("NVFP4_PAIRS", "F8_E4M3"), False)
    return Packed.of(matrix, rows, columns, at), at + matrix.nbytes


def weights(format, rows, columns):
    matrix, size = packed(format, rows, columns)
    return Weights(matrix, empty(size, dtype=torch.uint8))


class Step:
    """`runs` sequences with `rows` tokens in all, in the type that a card would use."""

    def __init__(self, arch, rows, runs=1, context=65536):
        self.dtype, self.rows = torch.bfloat16 if arch >= 80 else torch.float16, rows
        self.kernels = TritonKernels(self.dtype, Card.of(divmod(arch, 10)))
        shapes = (rows,), (rows,), (3, rows), *[(rows,)] * 3, (rows + 1,), (runs, 6), (2, runs, context // 32)
        self.batch = DeviceBatch(*(empty(*shape, dtype=torch.int32) for shape in shapes), rows - runs + 1, [], [])

    def x(self, width):
        return empty(self.rows, width, dtype=self.dtype)

    def embed(self, format, vocabulary, hidden):
        self.kernels.embed(self.batch, weights(format, vocabulary, hidden), 1.0, empty(self.rows, hidden))

    def linear(self, format, outputs, columns, fp32=False):
        self.kernels.linear(self.x(columns), weights(format, outputs, columns), fp32)

    def gated_linear(self, format, outputs, columns):
        self.kernels.gated_linear(self.x(columns), *[weights(format, outputs, columns)] * 2, Gating())

    def experts(self, format, experts, count, hidden, inner, slots):
        chosen, shares = self.kernels.route(empty(self.rows, experts), count, "softmax_of_chosen")
        gate, at = packed(format, inner, hidden)
        up, at = packed(format, inner, hidden, at)
        down, at = packed(format, hidden, inner, at)
        pool = ExpertWeights(gate, up, down, empty(slots, at, dtype=torch.uint8), experts)
        self.kernels.experts(self.x(hidden), chosen, shares, pool, Gating(), False)

    def attention(self, heads, kv_heads, size, reach=None, sinks=False, stored=torch.float16):
        pool = empty(4096, 20, kv_heads, 32, size, dtype=stored)
        inputs = [self.x(count * size) for count in (heads, kv_heads, kv_heads)]
        pages = Pages(pool[:, 2], pool[:, 3], 1)
        self.kernels.attention(self.batch, *inputs, pages, 0.1, reach or Reach(), empty(heads) if sinks else None)

    def recurrent(self, key_heads, heads, size):
        widths = [count * size for count in (key_heads, key_heads, heads)]
        states = empty(300, 1 << 24)
        taps, norm = empty(4, sum(widths)), Norm(empty(2 * widths[0]), 1e-6)
        self.kernels.causal_conv(self.batch, self.x(sum(widths)), taps, states[:, : 3 * sum(widths)], norm, size)
        inputs = [self.x(width) for width in (*widths, heads, heads)]
        self.kernels.delta_rule(self.batch, inputs, size, empty(heads), empty(heads), states[:, : heads * size * size])

    def scan(self, groups, heads, size, state_size):
        widths, states = (groups * state_size, groups * state_size, heads * size, heads), empty(300, 1 << 24)
        self.kernels.selective_scan(self.batch, [*map(self.x, widths)], state_size, empty(heads), empty(heads), states)

    def rowwise(self, hidden, rotated, size=256):
        self.kernels.add_rms_norm(empty(self.rows, hidden), self.x(hidden), 1.0, empty(hidden), 1e-6)
        self.kernels.gate(self.x(hidden), self.x(hidden), Gating("sigmoid"))
        self.kernels.rope(self.x(hidden), empty(self.rows, rotated), size, False, Norm(empty(size), 1e-6))
        self.kernels.gated_norm(self.x(hidden), self.x(hidden), Norm(empty(128), 1e-6), Gating())

    def sampling(self, vocabulary):
        logits, each = empty(self.rows, vocabulary), empty(self.rows, dtype=torch.int32)
        counts, masks = (empty(4, width, dtype=torch.int32) for width in (vocabulary, vocabulary // 32))
        self.kernels.adjust(logits, Edits(counts, each, empty(self.rows, 3), masks, each))
        self.kernels.draw(logits, Draws(empty(self.rows, 5), np.ones((self.rows, 5), np.float32)))
