"""Memory from the system that is zero, page-aligned, and not resident until it is written."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
_BLOCK = 1 << 30
_M_ARENA_MAX = -8


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _map(size: int, advice: str) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        memory.madvise(getattr(mmap, advice))
    return memory


def untouched(size: int) -> Bytes:
    """In small pages, so that only what is used is resident."""
    return np.frombuffer(_map(size, "MADV_NOHUGEPAGE"), np.uint8)


def return_free_heap() -> None:
    """glibc keeps what building a tokenizer freed: tens of MiB for a large vocabulary."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def share_heaps() -> None:
    """glibc gives threads heaps of their own, up to eight a core, and a trim leaves up to 64 MiB in each of them."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class Arena:
    """Hands out memory for weights, back to back in huge pages."""

    def __init__(self) -> None:
        self._left: Bytes = np.empty(0, np.uint8)
        self.nbytes = 0

    def take(self, size: int, alignment: int = 64) -> Bytes:
        if size + alignment > len(self._left):
            block = np.frombuffer(
                _map(max(size, min(_BLOCK, 4 * self.nbytes)) + 2 * HUGE_PAGE, "MADV_HUGEPAGE"), np.uint8
            )
            self._left = block[-block.ctypes.data % HUGE_PAGE :]
        start = -self._left.ctypes.data % alignment
        taken, self._left = self._left[start : start + size], self._left[start + size :]
        self.nbytes += size
        return taken


class SlotMemory:
    """Equal slots, each of which can be given back to the system."""

    def __init__(self, count: int, slot_bytes: int) -> None:
        self._memory = _map(count * slot_bytes, "MADV_NOHUGEPAGE")
        self.slots: Bytes = np.frombuffer(self._memory, np.uint8).reshape(count, slot_bytes)

    def discard(self, slot: int) -> None:
        size = self.slots.shape[1]
        self._memory.madvise(mmap.MADV_DONTNEED, slot * size, size)
