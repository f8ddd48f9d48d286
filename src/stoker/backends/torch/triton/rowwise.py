# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Norms, gates, rope and embeddings."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.program import Gating
from stoker.backends.torch.kernels import Weights
from stoker.backends.torch.triton.launch import aligned, launch
from stoker.backends.torch.triton.panels import Matrix, read_tile, row_scales
from stoker.backends.torch.triton.sizes import ceil_div, power_of_two

_BLOCK = 1024


@triton.jit
def activate(gates, x, GATING: tl.constexpr):
    if GATING.activation == "sigmoid":
        result = tl.sigmoid(gates) * x
    elif GATING.activation == "silu":
        result = gates * tl.sigmoid(gates) * x
    elif GATING.activation == "gelu_tanh":
        result = gates * tl.sigmoid((gates + 0.044715 * gates * gates * gates) * 1.59576912) * x
    else:
        tl.static_assert(GATING.activation == "clamped_swiglu")
        capped = tl.minimum(gates, GATING.limit)
        result = capped * tl.sigmoid(1.702 * capped) * (tl.minimum(tl.maximum(x, -GATING.limit), GATING.limit) + 1)
    return result


@triton.jit(do_not_specialize=["count"])
def _norm(x, added, scale, weight, epsilon, total, out, count, SIZE: tl.constexpr, RUNS: tl.constexpr):
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    at, mask = run * SIZE + column, (run < count) & (column < SIZE)
    values = tl.load(x + at, mask, other=0).to(tl.float32)
    if added is not None:
        values += tl.load(added + at, mask, other=0).to(tl.float32) * scale
        tl.store(total + at, values, mask)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + at, values * factor * tl.load(weight + column, column < SIZE), mask)


def norm(
    x: Tensor, weight: Tensor, epsilon: float, out: Tensor, addition: tuple[Tensor, float, Tensor] | None = None
) -> Tensor:
    """`addition` is what to add first, its scale, and where to put the sum."""
    added, scale, total = addition or (None, 0.0, None)
    size, width = len(weight), power_of_two(len(weight))
    count, runs = x.numel() // size, max(_BLOCK // width, 1)
    arguments = aligned(x), added, float(scale), weight, float(epsilon), total, out, count
    launch(_norm, (ceil_div(count, runs),), *arguments, size, runs, num_warps=min(max(width // 512, 4), 16))
    return out


@triton.jit
def _gate(gates, x, out, width, SHARED: tl.constexpr, GATING: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = row * width + column, column < width
    own = tl.load(gates + row) if SHARED else tl.load(gates + at, mask, other=0)
    tl.store(out + at, activate(own.to(tl.float32), tl.load(x + at, mask, other=0).to(tl.float32), GATING), mask)


def gate(gates: Tensor, x: Tensor, gating: Gating) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    grid = rows, ceil_div(width, _BLOCK)
    launch(_gate, grid, aligned(gates), aligned(x), out, width, gates.shape[1] == 1, gating, _BLOCK)
    return out


@triton.jit
def _rope(
    x, angles, out, width, HEAD: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column % HEAD
    turned = (inside < 2 * PAIRS) & (column < width)
    if INTERLEAVED:
        pair, first, apart = inside // 2, inside % 2 == 0, 1
    else:
        pair, first, apart = inside % PAIRS, inside < PAIRS, PAIRS
    own = tl.load(x + row * width + column, column < width, other=0).to(tl.float32)
    partner = tl.load(x + row * width + column + tl.where(first, apart, -apart), turned, other=0).to(tl.float32)
    cosine = tl.load(angles + row * 2 * PAIRS + pair, turned, other=1)
    sine = tl.load(angles + row * 2 * PAIRS + PAIRS + pair, turned, other=0)
    tl.store(out + row * width + column, own * cosine + tl.where(first, -partner, partner) * sine, column < width)


def rope(x: Tensor, angles: Tensor, head_size: int, interleaved: bool) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    grid = rows, ceil_div(width, _BLOCK)
    launch(_rope, grid, aligned(x), aligned(angles), out, width, head_size, angles.shape[1] // 2, interleaved, _BLOCK)
    return out


@triton.jit(do_not_specialize=["tokens", "out"])
def _embed(tokens, table, scale, out, L: tl.constexpr, BLOCK: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = tl.load(tokens + row)
    if token >= 0:
        rows = token + tl.arange(0, 1)
        values = read_tile(table, 0, rows, first, L, BLOCK, tl.float32) * (row_scales(table, 0, rows) * scale)[None, :]
        column = first + tl.arange(0, BLOCK)[:, None]
        tl.store(out + row * table.columns + column, values, column < table.columns)


def embed(tokens: Tensor, table: Weights, scale: float, out: Tensor) -> None:
    grid = len(tokens), ceil_div(table.packed.columns, _BLOCK)
    launch(_embed, grid, tokens, Matrix.of(*table), float(scale), out, table.packed.layout, _BLOCK)
