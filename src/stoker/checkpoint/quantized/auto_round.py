"""AutoRound's own exports: GPTQ's and AWQ's layouts, where each module may have its own bits and group size."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized.int4 import (
    SCALE_TYPES,
    ZERO_POINT_SHIFTS,
    ColumnMajor,
    column_order,
    drop_empty_bias,
    join_awq,
    join_gptq,
)
from stoker.checkpoint.quantized.int8 import PACKED_ZERO, int8_by_groups
from stoker.checkpoint.quantized.parts import Joiners, Options, Parts, misshapen
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError

# The layout that each packing has: AWQ's, or a version of GPTQ's.
_LAYOUTS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def joiners(options: Options) -> Joiners:
    options.refuse("rotation_config", "rotation_configs", "spinquant_config", "hadamard_config", "transform_config")
    layout = _LAYOUTS[options.choice("packing_format", list(_LAYOUTS))]
    usual_bits, sizes = options.get("bits"), set[int]()
    for each in (options, *options.sections("extra_config")):
        if each.get("bits", usual_bits) in (16, 32):
            continue
        each.choice("bits", [4] if layout == "awq" else [4, 8], usual_bits)
        each.choice("data_type", ["int", "int_sym", "int_asym"], "int")
        sizes.add(each.group_size() if each.get("group_size") else options.group_size())
    if layout == "awq":
        return {("qweight", "I32"): partial(_join_awq, sizes)}
    return {("qweight", "I32"): partial(_join_gptq, sizes, layout)}


def _group_size(sizes: set[int], columns: int, scales: Weight) -> int:
    """That of the config's sizes which gives a module as many groups as it has scales."""
    widths = {columns if size == -1 else min(size, columns) for size in sizes}
    fitting = [width for width in widths if -(-columns // width) == scales.rows]
    if len(fitting) != 1:
        raise misshapen(scales, f"a row for each group of {columns} columns, in just one of the sizes {sorted(sizes)}")
    return fitting[0]


def _join_awq(sizes: set[int], parts: Parts) -> Weight:
    return join_awq(_group_size(sizes, parts.peek("qweight").rows, parts.peek("scales")), parts)


def _join_gptq(sizes: set[int], version: str, parts: Parts) -> Weight:
    codes, scales = parts.peek("qweight"), parts.peek("scales")
    if 4 * parts.peek("qzeros").columns == codes.columns:
        return _join_int8(_group_size(sizes, 4 * codes.rows, scales), version, parts)
    return join_gptq(_group_size(sizes, 8 * codes.rows, scales), ZERO_POINT_SHIFTS[version], False, parts)


def _join_int8(group: int, version: str, parts: Parts) -> Weight:
    codes = parts.take_matrix("qweight", "I32")
    rows, columns = codes.columns, 4 * codes.rows
    groups = -(-columns // group)
    order = column_order(parts, "g_idx", columns, group)
    scales = parts.take("scales", SCALE_TYPES, groups, rows)
    points = parts.take("qzeros", ["I32"], groups, rows // 4)
    stored = ColumnMajor(rows, scales, points, codes)
    drop_empty_bias(parts)

    def fields(start: int, stop: int) -> tuple[NDArray[np.uint16], Bytes]:
        bits, zeros, words = stored.read(start, stop)
        if (zeros != PACKED_ZERO - (version == "gptq")).any():
            raise ModelError(f"the tensor {points.name} holds eight-bit zero points; supported: symmetric int8")
        return bits.view(np.uint16).T, words.view(np.uint32).T.copy().view(np.uint8) ^ PACKED_ZERO

    return int8_by_groups(parts.name(), (rows, columns), group, scales, fields, order)
