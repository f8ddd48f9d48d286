"""Random modules in each quantised layout, with their values according to decoders that we did not write."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.torch
import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

F8 = torch.float8_e4m3fn


def decode_groups(codes, scales, zeros=None, divisor=None):
    groups = QuantizationArgs(group_size=codes.shape[1] // scales.shape[1])
    return dequantize(codes, scales.float(), zeros, groups, torch.float32, divisor)


def decode_fp4(codes, scales, divisor=None):
    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    return decode_groups(values, scales, divisor=divisor)


def decode_mxfp4_stack(blocks, scales):
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)


def decode_fp8(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def decode_packed_int4(tensors, group):
    weights = QuantizationArgs(num_bits=4, group_size=group, symmetric="weight_zero_point" not in tensors)
    exact = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return PackedQuantizationCompressor.decompress(exact, QuantizationScheme(targets=[], weights=weights))["weight"]


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def _words(rows, columns):
    return random_bytes(rows, 4 * columns).view(torch.int32)


def _near(value, *shape):
    return value * (0.5 + torch.rand(shape))


def _activation_scales(*names):
    return {name: torch.tensor(0.3) for name in names}


def modelopt_nvfp4(rows, columns):
    codes, scales, factor = random_bytes(rows, columns // 2), _near(200, rows, columns // 16).to(F8), _near(1e-4)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    return tensors | _activation_scales("input_scale"), decode_fp4(codes, scales, 1 / factor)


def _compressed_nvfp4(rows, columns):
    codes, scales, divisor = random_bytes(rows, columns // 2), _near(200, rows, columns // 16).to(F8), _near(1e4, 1)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}
    return tensors | _activation_scales("input_global_scale"), decode_fp4(codes, scales, divisor)


def _compressed_mxfp4(rows, columns):
    codes, scales = random_bytes(rows, columns // 2), 120 + random_bytes(rows, columns // 32) % 3
    return {"weight_packed": codes, "weight_scale": scales}, decode_fp4(codes, decompress_mx_scale(scales))


def fp8(rows, columns, *, name="weight_scale", block=None, shape=None, dtype=torch.float32, extra="input_scale"):
    """A side of `block` that is None spans the matrix. `shape` rearranges the grid of scales."""
    height, width = (side or whole for side, whole in zip(block or (None, None), (rows, columns), strict=True))
    down = -(-rows // height)
    codes, scales = (64 * torch.randn(down * height, columns)).to(F8), _near(1e-3, down, columns // width)
    scales = scales.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    stored = scales.reshape(shape(*scales.shape) if shape else scales.shape if block else ())
    return {"weight": codes[:rows], name: stored} | _activation_scales(extra), decode_fp8(codes, scales)[:rows]


def _awq(group, dtype, rows, columns):
    groups = columns // group if group > 0 else 1
    tensors = {"qweight": _words(columns, rows // 8), "qzeros": _words(groups, rows // 8)}
    tensors["scales"] = _near(0.01, groups, rows).to(dtype)
    converted = AutoAWQConverter().process({f"m.{part}": tensor for part, tensor in tensors.items()})
    return tensors, decode_packed_int4({name[2:]: tensor for name, tensor in converted.items()}, columns // groups)


def _gptq(group, version, desc_act, rows, columns):
    """compressed-tensors packs and decodes, but the layout is our reading. test_gptq.py confirms it with AutoRound."""
    group = group if group > 0 else columns
    groups = torch.arange(columns, dtype=torch.int32) // group
    groups = groups[torch.randperm(columns)] if desc_act else groups
    codes = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
    zeros = torch.randint(-7 if version == 1 else -8, 8, (rows, -(-columns // group)), dtype=torch.int8)
    scales = _near(0.01, *zeros.shape).half()
    tensors = {
        "qweight": pack_to_int32(codes.T, 4, packed_dim=0),
        "qzeros": pack_to_int32(zeros.T - (version == 1) * 1, 4),
        "scales": scales.T.contiguous(),
        "g_idx": groups,
    }
    return tensors, decode_groups(codes, scales[:, groups], zeros[:, groups])


def _compressed_int4(group, symmetric, dtype, reordered, rows, columns):
    tensors = {"weight_packed": _words(rows, columns // 8), "weight_shape": torch.tensor([rows, columns])}
    group = group or columns
    tensors["weight_scale"] = _near(0.01, rows, columns // group).to(dtype)
    if not symmetric:
        tensors["weight_zero_point"] = _words(-(-rows // 8), columns // group)
    if not reordered:
        return tensors, decode_packed_int4(tensors, group)
    groups = (torch.randperm(columns) // group).int()  # the library has dropped these, so each column becomes a group
    spread = {part: tensors[part][:, groups] for part in tensors.keys() & {"weight_scale", "weight_zero_point"}}
    return tensors | {"weight_g_idx": groups}, decode_packed_int4(tensors | spread, 1)


def _compressed_int8(group, dtype, packed, reordered, rows, columns):
    """A `group` of 0 is the whole matrix, and of None a row."""
    codes = random_bytes(rows, columns).view(torch.int8)
    scales = _near(1e-3, *([1] if group == 0 else [rows, columns // (group or columns)])).to(dtype)
    tensors = {"weight_scale": scales}
    if packed:
        tensors |= {"weight_packed": pack_to_int32(codes, 8), "weight_shape": torch.tensor([rows, columns])}
    else:
        tensors |= {"weight": codes} | _activation_scales("input_scale")
    if reordered:
        tensors["weight_g_idx"] = (torch.randperm(columns) // group).int()
        scales = scales[:, tensors["weight_g_idx"]]
    return tensors, decode_groups(codes, scales.expand(rows, -1))


def _auto_round(bits, group, version, rows, columns):
    if bits == 4:
        tensors, values = _gptq(group, version, False, rows, columns)
        return {part: tensor for part, tensor in tensors.items() if part != "g_idx"}, values
    codes, scales = random_bytes(rows, columns).view(torch.int8), _near(1e-3, rows, columns // group).half()
    zeros = torch.full(scales.T.shape, -(version == 1), dtype=torch.int8)
    tensors = {"qweight": pack_to_int32(codes.T, 8, packed_dim=0), "qzeros": pack_to_int32(zeros, 8)}
    return tensors | {"scales": scales.T.contiguous()}, decode_groups(codes, scales)


@dataclass(frozen=True)
class Scheme:
    settings: dict
    module: Callable
    format: str


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "transform_config": {}}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def _block_fp8(dtype, block=(128, 128)):
    module = partial(fp8, name="weight_scale_inv", block=block, dtype=dtype)
    return Scheme({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}, module, "F8_E4M3_B128")


def _compressed_fp8(strategy, block, format):
    settings = compressed("float-quantized", type="float", num_bits=8, strategy=strategy, block_structure=block)
    return Scheme(settings, partial(fp8, block=block, dtype=torch.bfloat16), format)


def _awq_scheme(group, format, dtype=torch.float16):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return Scheme(settings, partial(_awq, group, dtype), format)


def _gptq_scheme(group, format, version=1, desc_act=False):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": desc_act}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return Scheme(settings, partial(_gptq, group, version, desc_act), format)


def _int4_scheme(group, format, symmetric, dtype, actorder=None):
    weights = {"strategy": "group" if group else "channel", "group_size": group, "actorder": actorder}
    settings = compressed("pack-quantized", type="int", num_bits=4, symmetric=symmetric, **weights)
    return Scheme(settings, partial(_compressed_int4, group, symmetric, dtype, actorder == "group"), format)


def _int8_scheme(strategy, group, dtype, packed=False, actorder=None):
    weights = {"strategy": strategy, "group_size": group or None, "actorder": actorder}
    settings = compressed("pack-quantized" if packed else "int-quantized", type="int", num_bits=8, **weights)
    return Scheme(settings, partial(_compressed_int8, group, dtype, packed, actorder == "group"), "Q8_0")


def _auto_round_scheme(packing, module, format, **own):
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128}
    overrides = {"lm_head": {"bits": 16, "data_type": "float"}, ".*": own}
    return Scheme(settings | {"data_type": "int", "extra_config": overrides}, module, format)


_FP4 = {"type": "float", "num_bits": 4}
SCHEMES = {
    "modelopt-nvfp4": Scheme(_modelopt("NVFP4"), modelopt_nvfp4, "NVFP4_PAIRS"),
    "modelopt-fp8": Scheme(_modelopt("FP8"), fp8, "F8_E4M3"),
    "modelopt-fp8-channel": Scheme(
        _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(fp8, block=(1, None), shape=lambda rows, _: [rows]), "F8_E4M3"
    ),
    "modelopt-fp8-block": Scheme(
        _modelopt("fp8_pb_wo"), partial(fp8, block=(128, 128), shape=lambda a, b: [a, 1, b, 1]), "F8_E4M3_B128"
    ),
    "modelopt-mxfp8": Scheme(_modelopt("MXFP8"), partial(fp8, block=(1, 32), dtype=torch.uint8), "BF16"),
    "fp8-tensor": Scheme(
        {"quant_method": "fp8", "weight_block_size": None},
        partial(fp8, name="weight_scale_inv", dtype=torch.bfloat16, extra="activation_scale"),
        "F8_E4M3",
    ),
    "fp8-block-f32": _block_fp8(torch.float32),
    "fp8-block-bf16": _block_fp8(torch.bfloat16),
    "fp8-block-e8m0": _block_fp8(torch.float8_e8m0fnu),
    "fp8-block-e8m0-as-bytes": _block_fp8(torch.uint8, (48, 256)),
    "compressed-fp8-tensor": _compressed_fp8("tensor", None, "F8_E4M3"),
    "compressed-fp8-channel": _compressed_fp8("channel", (1, None), "F8_E4M3"),
    "compressed-fp8-block": _compressed_fp8("block", (128, 128), "F8_E4M3_B128"),
    "compressed-nvfp4": Scheme(
        compressed("nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16),
        _compressed_nvfp4,
        "NVFP4_PAIRS",
    ),
    "compressed-mxfp4": Scheme(
        compressed("mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32), _compressed_mxfp4, "MXFP4_PAIRS"
    ),
    "compressed-int4": _int4_scheme(128, "INT4_G128", True, torch.bfloat16, "weight"),
    "compressed-int4-zero-points": _int4_scheme(32, "INT4_G32", False, torch.float16),
    "compressed-int4-channel": _int4_scheme(None, "INT4_G128", True, torch.float16),
    "compressed-int4-reordered": _int4_scheme(64, "INT4_G32", False, torch.bfloat16, "group"),
    "compressed-int8-tensor": _int8_scheme("tensor", 0, torch.float32),
    "compressed-int8-channel": _int8_scheme("channel", None, torch.bfloat16),
    "compressed-int8-packed-channel": _int8_scheme("channel", None, torch.float32, packed=True),
    "compressed-int8-packed": _int8_scheme("group", 128, torch.bfloat16, packed=True),
    "compressed-int8-reordered": _int8_scheme("group", 64, torch.float16, packed=True, actorder="group"),
    "auto-round-gptq": _auto_round_scheme("auto_round:auto_gptq", partial(_auto_round, 4, 128, 1), "INT4_G128"),
    "auto-round-own": _auto_round_scheme("auto_round", partial(_auto_round, 4, 32, 2), "INT4_G32", group_size=32),
    "auto-round-int8": _auto_round_scheme("auto_round:auto_gptq", partial(_auto_round, 8, 128, 1), "Q8_0", bits=8),
    "auto-round-awq": _auto_round_scheme("auto_round:auto_awq", partial(_awq, 128, torch.float16), "INT4_G128"),
    "awq-128": _awq_scheme(128, "INT4_G128"),
    "awq-64-bf16": _awq_scheme(64, "INT4_G32", torch.bfloat16),
    "awq-rows": _awq_scheme(-1, "INT4_G128"),
    "gptq-128": _gptq_scheme(128, "INT4_G128"),
    "gptq-96": _gptq_scheme(96, "INT4_G32"),
    "gptq-rows": _gptq_scheme(-1, "INT4_G128"),
    "gptq-v2": _gptq_scheme(256, "INT4_G128", version=2),
    "gptq-desc-act": _gptq_scheme(32, "INT4_G32", desc_act=True),
}


def under(module, tensors):
    return {f"{module}.{part}": tensor for part, tensor in tensors.items()}


def save(folder, tensors, settings, config=None):
    safetensors.torch.save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    quantization = {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps((config or {}) | quantization))
    return str(folder)


def assert_same_values(ours, theirs):
    """Only the order in which two scales are multiplied may differ."""
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=3e-7, atol=0)
