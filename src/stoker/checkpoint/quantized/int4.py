"""Four-bit integers in groups, where a weight is scale * (code - zero point): what their three layouts share."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import FLOAT_FORMATS, FORMATS
from stoker.checkpoint.quantized.parts import (
    BF16_BOOST,
    Joiners,
    Options,
    Parts,
    as_halves,
    every_row,
    join_blocks,
    misshapen,
    require_whole_blocks,
)
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError

Words = NDArray[np.uint32]
Order = NDArray[np.int32]
# The bits of the scales `[row, group]`, the zero points `[row, group]`, and the codes `[row, column / 2]`.
Fields = tuple[NDArray[np.uint16], Bytes, Bytes]
SCALE_TYPES = ("F16", "BF16")
_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]
# Version 1 subtracts this from each word of zero points, so a zero point of 0 borrows from its neighbour.
ZERO_POINT_SHIFTS = {"gptq": 0x11111111, "gptq_v2": 0}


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
        bits, zeros, codes = (field[wanted] for field in fields(start // 8, -(-stop // 8)))
        halves = as_halves(bits, scales)
        groups = np.arange(0, columns, format.block_size) // group
        return join_blocks(stop - start, len(groups), halves.take(groups, 1), zeros.take(groups, 1), codes)

    return Weight(name, format, shape, read, every_row(1 / BF16_BOOST, rows) if boosted else None, order)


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


def awq_joiners(options: Options) -> Joiners:
    options.choice("bits", [4], options.get("w_bit"))
    for layout in ("version", "format"):
        options.choice(layout, ["gemm"], "gemm")
    options.choice("zero_point", [True], True)
    return {("qweight", "I32"): partial(join_awq, options.group_size())}


def join_awq(group_size: int, parts: Parts) -> Weight:
    codes = parts.take_matrix("qweight", "I32")
    columns, strips = codes.shape
    group = columns if group_size == -1 else group_size
    groups = -(-columns // group)
    scales = parts.take("scales", SCALE_TYPES, groups, 8 * strips)
    stored = ColumnMajor(strips, scales, parts.take("qzeros", ["I32"], groups, strips), codes)

    def fields(first: int, last: int) -> Fields:
        scales, zeros, codes = stored.read(first, last)
        zeros = nibbles(zeros.view(np.uint32))[_NIBBLE_OF_ROW].transpose(2, 0, 1).reshape(-1, groups)
        return scales.view(np.uint16).T, zeros, _paired_codes(codes.view(np.uint32))

    return int4(parts.name(), (8 * strips, columns), group, scales, fields)


def _paired_codes(words: Words) -> Bytes:
    """Transposes each square of eight columns' words, by swapping its corners at three sizes."""
    squares = words.reshape(-1, 8, words.shape[1]).transpose(1, 0, 2).copy()
    for size, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        upper, lower = squares.reshape(4 // size, 2, -1).transpose(1, 0, 2)
        differences = (upper >> 4 * size ^ lower) & mask
        lower ^= differences
        upper ^= differences << 4 * size
    return squares[_NIBBLE_OF_ROW].transpose(2, 0, 1).copy().view(np.uint8).reshape(-1, len(words) // 2)


def gptq_joiners(options: Options) -> Joiners:
    options.choice("bits", [4])
    options.choice("pack_dtype", ["int32"], "int32")
    options.refuse("is_marlin_format", "rotation", "adapter")
    for override in options.sections("dynamic"):
        override.choice("bits", [4], 4)
        override.choice("group_size", [options.group_size()], options.group_size())
    versions = list(ZERO_POINT_SHIFTS)
    version = options.choice("checkpoint_format", versions, options.choice("format", versions, "gptq"))
    reordered = options.choice("desc_act", [False, True], False)
    return {("qweight", "I32"): partial(join_gptq, options.group_size(), ZERO_POINT_SHIFTS[version], reordered)}


def join_gptq(group_size: int, shift: int, reordered: bool, parts: Parts) -> Weight:
    codes = parts.take_matrix("qweight", "I32")
    rows, columns = codes.columns, 8 * codes.rows
    if rows % 8:
        raise misshapen(codes, "[inputs / 8, a multiple of 8]")
    group = columns if group_size == -1 else group_size
    groups = -(-columns // group)
    if reordered:
        parts.peek("g_idx")
    order = column_order(parts, "g_idx", columns, group)
    scales = parts.take("scales", SCALE_TYPES, groups, rows)
    stored = ColumnMajor(rows // 8, scales, parts.take("qzeros", ["I32"], groups, rows // 8), codes)
    drop_empty_bias(parts)

    def fields(first: int, last: int) -> Fields:
        scales, zeros, codes = stored.read(first, last)
        zeros = nibbles(zeros.view(np.uint32) + np.uint32(shift)).transpose(2, 0, 1).reshape(-1, groups)
        words = codes.view(np.uint32)
        codes = words.T.copy().view(np.uint8) if order is None else reordered_codes(words, order)
        return scales.view(np.uint16).T, zeros, codes

    return int4(parts.name(), (rows, columns), group, scales, fields, order)


def drop_empty_bias(parts: Parts) -> None:
    """AutoGPTQ gives every module a bias, of zeros where the architecture has none."""
    if "bias" in parts and not parts.peek("bias").read(0, 1).any():
        parts.take("bias", FLOAT_FORMATS)
