"""Weights on a device: 16-bit ones row-major, and others packed as on the CPU. They cross a piece at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stoker import _native
from stoker.backends.matrix import Packed
from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import Dense, ExpertWeights, Kernels, Weights
from stoker.checkpoint.grids import packed_grid
from stoker.checkpoint.weight import Bytes, Weight
from stoker.graph.limits import rows_within
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.products import is_dense
from stoker.graph.packing import PackedExperts, matrix_of
from stoker.graph.program import Projection
from stoker.system.progress import Advance

_PIECE_BYTES = 4 << 20
_WAITING_BYTES = 256 << 20


class Uploader:
    """Memory is taken at once, and holds its weights after `fill`."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.nbytes = 0
        self._device, self._dtype = device, dtype
        self._placed: dict[tuple[Weight, int], Weights | Dense] = {}
        self._experts: dict[Weight, ExpertWeights] = {}
        self._pieces: list[tuple[Tensor, int, int, Callable[[], Bytes]]] = []  # memory, start, size, contents

    def place(self, projection: Projection) -> Weights | Dense:
        if (key := (projection.weight, id(projection.bias))) not in self._placed:
            dense = is_dense(projection.weight, self._dtype.itemsize)
            self._placed[key] = self._place_dense(projection) if dense else self.place_packed(projection)
        return self._placed[key]

    def _place_dense(self, projection: Projection) -> Dense:
        weight, row_bytes = projection.weight, 2 * projection.weight.columns
        memory, run = self._take(weight.nbytes), rows_within(_PIECE_BYTES, row_bytes)
        for start in range(0, weight.rows, run):
            stop = min(start + run, weight.rows)
            contents = partial(_dense_rows, weight, start, stop, self._dtype)
            self._pieces.append((memory, start * row_bytes, (stop - start) * row_bytes, contents))
        bias = None if projection.bias is None else self._device.constant(projection.bias, self._dtype)
        return Dense(memory.view(self._dtype).view(weight.rows, weight.columns), bias)

    def place_packed(self, projection: Projection) -> Weights:
        weight, matrix = projection.weight, matrix_of(projection)
        packed, memory = Packed.of(matrix, weight.rows, weight.columns), self._take(matrix.nbytes)
        panels, run = -(-weight.rows // _native.PANEL_ROWS), rows_within(_PIECE_BYTES, packed.panel_bytes)
        for first in range(0, panels, run):
            count = min(run, panels - first)
            size = count * packed.panel_bytes
            self._pieces.append((memory, first * packed.panel_bytes, size, partial(_pack_panels, weight, first, count)))
        tail = matrix.grid_at
        self._pieces.append((memory, tail, matrix.nbytes - tail, partial(_pack_tail, projection, matrix)))
        return Weights(packed, memory)

    def place_experts(self, op: Experts) -> ExpertWeights:
        if op.first_weight not in self._experts:
            self._experts[op.first_weight] = self._place_experts(op)
        return self._experts[op.first_weight]

    def _place_experts(self, op: Experts) -> ExpertWeights:
        experts = PackedExperts(op.projections)
        size = experts.blob_bytes
        memory = self._take(experts.count * size)
        self._pieces += ((memory, i * size, size, partial(_pack_expert, experts, i)) for i in range(experts.count))
        gate, up, down = (
            Packed.of(matrix, each.weight.rows, each.weight.columns, at)
            for each, (matrix, at) in zip(op.projections, experts.parts, strict=False)
        )
        return ExpertWeights(gate, up, down, memory.view(experts.count, size))

    def fill(self, threads: int, advance: Advance = lambda _: None) -> None:
        pieces, self._pieces, self._placed, self._experts = deque(self._pieces), [], {}, {}
        packing: deque[tuple[Tensor, Future[Bytes]]] = deque()
        waiting = 0
        with ThreadPoolExecutor(threads) as pool:
            while pieces or packing:
                while pieces and len(packing) < 4 * threads and waiting < _WAITING_BYTES:
                    memory, start, size, contents = pieces.popleft()
                    packing.append((memory[start : start + size], pool.submit(contents)))
                    waiting += size
                target, packed = packing.popleft()
                target.copy_(torch.from_numpy(packed.result()[: len(target)]))
                waiting -= len(target)
                advance(len(target))

    def _take(self, size: int) -> Tensor:
        self.nbytes += size
        return self._device.empty([size], torch.uint8)


def _dense_rows(weight: Weight, start: int, stop: int, dtype: torch.dtype) -> Bytes:
    stored = torch.from_numpy(np.require(weight.read(start, stop), requirements=["C", "W"])).flatten()
    values = stored.view(torch.bfloat16 if weight.format.name == "BF16" else torch.float16)
    return values.to(dtype).view(torch.uint8).numpy()


def _pack_panels(weight: Weight, first: int, count: int) -> Bytes:
    start, stop = first * _native.PANEL_ROWS, min((first + count) * _native.PANEL_ROWS, weight.rows)
    matrix = _native.Matrix(weight.format.packing, stop - start, weight.columns, False, False)
    memory = np.zeros(matrix.nbytes, np.uint8)
    matrix.pack(memory, 0, weight.read(start, stop), packed_grid(weight.format.name))
    return memory


def _pack_tail(projection: Projection, matrix: _native.Matrix) -> Bytes:
    """What follows the panels."""
    start, grid = matrix.grid_at, packed_grid(projection.weight.format.name)
    memory = np.zeros(matrix.nbytes - start, np.uint8)
    memory[: len(grid)] = grid
    for at, terms in ((matrix.scales_at, projection.weight.row_scales), (matrix.biases_at, projection.bias)):
        if terms is not None:
            memory[at - start :][: 4 * len(terms)].view(np.float32)[:] = terms
    return memory


def _pack_expert(experts: PackedExperts, index: int) -> Bytes:
    blob = np.zeros(experts.blob_bytes, np.uint8)
    experts.pack(index, blob)
    return blob


class DeviceExperts:
    """Every expert of a layer, on the device for good. An expert's number is its slot."""

    def __init__(self, op: Experts, uploader: Uploader, kernels: Kernels) -> None:
        self.capturable = kernels.capturable
        self._gating, self._weigh_inputs = op.gating, op.weigh_inputs
        self._weights, self._kernels = uploader.place_experts(op), kernels

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._kernels.experts(x, chosen, shares, self._weights, self._gating, self._weigh_inputs)
