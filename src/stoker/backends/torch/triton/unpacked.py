# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Matrix products of many rows where `tl.dot` has no tensor cores: bounded runs of panels are unpacked for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Weights
from stoker.backends.torch.triton.launch import launch
from stoker.backends.torch.triton.panels import Matrix, read_tile, row_scales
from stoker.backends.torch.triton.product import Groups, Product, finish, members
from stoker.graph.tiles import ceil_div, unpacked_run

_ROWS, _COLUMNS = 16, 256


@triton.jit(do_not_specialize=["first_group", "first_panel", "height"])
def _unpack(out, matrix, groups, first_group, first_panel, height, L: tl.constexpr, COLUMNS: tl.constexpr):
    """`out` is [group, output, column]. That of a group that is not needed is left as it is, and nothing reads it."""
    panel, first, index = tl.program_id(0), tl.program_id(1) * COLUMNS, tl.program_id(2)
    slot = 0
    if groups is not None:
        start = tl.load(groups.starts + first_group + index)
        if start < 0:
            return
        slot = tl.load(groups.slots + start).to(tl.int64)
    outputs = (first_panel + panel) * 16 + tl.arange(0, 16)
    weights = (
        read_tile(matrix, slot, outputs, first, L, COLUMNS, tl.float32) * row_scales(matrix, slot, outputs)[None, :]
    )
    row, column = panel * 16 + tl.arange(0, 16)[None, :], first + tl.arange(0, COLUMNS)[:, None]
    at = (index.to(tl.int64) * height + row) * matrix.columns + column
    tl.store(out + at, weights, (row < height) & (column < matrix.columns))


@triton.jit(do_not_specialize=["first_group", "first_output", "size", "width", "total"])
def _scatter(
    out,
    sums,
    ups,
    matrix,
    up,
    groups,
    input_scales,
    first_group,
    first_output,
    size,
    width,
    total,
    GATING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """`sums` and `ups` are [group, size, width]."""
    first, index = tl.program_id(0) * ROWS, tl.program_id(2)
    if groups is None:
        slot, uses = 0, first + tl.arange(0, ROWS)
        present = uses < total
    else:
        start = tl.load(groups.starts + first_group + index)
        if start < 0:
            return
        slot, uses, present = members(groups, start, total, first, ROWS)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    at = (index.to(tl.int64) * size + first + tl.arange(0, ROWS)[:, None]) * width + column[None, :]
    mask = present[:, None] & (column[None, :] < width)
    values, up_values = tl.load(sums + at, mask, other=0), tl.zeros((ROWS, OUTPUTS), tl.float32)
    if up is not None:
        up_values = tl.load(ups + at, mask, other=0)
    outputs = first_output + column
    result = finish(values, up_values, matrix, up, slot, outputs, input_scales, uses, present, True, GATING)
    tl.store(out + uses.to(tl.int64)[:, None] * matrix.rows + outputs[None, :], result, mask)


def _sums(x: Tensor, weights: Weights, groups: Groups | None, first_group: int, first: int, height: int) -> Tensor:
    count, _, columns = x.shape
    plain = x.new_empty((count, height, columns))
    grid = ceil_div(height, 16), ceil_div(columns, _COLUMNS), count
    arguments = plain, Matrix.of(*weights), groups, first_group, first // 16, height
    launch(_unpack, grid, *arguments, weights.packed.layout, _COLUMNS)
    if x.dtype == torch.float32 or x.is_cpu:
        return torch.bmm(x.float(), plain.float().mT)
    return torch.bmm(x, plain.mT, out_dtype=torch.float32)


def _inputs(product: Product, groups: Groups | None, first: int, count: int, size: int) -> Tensor:
    """[group, size, column]. A short group is filled with other rows, whose results are dropped."""
    if groups is None:
        return product.x[None]
    places = groups.starts[first : first + count, None] + torch.arange(size, device=product.x.device)
    return product.x[groups.uses[places.clamp_(0, len(groups.uses) - 1)] // product.share]


def multiply_unpacked(product: Product, out: Tensor, groups: Groups | None = None, size: int = 0) -> None:
    """Groups have up to `size` uses, a multiple of 16."""
    uses, outputs = out.shape
    total, size = (1, uses) if groups is None else (len(groups.starts), size)
    count, run = unpacked_run(total, size, outputs, product.x.shape[1])
    for first_group in range(0, total, count):
        x = _inputs(product, groups, first_group, count, size)
        for first in range(0, outputs, run):
            width = min(run, outputs - first)
            sums = [
                each and _sums(x, each, groups, first_group, first, width) for each in (product.weights, product.up)
            ]
            grid = ceil_div(size, _ROWS), ceil_div(width, 128), len(x)
            operands = out, *sums, *product.matrices, groups, product.input_scales
            launch(_scatter, grid, *operands, first_group, first, size, width, uses, product.gating, _ROWS, 128)
            del sums, operands
        del x
