"""The layout of AutoGPTQ and GPTQModel: `qweight` is `[column / 8, row]`."""

from functools import partial

import numpy as np

from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.quantized.column_major import ColumnMajor
from stoker.checkpoint.quantized.int4 import SCALE_TYPES, Fields, column_order, int4, nibbles, reordered_codes
from stoker.checkpoint.quantized.options import Options
from stoker.checkpoint.quantized.parts import Joiners, Parts, misshapen
from stoker.checkpoint.weight import Weight

# Version 1 subtracts this from each word of zero points, so a zero point of 0 borrows from its neighbour.
_ZERO_POINT_SHIFTS = {"gptq": 0x11111111, "gptq_v2": 0}


def joiners(options: Options) -> Joiners:
    options.choice("bits", [4])
    options.choice("pack_dtype", ["int32"], "int32")
    options.refuse("is_marlin_format", "rotation", "adapter")
    for override in options.sections("dynamic"):
        override.choice("bits", [4], 4)
        override.choice("group_size", [options.group_size()], options.group_size())
    versions = list(_ZERO_POINT_SHIFTS)
    version = options.choice("checkpoint_format", versions, options.choice("format", versions, "gptq"))
    reordered = options.choice("desc_act", [False, True], False)
    return {("qweight", "I32"): partial(_join, options.group_size(), _ZERO_POINT_SHIFTS[version], reordered)}


def _join(group_size: int, shift: int, reordered: bool, parts: Parts) -> Weight:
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
    _drop_empty_bias(parts)

    def fields(first: int, last: int) -> Fields:
        scales, zeros, codes = stored.read(first, last)
        zeros = nibbles(zeros.view(np.uint32) + np.uint32(shift)).transpose(2, 0, 1).reshape(-1, groups)
        words = codes.view(np.uint32)
        codes = words.T.copy().view(np.uint8) if order is None else reordered_codes(words, order)
        return scales.view(np.uint16).T, zeros, codes

    return int4(parts.name(), (rows, columns), group, scales, fields, order)


def _drop_empty_bias(parts: Parts) -> None:
    """AutoGPTQ gives every module a bias, of zeros where the architecture has none."""
    if "bias" in parts and not parts.peek("bias").read(0, 1).any():
        parts.take("bias", FLOAT_FORMATS)
