"""The host's tier: every expert in RAM, or as many as a budget allows."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoker.backends.experts.policy import Ints, SlotTable
from stoker.checkpoint.files import ChangedFileError, uncached_reads
from stoker.checkpoint.weight import Bytes
from stoker.errors import EngineError
from stoker.graph.packing import ExpertStore, PackedExperts, Packer
from stoker.graph.program import Op
from stoker.planning.experts import ExpertSizes, check_host_budget, expert_ops
from stoker.system.memory import PAGE, Arena

_LEAST_READERS = 8  # an SSD needs several reads in flight, however few the cores


class Fetch(NamedTuple):
    layer: int
    chosen: Ints
    decoding: bool
    misses: int


class DiskCache:
    """One pool of slots for all layers."""

    def __init__(self, sizes: ExpertSizes, budget: int, threads: int) -> None:
        self.slots = budget // sizes.slot_bytes
        self.nbytes = self.slots * sizes.slot_bytes
        self.table = SlotTable(sizes.counts, self.slots)
        self.log: list[Fetch] | None = None  # kept only for a measurement
        self._readers = ThreadPoolExecutor(max(threads, _LEAST_READERS), "stoker-experts")

    @cached_property
    def blobs(self) -> Bytes:
        """Taken only once the memory plan has accepted its size."""
        return Arena().take(self.nbytes, PAGE).reshape(self.slots, -1)

    def fetch(self, layer: int, experts: PackedExperts, chosen: Ints, decoding: bool) -> None:
        moves = self.table.admit(layer, chosen, decoding)
        try:
            jobs = [job for expert, slot in moves for job in experts.jobs(expert, self.blobs[slot])]
            reads = [self._readers.submit(_uncached, job) for job in jobs]
            wait(reads)  # after a failure too, nothing may go on writing to a slot
            for read in reads:
                read.result()
        except BaseException as error:
            self.table.revoke(layer, moves)
            if isinstance(error, ChangedFileError):  # no later step could succeed
                raise EngineError(str(error)) from None
            raise
        if self.log is not None:
            self.log.append(Fetch(layer, chosen, decoding, len(moves)))


def _uncached(job: Callable[[], int]) -> None:
    with uncached_reads():
        job()


class PagedExperts:
    """One layer's view of the cache."""

    def __init__(self, cache: DiskCache, layer: int, experts: PackedExperts) -> None:
        self.blobs, self.slots = cache.blobs, cache.table.slots[layer, : experts.count]
        self._cache, self._layer, self._experts = cache, layer, experts

    def fetch(self, chosen: Ints, decoding: bool) -> None:
        self._cache.fetch(self._layer, self._experts, chosen, decoding)


class ResidentExperts:
    """Every expert of a layer, in memory for good."""

    def __init__(self, experts: PackedExperts, packer: Packer) -> None:
        self.blobs = packer.place_experts(experts)
        self.slots = np.arange(experts.count, dtype=np.int32)


class HostExperts:
    """For the experts among `ops`. `disk` is None if they all fit in `budget`."""

    def __init__(self, ops: Iterable[Op], budget: int | None, threads: int) -> None:
        layers = expert_ops(ops)
        self.sizes = sizes = ExpertSizes.of(layers)
        self._layers = {op.first_weight: index for index, op in enumerate(layers)}
        self._stores: dict[int, ExpertStore] = {}
        self.disk: DiskCache | None = None
        if budget is None or budget >= sizes.total_bytes:
            return
        check_host_budget(sizes, budget)
        self.disk = DiskCache(sizes, budget, threads)

    def place(self, experts: PackedExperts, packer: Packer) -> ExpertStore:
        if (layer := self._layers[experts.projections[0].weight]) not in self._stores:
            self._stores[layer] = (
                PagedExperts(self.disk, layer, experts) if self.disk else ResidentExperts(experts, packer)
            )
        return self._stores[layer]
