"""Four-bit integers in groups, where a weight is scale * (code - zero point): what their three layouts share."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.quantized.parts import Parts, every_row, join_blocks, require_whole_blocks
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError

Words = NDArray[np.uint32]
Order = NDArray[np.int32]
# The bits of the scales `[row, group]`, the zero points `[row, group]`, and the codes `[row, column / 2]`.
Fields = tuple[NDArray[np.uint16], Bytes, Bytes]

# The kernels' scales are F16. Times this, every BF16 from 2^-25 to 255 is one exactly.
_BF16_BOOST = 256
SCALE_TYPES = ("F16", "BF16")


def int4(
    name: str,
    shape: tuple[int, int],
    group: int,
    scales: Weight,
    fields: Callable[[int, int], Fields],
    order: Order | None = None,
) -> Weight:
    """`fields(first, last)` reads rows `8 * first` to `8 * last`, since eight rows' zero points share a word."""
    rows, columns = shape
    require_whole_blocks(name, columns, 32)
    format = FORMATS["INT4_G128" if group % 128 == columns % 128 == 0 else "INT4_G32"]
    boosted = scales.format.name == "BF16"

    def read(start: int, stop: int) -> Bytes:
        wanted = slice(start % 8, start % 8 + stop - start)
        halves, zeros, codes = (field[wanted] for field in fields(start // 8, -(-stop // 8)))
        if boosted:
            halves = _boost(halves, scales.name)
        groups = np.arange(0, columns, format.block_size) // group
        return join_blocks(stop - start, len(groups), halves.take(groups, 1), zeros.take(groups, 1), codes)

    return Weight(name, format, shape, read, every_row(1 / _BF16_BOOST, rows) if boosted else None, order)


def _boost(bits: NDArray[np.generic], name: str) -> NDArray[np.uint16]:
    values = (bits.astype(np.uint32) << 16).view(np.float32)
    if not np.abs(values).max() < 65536 / _BF16_BOOST:
        raise ModelError(f"the tensor {name} holds a scale of {np.abs(values).max():g}; supported: up to 255")
    return (values * _BF16_BOOST).astype(np.float16).view(np.uint16)


def column_order(parts: Parts, part: str, columns: int, group: int) -> Order | None:
    """The order that brings each group's columns together, if `part` assigns them to groups and they are apart."""
    if part not in parts:
        return None
    groups = parts.take(part, ["I32"], columns).read(0, 1).view(np.int32)[0]
    in_order = np.arange(columns, dtype=np.int32) // group
    if np.array_equal(groups, in_order):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order):
        raise ModelError(f"the tensor {parts.name(part)} does not put {group} columns in each group")
    return order


def nibbles(words: Words) -> Bytes:
    """`[nibble, ...]`, lowest first."""
    planes = np.empty((8, *words.shape), np.uint8)
    for byte in range(4):
        planes[2 * byte] = words >> 8 * byte
    np.right_shift(planes[0::2], 4, out=planes[1::2])
    planes[0::2] &= 15
    return planes


def reordered_codes(words: Words, order: Order) -> Bytes:
    """From `[column / 8, row]` to `[row, column / 2]`, where column j was column `order[j]`."""
    planes = nibbles(words).reshape(len(order), -1)
    places = order % 8 * len(words) + order // 8
    return (planes.take(places[0::2], 0) + planes.take(places[1::2], 0) * np.uint8(16)).T
