# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Matrix products that unpack weights as they go: one bound by memory, for a row, and one for tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.launch import launch
from stoker.backends.torch.triton.panels import read_terms, read_tile, row_scales, word_columns
from stoker.backends.torch.triton.product import Groups, Product, finish, members
from stoker.graph.tiles import Tile, ceil_div, row_tile

# Tiles of rows that run side by side, so that both they and the weights stay in the second-level cache.
_BAND = 8


@triton.jit
def _word_sums(x, matrix, slot, outputs, first, L: tl.constexpr, COLUMNS: tl.constexpr):
    """[word, output]. Nothing is summed across threads until the last column."""
    WORD: tl.constexpr = word_columns(L)
    values, scale, offset = read_terms(matrix, slot, outputs, first, L, COLUMNS, tl.float32)
    inputs = x.reshape(COLUMNS // WORD, WORD, 1).to(tl.float32)
    sums = tl.sum(values * inputs, 1, keep_dims=True) * scale
    if L.offsets:
        sums += tl.sum(inputs, 1, keep_dims=True) * offset
    return sums


@triton.jit(do_not_specialize=["share"])
def _by_row(
    x,
    matrix,
    up,
    slots,
    share,
    input_scales,
    out,
    L: tl.constexpr,
    UP_L: tl.constexpr,
    GATING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    use = tl.program_id(0)
    slot = 0
    if slots is not None:
        slot = tl.load(slots + use).to(tl.int64)
        if slot < 0:
            return
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = x + (use // share).to(tl.int64) * matrix.columns
    sums = tl.zeros((COLUMNS // word_columns(L), 1, OUTPUTS), tl.float32)
    ups = tl.zeros((COLUMNS // word_columns(L if up is None else UP_L), 1, OUTPUTS), tl.float32)
    for first in range(0, matrix.columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inputs = tl.load(row + column, column < matrix.columns, other=0)
        sums += _word_sums(inputs, matrix, slot, outputs, first, L, COLUMNS)
        if up is not None:
            ups += _word_sums(inputs, up, slot, outputs, first, UP_L, COLUMNS)
    result, up_result = tl.sum(sums, 0) * row_scales(matrix, slot, outputs)[None, :], tl.sum(ups, 0)
    if up is not None:
        up_result *= row_scales(up, slot, outputs)[None, :]
    uses = use + tl.arange(0, 1)
    result = finish(result, up_result, matrix, up, slot, outputs, input_scales, uses, uses >= 0, True, GATING)
    tl.store(out + use.to(tl.int64) * matrix.rows + outputs[None, :], result, outputs[None, :] < matrix.rows)


def multiply_by_row(product: Product, out: Tensor, slots: Tensor | None = None) -> None:
    packed = product.weights.packed
    integer = all(each.packed.layout.element == "integer" for each in (product.weights, product.up) if each)
    tile = row_tile(packed.rows, packed.columns, integer, routed=slots is not None)
    grid = len(out), ceil_div(packed.rows, tile.outputs)
    arguments = product.x, *product.matrices, slots, product.share, product.input_scales, out
    sizes = {"OUTPUTS": tile.outputs, "COLUMNS": tile.columns, "num_warps": tile.warps}
    launch(_by_row, grid, *arguments, **product.constants, **sizes)


@triton.jit(do_not_specialize=["share", "total", "tiles", "splits"])
def _by_tile(
    x,
    matrix,
    up,
    groups,
    share,
    input_scales,
    out,
    total,
    tiles,
    splits,
    L: tl.constexpr,
    UP_L: tl.constexpr,
    GATING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`out` is [use, split, output]."""
    split = tl.program_id(0) % splits
    tile = tl.program_id(2) * (tl.num_programs(0) // splits) + tl.program_id(0) // splits
    if tile >= tiles:
        return
    if groups is None:
        slot, uses = 0, tile * ROWS + tl.arange(0, ROWS)
        present = uses < total
    else:
        start = tl.load(groups.starts + tile)
        if start < 0:
            return
        slot, uses, present = members(groups, start, total, 0, ROWS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = x + (uses.to(tl.int32) // share).to(tl.int64)[:, None] * matrix.columns
    TYPE: tl.constexpr = x.dtype.element_ty
    sums, ups = tl.zeros((ROWS, OUTPUTS), tl.float32), tl.zeros((ROWS, OUTPUTS), tl.float32)
    passes = tl.cdiv(matrix.columns, COLUMNS)
    for index in range(passes * split // splits, passes * (split + 1) // splits):
        first = index * COLUMNS
        column = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(rows + column, present[:, None] & (column < matrix.columns), other=0)
        sums = tl.dot(inputs, read_tile(matrix, slot, outputs, first, L, COLUMNS, TYPE), sums)
        if up is not None:
            ups = tl.dot(inputs, read_tile(up, slot, outputs, first, UP_L, COLUMNS, TYPE), ups)
    sums *= row_scales(matrix, slot, outputs)[None, :]
    if up is not None:
        ups *= row_scales(up, slot, outputs)[None, :]
    result = finish(sums, ups, matrix, up, slot, outputs, input_scales, uses, present, split == 0, GATING)
    at = (uses.to(tl.int64)[:, None] * splits + split) * matrix.rows + outputs[None, :]
    tl.store(out + at, result, present[:, None] & (outputs[None, :] < matrix.rows))


def multiply_by_tile(product: Product, out: Tensor, tile: Tile, groups: Groups | None = None) -> None:
    uses, outputs = out.shape
    parts = out.new_empty((uses * tile.splits, outputs), dtype=torch.float32) if tile.splits > 1 else out
    tiles = ceil_div(uses, tile.rows) if groups is None else len(groups.starts)
    grid = min(tiles, _BAND) * tile.splits, ceil_div(outputs, tile.outputs), ceil_div(tiles, _BAND)
    arguments = product.x, *product.matrices, groups, product.share, product.input_scales, parts, uses, tiles
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs, "COLUMNS": tile.columns, "num_warps": tile.warps}
    launch(_by_tile, grid, *arguments, tile.splits, **product.constants, **sizes)
    if tile.splits > 1:
        add_parts(parts, out, tile.splits)


@triton.jit(do_not_specialize=["count"])
def _add_parts(parts, slots, shares, out, count, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in range(count):
        use = row * count + index
        present = True
        if slots is not None:
            present = tl.load(slots + use) >= 0
        part = tl.load(parts + use * width + column, column < tl.where(present, width, 0), other=0)
        if shares is not None:
            part *= tl.load(shares + use, present, other=0)
        total += part
    tl.store(out + row * width + column, total, column < width)


def add_parts(
    parts: Tensor, out: Tensor, count: int, slots: Tensor | None = None, shares: Tensor | None = None
) -> None:
    """Adds each row's `count` parts in order, so that a result is the same every time."""
    rows, width = out.shape
    launch(_add_parts, (rows, ceil_div(width, 512)), parts, slots, shares, out, count, width, 512)
