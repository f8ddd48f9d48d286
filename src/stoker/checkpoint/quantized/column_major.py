"""Tensors that store a matrix transposed, so that any run of its rows is spread over all their bytes."""

import threading
import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Bytes, Weight


@dataclass
class _Held:
    tensors: list[Bytes]
    unread: NDArray[np.bool_]


class ColumnMajor:
    """Reads `tensors` once, and holds them until each of their `strips` has been read or the readers have ended."""

    def __init__(self, strips: int, *tensors: Weight) -> None:
        self._strips = strips
        self._tensors = tensors
        self._lock = threading.Lock()
        self._readers = threading.local()  # the only strong references
        self._held: weakref.ref[_Held] | None = None

    def read(self, first: int, last: int) -> list[Bytes]:
        """Those strips of each tensor's columns."""
        if not 0 <= first <= last <= self._strips:
            raise IndexError(f"strips {first} to {last} of {self._tensors[0].name}, which has {self._strips}")
        with self._lock:
            held = self._held() if self._held else None
            if held is None or not held.tensors:
                held = _Held([tensor.read(0, tensor.rows) for tensor in self._tensors], np.ones(self._strips, bool))
                self._held = weakref.ref(held)
            self._readers.held, tensors = held, held.tensors
            held.unread[first:last] = False
            if not held.unread.any():
                held.tensors = []
        widths = (tensor.shape[1] // self._strips for tensor in tensors)
        return [data[:, first * width : last * width].copy() for data, width in zip(tensors, widths, strict=True)]
