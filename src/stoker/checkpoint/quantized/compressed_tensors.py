"""llm-compressor's checkpoints. Each module's tensors say which of the config's groups it belongs to."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.quantized.fp4 import compressed_fp4
from stoker.checkpoint.quantized.fp8 import fp8
from stoker.checkpoint.quantized.int4 import SCALE_TYPES, Fields, Order, column_order, int4, nibbles, reordered_codes
from stoker.checkpoint.quantized.int8 import PACKED_ZERO, int8_by_groups, int8_by_rows
from stoker.checkpoint.quantized.parts import Joiners, Options, Parts, every_row, misshapen, unsupported
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ModelError

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
_STRATEGIES = {
    "float8": ("tensor", "channel", "block"),
    "float4": ("tensor_group", "group"),
    "int4": ("group", "channel"),
    "int8": ("tensor", "channel", "group"),
}
_SYMMETRIC_ZERO = 8


def joiners(options: Options) -> Joiners:
    options.choice("format", _FORMATS, "dense")
    options.refuse("transform_config", "moe_sparsity_config")
    options.section("sparsity_config").choice("format", ["dense"], "dense")
    by_kind: dict[str, list[Options]] = {kind: [] for kind in _STRATEGIES}
    for group in options.sections("config_groups"):
        group.choice("format", _FORMATS, "dense")
        if group.get("weights"):
            by_kind[_kind(group.section("weights"))].append(group.section("weights"))
    blocks = [each.block("block_structure") for each in by_kind["float8"] if each.get("strategy") == "block"]
    return {
        ("weight", "F8_E4M3"): partial(fp8, blocks),
        ("weight_packed", "U8"): compressed_fp4,
        ("weight_packed", "I32"): partial(_packed, by_kind),
        ("weight", "I8"): partial(_plain_int8, by_kind["int8"]),
    }


def _require_parts(groups: list[Options], parts: Parts) -> None:
    """Those that every one of `groups` implies."""
    for part, has in (
        ("weight_zero_point", lambda each: not each.get("symmetric", True)),
        ("weight_g_idx", lambda each: each.get("actorder") in ("group", "dynamic", True)),
    ):
        if groups and all(map(has, groups)):
            parts.peek(part)


def _kind(weights: Options) -> str:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    if kind not in _STRATEGIES:
        raise unsupported("weight type", kind, ", ".join(_STRATEGIES))
    strategy = weights.choice("strategy", _STRATEGIES[kind], _STRATEGIES[kind][0])
    if kind != "int4":
        weights.choice("symmetric", [True], True)
    if kind == "float4":
        weights.choice("group_size", [16, 32])
    elif strategy == "group":
        weights.group_size()
    return kind


def _packed(by_kind: dict[str, list[Options]], parts: Parts) -> Weight:
    codes = parts.take_matrix("weight_packed", "I32")
    stated = parts.take("weight_shape", ["I64", "I32"], 2)
    shape = stated.read(0, 1).view(f"<i{stated.format.block_bytes}")[0].tolist()
    if by_kind["int8"] and shape == [codes.rows, 4 * codes.columns]:
        _require_parts(by_kind["int8"], parts)
        return _int8(parts, codes.rows, 4 * codes.columns, lambda *run: codes.read(*run) ^ PACKED_ZERO)
    if shape != [codes.rows, 8 * codes.columns]:
        raise misshapen(codes, f"[{shape[0]}, {shape[1] / (4 if by_kind['int8'] else 8):g}]")
    _require_parts(by_kind["int4"], parts)
    return _int4(parts, codes)


def _plain_int8(groups: list[Options], parts: Parts) -> Weight:
    codes = parts.take_matrix("weight", "I8")
    if not groups:
        raise ModelError(f"the tensor {codes.name} has type I8, but no group of its quantisation is int8")
    _require_parts(groups, parts)
    return _int8(parts, codes.rows, codes.columns, codes.read)


def _int8(parts: Parts, rows: int, columns: int, codes: Callable[[int, int], Bytes]) -> Weight:
    name, shape, stated = parts.name(), (rows, columns), parts.peek("weight_scale").shape
    if math.prod(stated) == 1:
        return int8_by_rows(name, shape, every_row(parts.take_tensor_scale("weight_scale"), rows), codes)
    if stated == (rows, 1) and "weight_g_idx" not in parts:
        return int8_by_rows(name, shape, parts.take("weight_scale", FLOAT_FORMATS).floats().ravel(), codes)
    scales, order = _groups(parts, rows, columns)
    group = columns // scales.columns
    return int8_by_groups(
        name, shape, group, scales, lambda *run: (scales.read(*run).view(np.uint16), codes(*run)), order
    )


def _groups(parts: Parts, rows: int, columns: int) -> tuple[Weight, Order | None]:
    """Their scales, and the order of columns that brings each together."""
    groups = parts.peek("weight_scale").columns
    scales = parts.take("weight_scale", SCALE_TYPES, rows, groups)
    if columns % (32 * groups):
        raise misshapen(scales, f"{columns} columns in equal groups of a multiple of 32")
    return scales, column_order(parts, "weight_g_idx", columns, columns // groups)


def _int4(parts: Parts, codes: Weight) -> Weight:
    rows, columns = codes.rows, 8 * codes.columns
    scales, order = _groups(parts, rows, columns)
    groups = scales.columns
    zeros = parts.take("weight_zero_point", ["I32"], -(-rows // 8), groups) if "weight_zero_point" in parts else None

    def fields(first: int, last: int) -> Fields:
        run = 8 * first, min(8 * last, rows)
        points = np.full((8 * (last - first), groups), _SYMMETRIC_ZERO, np.uint8)
        if zeros:
            points = nibbles(zeros.read(first, last).view(np.uint32)).transpose(1, 0, 2).reshape(-1, groups)
        pairs = codes.read(*run)
        if order is not None:
            pairs = reordered_codes(pairs.view(np.uint32).T.copy(), order)
        return scales.read(*run).view(np.uint16), points, pairs

    return int4(parts.name(), (rows, columns), columns // groups, scales, fields, order)
