"""Reading weights and repacking them for the kernels, on every core, a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.checkpoint.grids import packed_grid
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError
from stoker.graph.program import Projection
from stoker.system.memory import PAGE, Arena, round_up

# Rows are repacked while they are still in the second-level cache.
_READ_WEIGHTS = 1 << 19
_READS_A_JOB = 16


def matrix_of(projection: Projection) -> _native.Matrix:
    weight = projection.weight
    scaled, biased = weight.row_scales is not None, projection.bias is not None
    return _native.Matrix(weight.format.packing, weight.rows, weight.columns, scaled, biased)


def _jobs(projection: Projection, matrix: _native.Matrix, memory: Bytes) -> Iterator[Callable[[], int]]:
    """Each fills its share of `memory`, and returns the size of that share."""
    weight = projection.weight
    run = round_up(max(1, _READ_WEIGHTS // weight.columns), _native.PANEL_ROWS)
    grid = packed_grid(weight.format.name)

    def pack(first: int) -> int:
        last = min(first + run * _READS_A_JOB, weight.rows)
        for start in range(first, last, run):
            matrix.pack(memory, start, weight.read(start, min(start + run, last)), grid)
        if first == 0:
            memory[matrix.grid_at :][: len(grid)] = grid
        for at, terms in ((matrix.scales_at, weight.row_scales), (matrix.biases_at, projection.bias)):
            if terms is not None:
                memory[at : at + 4 * weight.rows].view(np.float32)[first:last] = terms[first:last]
        return matrix.nbytes * (last - first) // weight.rows

    return (partial(pack, first) for first in range(0, weight.rows, run * _READS_A_JOB))


class ExpertStore(Protocol):
    """Where a back end reads one layer's experts. Each is a contiguous, page-aligned row of `blobs`.

    `slots[expert]` is its row, or -1 while it is not in memory. The store may change both between two runs.
    """

    @property
    def blobs(self) -> Bytes: ...
    @property
    def slots(self) -> NDArray[np.int32]: ...


@runtime_checkable
class PagedStore(ExpertStore, Protocol):
    """A store that holds only some of its experts."""

    def fetch(self, chosen: NDArray[np.int32], decoding: bool) -> None:
        """Brings in the experts that a router has `chosen`, [row, count]. They stay until any layer next fetches."""


class PackedExperts:
    """How one layer's experts become blobs. Each can be packed alone."""

    def __init__(self, projections: Sequence[Projection]) -> None:
        self.projections = projections
        for index, projection in enumerate(projections):
            if projection.weight.column_order is not None:
                raise ModelError(f"{projection.name}: experts with reordered columns are not supported")
            if _storage(projection) != _storage(projections[index % 3]):
                raise ModelError(f"{projection.name} is not stored as the other experts of its layer are")
        self.count = len(projections) // 3
        self.parts: list[tuple[_native.Matrix, int]] = []
        size = 0
        self._gates_itself = projections[0].weight is projections[1].weight
        for matrix in map(matrix_of, projections[self._gates_itself : 3]):
            self.parts.append((matrix, size))
            size += matrix.nbytes
        self.parts[:0] = self.parts[: self._gates_itself]
        self.blob_bytes = round_up(size, PAGE)

    def jobs(self, expert: int, blob: Bytes) -> Iterator[Callable[[], int]]:
        """They fill `blob`, which may have held another expert, in any order."""
        for part in range(self._gates_itself, 3):
            projection, (matrix, at) = self.projections[3 * expert + part], self.parts[part]
            memory = blob[at : at + matrix.nbytes]
            if projection.weight.rows % _native.PANEL_ROWS:  # packing leaves the rest of the last panel alone
                memory[:] = 0
            yield from _jobs(projection, matrix, memory)

    def pack(self, expert: int, blob: Bytes) -> int:
        for job in self.jobs(expert, blob):
            job()
        return self.blob_bytes


def _storage(projection: Projection) -> object:
    return projection.weight.format, projection.weight.row_scales is None, projection.bias is None


class Packer:
    """Gives each matrix its place at once, and fills them all in `fill`."""

    def __init__(self, arena: Arena | None = None) -> None:
        self.arena = arena or Arena()
        self._placed: dict[tuple[Weight, int], tuple[_native.Matrix, Bytes]] = {}
        self._jobs: list[Callable[[], int]] = []
        self.unfilled: list[Bytes] = []  # each matrix's memory

    def place(self, projection: Projection) -> tuple[_native.Matrix, Bytes]:
        key = projection.weight, id(projection.bias)
        if key not in self._placed:
            matrix = matrix_of(projection)
            self._placed[key] = matrix, self.arena.take(matrix.nbytes)
            self._jobs += _jobs(projection, *self._placed[key])
            self.unfilled.append(self._placed[key][1])
        return self._placed[key]

    def place_experts(self, experts: PackedExperts) -> Bytes:
        blobs = self.arena.take(experts.count * experts.blob_bytes, PAGE).reshape(experts.count, -1)
        self._jobs += (partial(experts.pack, index, blob) for index, blob in enumerate(blobs))
        self.unfilled += (blob[at : at + matrix.nbytes] for blob in blobs for matrix, at in experts.parts)
        return blobs

    def fill(self, threads: int, advance: Callable[[int], None] = lambda _: None) -> None:
        jobs, self._jobs, self._placed, self.unfilled = self._jobs, [], {}, []
        # Threads work far apart, or each would wait while the other's fault clears their common huge page.
        stride = -(-len(jobs) // threads) or 1
        order = sorted(range(len(jobs)), key=lambda index: index % stride)
        pool = ThreadPoolExecutor(threads)
        try:
            for size in pool.map(lambda index: jobs[index](), order):
                advance(size)
        finally:
            pool.shutdown(cancel_futures=True)
