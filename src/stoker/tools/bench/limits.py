"""What this machine can do at best, to judge a model's speed by."""

from dataclasses import dataclass

from stoker import _native
from stoker.backends.cpu.loading import compute_pool
from stoker.system.memory import Arena
from stoker.system.resources import available_memory

_PASSES = 5
_STREAM_BYTES = 1 << 30


@dataclass(frozen=True)
class MachineLimits:
    read_bytes_per_s: float
    float_macs_per_s: float
    integer_macs_per_s: float  # int8 activations against 4-bit weights


def measure_limits(threads: int | None = None) -> MachineLimits:
    """On the threads that a model would get. Each is the best of a few passes, since noise only slows."""
    pool, isa, memory = compute_pool(threads), _native.instruction_sets()[0], Arena().take(uncached_bytes())
    memory[:] = 1  # unwritten pages are all one page of zeros
    read = max(_native.read_bandwidth(pool, isa, memory) for _ in range(_PASSES))
    floats, integers = zip(*(_native.multiply_add_rates(pool, isa) for _ in range(_PASSES)), strict=True)
    return MachineLimits(read, max(floats), max(integers))


def uncached_bytes() -> int:
    """Too many for the processor's caches."""
    return min(_STREAM_BYTES, available_memory() // 4)
