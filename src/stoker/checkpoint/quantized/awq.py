"""AutoAWQ's GEMM layout: `qweight` is `[column, row / 8]`."""

from functools import partial

import numpy as np

from stoker.checkpoint.quantized.column_major import ColumnMajor
from stoker.checkpoint.quantized.int4 import SCALE_TYPES, Fields, Words, int4, nibbles
from stoker.checkpoint.quantized.options import Options
from stoker.checkpoint.quantized.parts import Joiners, Parts
from stoker.checkpoint.weight import Bytes, Weight

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def joiners(options: Options) -> Joiners:
    options.choice("bits", [4], options.get("w_bit"))
    for layout in ("version", "format"):
        options.choice(layout, ["gemm"], "gemm")
    options.choice("zero_point", [True], True)
    return {("qweight", "I32"): partial(_join, options.group_size())}


def _join(group_size: int, parts: Parts) -> Weight:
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
