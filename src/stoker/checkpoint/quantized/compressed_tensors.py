"""llm-compressor's checkpoints. Each module's tensors say which of the config's groups it belongs to."""

from functools import partial

import numpy as np

from stoker.checkpoint.quantized.fp4 import compressed_fp4
from stoker.checkpoint.quantized.fp8 import fp8
from stoker.checkpoint.quantized.int4 import SCALE_TYPES, Fields, column_order, int4, nibbles, reordered_codes
from stoker.checkpoint.quantized.parts import Joiners, Options, Parts, misshapen, unsupported
from stoker.checkpoint.weight import Weight

_FORMATS = (
    "float-quantized",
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
    required = [
        part
        for part, has in (
            ("weight_zero_point", lambda each: not each.get("symmetric", True)),
            ("weight_g_idx", lambda each: each.get("actorder") in ("group", "dynamic", True)),
        )
        if by_kind["int4"] and all(map(has, by_kind["int4"]))
    ]
    return {
        ("weight", "F8_E4M3"): partial(fp8, blocks),
        ("weight_packed", "U8"): compressed_fp4,
        ("weight_packed", "I32"): partial(_packed_int4, required),
    }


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


def _packed_int4(required: list[str], parts: Parts) -> Weight:
    for part in required:
        parts.peek(part)
    codes = parts.take_matrix("weight_packed", "I32")
    rows, columns = codes.rows, 8 * codes.columns
    stated = parts.take("weight_shape", ["I64", "I32"], 2)
    shape = stated.read(0, 1).view(f"<i{stated.format.block_bytes}")[0].tolist()
    if shape != [rows, columns]:
        raise misshapen(codes, f"[{shape[0]}, {shape[1] / 8:g}]")
    groups = parts.peek("weight_scale").columns
    scales = parts.take("weight_scale", SCALE_TYPES, rows, groups)
    if columns % (32 * groups):
        raise misshapen(scales, f"{columns} columns in equal groups of a multiple of 32")
    order = column_order(parts, "weight_g_idx", columns, columns // groups)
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
