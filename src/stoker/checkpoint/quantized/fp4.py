"""NVFP4 and MXFP4. Their codes are already in the order that the kernels read."""

import numpy as np

from stoker.checkpoint.formats import FLOAT_FORMATS, FORMATS, Format
from stoker.checkpoint.quantized.parts import E8M0_TYPES, Parts, every_row, join_blocks, misshapen, require_whole_blocks
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ModelError

_NVFP4, _MXFP4 = FORMATS["NVFP4_PAIRS"], FORMATS["MXFP4_PAIRS"]


def modelopt_nvfp4(parts: Parts) -> Weight:
    return _nvfp4(parts, "weight", parts.take_tensor_scale("weight_scale_2"))


def stacked_nvfp4(stack: str, parts: Parts) -> Weight:
    """Inkling's experts. Each one's scale is its `amax` over a denominator that they share."""
    codes = parts.take_stack(stack, "U8")
    experts, rows, columns = *codes.shape[:2], 2 * codes.columns
    require_whole_blocks(codes.name, columns, _NVFP4.block_size)
    scales = parts.take(f"{stack}_scale", ["F8_E4M3"], experts, rows, columns // 16)
    largest = parts.take(f"{stack}_amax", FLOAT_FORMATS, experts).floats()
    each = largest / np.float32(parts.take_divisor(f"{stack}_outer_scale_denominator"))
    if not np.isfinite(each).all():
        raise ModelError(f"the tensor {codes.name}_amax has values that are not finite")
    return _joined(codes.name, _NVFP4, (experts, rows, columns), codes, scales, each.repeat(rows))


def compressed_fp4(parts: Parts) -> Weight:
    """As compressed-tensors stores them."""
    if parts.peek("weight_scale").format.name in E8M0_TYPES:
        codes = parts.take_matrix("weight_packed", "U8")
        require_whole_blocks(codes.name, 2 * codes.columns, _MXFP4.block_size)
        scales = parts.take("weight_scale", E8M0_TYPES, codes.rows, codes.columns // 16)
        return _joined(parts.name(), _MXFP4, (codes.rows, 2 * codes.columns), codes, scales)
    return _nvfp4(parts, "weight_packed", 1 / parts.take_divisor("weight_global_scale"))


def stacked_mxfp4(projection: str, parts: Parts) -> Weight:
    """gpt-oss: `[expert, row, block, 16 bytes]` becomes `[expert, row, column]`, under the same name."""
    codes = parts.take(f"{projection}_blocks", ["U8"])
    if len(codes.shape) != 4 or codes.columns != 16:
        raise misshapen(codes, "[experts, rows, blocks, 16]")
    experts, rows, blocks, _ = codes.shape
    scales = parts.take(f"{projection}_scales", E8M0_TYPES, experts, rows, blocks)
    return _joined(codes.name, _MXFP4, (experts, rows, blocks * _MXFP4.block_size), codes, scales)


def _nvfp4(parts: Parts, codes_part: str, tensor_scale: float) -> Weight:
    codes = parts.take_matrix(codes_part, "U8")
    rows, columns = codes.rows, 2 * codes.columns
    require_whole_blocks(codes.name, columns, _NVFP4.block_size)
    scales = parts.take("weight_scale", ["F8_E4M3"], rows, columns // 16)
    return _joined(parts.name(), _NVFP4, (rows, columns), codes, scales, every_row(tensor_scale, rows))


def _joined(
    name: str, format: Format, shape: tuple[int, ...], codes: Weight, scales: Weight, row_scales: Floats | None = None
) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        each = codes.rows // scales.rows
        fields = scales.read(start, stop), codes.read(start * each, stop * each)
        return join_blocks(stop - start, shape[-1] // format.block_size, *fields)

    return Weight(name, format, shape, read, row_scales)
