"""Stacks of matrices that are stored `[count, inputs, outputs]`, read as `[count, outputs, inputs]`."""

import threading

import numpy as np

from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError


class Transposer:
    """A row is spread over its whole stored matrix, so each thread keeps the last matrix that it read, and no other."""

    def __init__(self) -> None:
        self._last = threading.local()

    def __call__(self, stack: Weight) -> Weight:
        if stack.format.quantized or stack.row_scales is not None or stack.column_order is not None:
            raise ModelError(f"the tensor {stack.name} is stored transposed, so it must be plain floats")
        count, columns, rows = stack.shape

        def read(start: int, stop: int) -> Bytes:
            out = np.empty((stop - start, columns), f"u{stack.format.block_bytes}")
            for index in range(start // rows, -(-stop // rows)):
                first, last = max(start, index * rows), min(stop, (index + 1) * rows)
                stored = self._matrix(stack, index).view(out.dtype)[:, first - index * rows : last - index * rows]
                out[first - start : last - start] = np.ascontiguousarray(stored).T
            return out.view(np.uint8)

        return Weight(stack.name, stack.format, (count, rows, columns), read)

    def _matrix(self, stack: Weight, index: int) -> Bytes:
        last = self._last
        if getattr(last, "key", None) != (stack, index):
            last.key = last.matrix = None
            last.matrix = stack.read(index * stack.shape[1], (index + 1) * stack.shape[1])
            last.key = stack, index
        matrix: Bytes = last.matrix
        return matrix
