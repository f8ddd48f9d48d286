"""What this machine can do at best, to judge a model's speed by, and how such a rate is measured."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from stoker import _native
from stoker.backends.cpu.threads import compute_pool
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import PackedExperts
from stoker.system.memory import PAGE, Arena
from stoker.system.resources import available_memory

Transfer = Callable[[], int]
"""Does a little, and returns how many bytes that was."""

_STREAM_BYTES = 1 << 30


@dataclass(frozen=True)
class MachineLimits:
    read_bytes_per_s: float
    float_macs_per_s: float
    integer_macs_per_s: float  # int8 activations against 4-bit weights

    @classmethod
    def combined(cls, how: Callable[[Sequence[float]], float], readings: Iterable[Self]) -> Self:
        return cls(*map(how, zip(*map(astuple, readings), strict=True)))


class LimitsGauge:
    """Reads the limits on the threads that a model would get. On a shared host they change within seconds."""

    def __init__(self, threads: int | None = None) -> None:
        self._pool, self._isa = compute_pool(threads), _native.instruction_sets()[0]
        self._memory = Arena().take(uncached_bytes())
        self._memory[:] = 1  # unwritten pages are all one page of zeros

    def read(self) -> MachineLimits:
        read = max(_native.read_bandwidth(self._pool, self._isa, self._memory, streams) for streams in (1, 2, 4))
        return MachineLimits(read, *_native.multiply_add_rates(self._pool, self._isa))


def uncached_bytes() -> int:
    """Too many for the processor's caches."""
    return min(_STREAM_BYTES, available_memory() // 4)


class ExpertSample:
    """Copies of one of a layer's experts, too many for the processor's caches."""

    def __init__(self, op: Experts, size: int) -> None:
        self.op, self.packed = op, PackedExperts(op.projections[:3])
        self.width, self.routed = op.inputs[0].width, op.routed
        count = max(self.routed, size // self.packed.blob_bytes)
        self.blobs = Arena().take(count * self.packed.blob_bytes, PAGE).reshape(count, -1)
        self.packed.pack(0, self.blobs[0])
        self.blobs[1:] = self.blobs[0]
        self.slots = np.arange(count, dtype=np.int32)
        self.routes = np.random.default_rng(0).permutation(self.slots)[count % self.routed :].reshape(-1, self.routed)


def rates(works: list[Transfer], seconds: float) -> list[float]:
    """Of works that run at once, each on a thread, after one call to warm up."""
    for work in works:
        work()
    start = threading.Barrier(len(works))

    def repeat(work: Transfer) -> float:
        start.wait()
        began = time.perf_counter()
        done = work()
        while (spent := time.perf_counter() - began) < seconds:
            done += work()
        return done / spent

    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(repeat, works))
