"""What this machine can do at best, to judge a model's speed by."""

from dataclasses import dataclass

import numpy as np

from stoker import _native
from stoker.checkpoint.weight import Bytes
from stoker.loader.native import compute_pool
from stoker.placement.host import available_memory

_PASSES = 5
_STREAM_BYTES = 1 << 30


@dataclass(frozen=True)
class Limits:
    read_bytes_per_s: float
    float_macs_per_s: float
    integer_macs_per_s: float  # int8 activations against 4-bit weights


def measure_limits(threads: int | None = None) -> Limits:
    """On the threads that a model would get. Each is the best of a few passes, since noise only slows."""
    pool, isa, memory = compute_pool(threads), _native.instruction_sets()[0], uncached_memory()
    read = max(_native.read_bandwidth(pool, isa, memory) for _ in range(_PASSES))
    floats, integers = zip(*(_native.multiply_add_rates(pool, isa) for _ in range(_PASSES)), strict=True)
    return Limits(read, max(floats), max(integers))


def uncached_memory() -> Bytes:
    """Too much for the processor's caches, and written, so that its pages are really there."""
    return np.ones(min(_STREAM_BYTES, available_memory() // 4), np.uint8)
