"""E4M3 weights, with a scale for the tensor, for each row or for each block."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.checkpoint.formats import FLOAT_FORMATS, FORMATS
from stoker.checkpoint.quantized.parts import E8M0_TYPES, Parts, every_row, join_blocks, misshapen, require_whole_blocks
from stoker.checkpoint.weight import Bytes, Floats, Weight

_BLOCKED = FORMATS["F8_E4M3_B128"]
_SCALE_TYPES = (*FLOAT_FORMATS, *E8M0_TYPES)
_MX_BLOCK = 32


def fp8(blocks: Sequence[tuple[int, int]], parts: Parts) -> Weight:
    """`blocks` are the block shapes that the config declares."""
    if len(parts.peek("weight").shape) == 3:  # Granite's experts
        stack = parts.take_stack("weight", "F8_E4M3")
        return replace(
            stack, row_scales=parts.take("weight_scale", FLOAT_FORMATS, *stack.shape[:2], 1).floats().ravel()
        )
    codes = parts.take_matrix("weight", "F8_E4M3")
    # Despite its name, weight_scale_inv multiplies.
    scales = parts.take("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale", _SCALE_TYPES)
    if math.prod(scales.shape) == 1:
        return replace(codes, row_scales=every_row(_values(scales).item(), codes.rows))
    if scales.shape in ((codes.rows,), (codes.rows, 1)):
        return replace(codes, row_scales=_values(scales).ravel())
    grids = [(-(-codes.rows // height), -(-codes.columns // width)) for height, width in blocks]
    for block, (down, across) in zip(blocks, grids, strict=True):
        if scales.shape in ((down, across), (down, 1, across, 1)):
            return _blocked(codes, scales, *block)
    raise misshapen(scales, " or ".join(str(list(shape)) for shape in [(1,), (codes.rows, 1), *grids]))


def modelopt_fp8(parts: Parts) -> Weight:
    """Of its layouts, only MXFP8 has scales that are exponents."""
    if "weight_scale" in parts and parts.peek("weight_scale").format.name in E8M0_TYPES:
        return mxfp8("weight", parts)
    return fp8([(128, 128)], parts)


def mxfp8(part: str, parts: Parts) -> Weight:
    """The kernels have no such format. BF16 holds a code times a power of two exactly, in twice the memory."""
    codes = parts.take(part, ["F8_E4M3"])
    require_whole_blocks(codes.name, codes.columns, _MX_BLOCK)
    scales = parts.take(f"{part}_scale", E8M0_TYPES, *codes.shape[:-1], codes.columns // _MX_BLOCK)

    def read(start: int, stop: int) -> Bytes:
        values = codes.float_rows(start, stop).reshape(stop - start, -1, _MX_BLOCK)
        values *= _values(scales.slice_rows(start, stop - start))[..., None]
        return (values.view(np.uint32) >> 16).astype(np.uint16).reshape(stop - start, -1).view(np.uint8)

    return Weight(codes.name, FORMATS["BF16"], codes.shape, read)


def _blocked(codes: Weight, scales: Weight, height: int, width: int) -> Weight:
    require_whole_blocks(codes.name, codes.columns, _BLOCKED.block_size)

    def read(start: int, stop: int) -> Bytes:
        first, last = start // height, (stop - 1) // height + 1
        each = scales.rows // scales.shape[0]
        grid = _values(scales.slice_rows(first * each, (last - first) * each)).reshape(last - first, -1)
        across = np.arange(0, codes.columns, _BLOCKED.block_size) // width
        spread = grid[:, across][np.arange(start, stop) // height - first]
        return join_blocks(stop - start, len(across), spread, codes.read(start, stop))

    return Weight(codes.name, _BLOCKED, codes.shape, read)


def _values(scales: Weight) -> Floats:
    if scales.format.name in FLOAT_FORMATS:
        return scales.floats()
    return np.ldexp(np.float32(1), scales.read(0, scales.rows).astype(np.int32) - 127, dtype=np.float32)
