"""Symmetric eight-bit integers, as Q8_0 blocks."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.quantized.parts import BF16_BOOST, as_halves, every_row, join_blocks, require_whole_blocks
from stoker.checkpoint.weight import Bytes, Floats, Weight

_Q8_0 = FORMATS["Q8_0"]
# Packed into words, a code has this added. Flipping that bit takes it off.
PACKED_ZERO = np.uint8(128)


def int8_by_rows(name: str, shape: tuple[int, int], scales: Floats, codes: Callable[[int, int], Bytes]) -> Weight:
    """With a scale for each row, which stays outside the blocks and so loses no bits."""
    require_whole_blocks(name, shape[1], _Q8_0.block_size)
    blocks = shape[1] // _Q8_0.block_size

    def read(start: int, stop: int) -> Bytes:
        return join_blocks(stop - start, blocks, np.ones((stop - start, blocks), np.float16), codes(start, stop))

    return Weight(name, _Q8_0, shape, read, scales)


def int8_by_groups(
    name: str,
    shape: tuple[int, int],
    group: int,
    scales: Weight,
    fields: Callable[[int, int], tuple[NDArray[np.uint16], Bytes]],
    order: NDArray[np.int32] | None,
) -> Weight:
    """`fields(start, stop)` reads the bits of the scales, `[row, group]`, and the codes."""
    rows, columns = shape
    require_whole_blocks(name, columns, _Q8_0.block_size)

    def read(start: int, stop: int) -> Bytes:
        bits, codes = fields(start, stop)
        groups = np.arange(0, columns, _Q8_0.block_size) // group
        halves = as_halves(bits, scales).take(groups, 1)
        return join_blocks(stop - start, len(groups), halves, codes if order is None else codes.take(order, 1))

    row_scales = every_row(1 / BF16_BOOST, rows) if scales.format.name == "BF16" else None
    return Weight(name, _Q8_0, shape, read, row_scales, order)
