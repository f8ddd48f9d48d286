# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Norms, gates, rope and embeddings."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Dense, Norm, Weights
from stoker.backends.torch.triton.launch import Rows, aligned, launch, read_rows
from stoker.backends.torch.triton.panels import Matrix, read_tile, row_scales
from stoker.graph.program import Gating
from stoker.graph.tiles import ceil_div, power_of_two

_BLOCK = 1024


@triton.jit
def _soft_cap(x, limit):
    return (2 * tl.sigmoid(x * (2 / limit)) - 1) * limit


@triton.jit
def activate(gates, x, GATING: tl.constexpr):
    if GATING.activation == "sigmoid":
        result = tl.sigmoid(gates) * x
    elif GATING.activation == "silu":
        result = gates * tl.sigmoid(gates) * x
    elif GATING.activation == "gelu":
        result = 0.5 * gates * (1 + tl.erf(gates * 0.70710678)) * x
    elif GATING.activation == "gelu_tanh":
        result = gates * tl.sigmoid((gates + 0.044715 * gates * gates * gates) * 1.59576912) * x
    elif GATING.activation == "identity":
        result = gates * x
    elif GATING.activation == "relu":
        result = tl.maximum(gates, 0.0) * x
    elif GATING.activation == "tanh":
        result = _soft_cap(gates, GATING.limit) * x
    elif GATING.activation == "capped_swiglu":
        result = _soft_cap(gates, GATING.limit) * tl.sigmoid(gates) * _soft_cap(x, GATING.up_limit)
    else:
        tl.static_assert(GATING.activation == "clamped_swiglu")
        capped = tl.minimum(gates, GATING.limit)
        result = capped * tl.sigmoid(1.702 * capped) * (tl.minimum(tl.maximum(x, -GATING.limit), GATING.limit) + 1)
    return result


@triton.jit
def _find_runs(count, SIZE: tl.constexpr, EACH: tl.constexpr, RUNS: tl.constexpr):
    """A program's runs of SIZE values, of which a row has EACH: their rows, their starts, columns and a mask."""
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return (run // EACH).to(tl.int64), run % EACH * SIZE, column, (run < count) & (column < SIZE)


@triton.jit
def inverse_rms(values, epsilon, SIZE: tl.constexpr):
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)


@triton.jit(do_not_specialize=["count"])
def _norm(
    out,
    x,
    weight,
    epsilon,
    addition,
    gates,
    count,
    SIZE: tl.constexpr,
    EACH: tl.constexpr,
    RUNS: tl.constexpr,
    GATING: tl.constexpr,
):
    row, start, column, mask = _find_runs(count, SIZE, EACH, RUNS)
    at = row * (EACH * SIZE) + start + column
    values = read_rows(x, row, start + column, mask)
    weights = tl.load(weight + column, column < SIZE, other=0)
    if addition is not None:
        added, scale, total = addition
        values += read_rows(added, row, start + column, mask) * scale
        tl.store(total + at, values, mask)
    if gates is not None:
        weights = activate(read_rows(gates, row, start + column, mask), weights, GATING)
    tl.store(out + at, values * inverse_rms(values, epsilon, SIZE) * weights, mask)


def _cut(x: Tensor, size: int) -> tuple[tuple[int], tuple[int, int, int, int]]:
    """A grid, and the arguments of `_find_runs`."""
    count, runs = x.numel() // size, max(_BLOCK // power_of_two(size), 1)
    return (ceil_div(count, runs),), (count, size, x.shape[1] // size, runs)


def norm(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    out: Tensor,
    addition: tuple[Tensor, float, Tensor] | None = None,
    gates: tuple[Tensor, Gating] | None = None,
) -> Tensor:
    """`addition` is what to add first, its scale, and where to put the sum. `gates` multiply the result."""
    grid, runs = _cut(x, len(weight))
    added = addition and (Rows.of(addition[0]), float(addition[1]), addition[2])
    arguments = out, Rows.of(x), weight, float(epsilon), added, gates and Rows.of(gates[0]), *runs, gates and gates[1]
    launch(_norm, grid, *arguments, num_warps=min(max(power_of_two(len(weight)) // 512, 4), 16))
    return out


@triton.jit
def _gate(out, gates, x, width, SHARED: tl.constexpr, GATING: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < width
    own = read_rows(gates, row, 0 * column if SHARED else column, mask)
    tl.store(out + row * width + column, activate(own, read_rows(x, row, column, mask), GATING), mask)


def gate(gates: Tensor, x: Tensor, gating: Gating) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    grid = rows, ceil_div(width, _BLOCK)
    launch(_gate, grid, out, Rows.of(gates), Rows.of(x), width, gates.shape[1] == 1, gating, _BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _rope(
    out,
    x,
    angles,
    weight,
    epsilon,
    count,
    HEAD: tl.constexpr,
    EACH: tl.constexpr,
    RUNS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    row, start, column, mask = _find_runs(count, HEAD, EACH, RUNS)
    turned = mask & (column < 2 * PAIRS)
    if INTERLEAVED:
        pair, first, other = column // 2, column % 2 == 0, column ^ 1
    else:
        pair, first, other = column % PAIRS, column < PAIRS, (column + PAIRS) % (2 * PAIRS)
    own, partner = read_rows(x, row, start + column, mask), read_rows(x, row, start + other, turned)
    cosine = tl.load(angles + row * 2 * PAIRS + pair, turned, other=1)
    sine = tl.load(angles + row * 2 * PAIRS + PAIRS + pair, turned, other=0)
    if weight is not None:
        factor = inverse_rms(own, epsilon, HEAD)
        own *= factor * tl.load(weight + column, column < HEAD, other=0)
        partner *= factor * tl.load(weight + other, column < 2 * PAIRS, other=0)
    tl.store(out + row * (EACH * HEAD) + start + column, own * cosine + tl.where(first, -partner, partner) * sine, mask)


def rope(x: Tensor, angles: Tensor, head_size: int, interleaved: bool, norm: Norm | None = None) -> Tensor:
    out, (grid, runs), (weight, epsilon) = x.new_empty(x.shape), _cut(x, head_size), norm or (None, 0)
    arguments = out, Rows.of(x), aligned(angles), weight, float(epsilon), *runs
    launch(_rope, grid, *arguments, angles.shape[1] // 2, interleaved)
    return out


@triton.jit(do_not_specialize=["tokens", "out"])
def _embed(tokens, table, scale, out, width, L: tl.constexpr, BLOCK: tl.constexpr):
    """A table with no layout is dense."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = tl.load(tokens + row)
    if token >= 0:
        rows, column = token + tl.arange(0, 1), first + tl.arange(0, BLOCK)[:, None]
        if L is None:
            values = read_rows(table, token.to(tl.int64), column, column < width)
        else:
            values = read_tile(table, 0, rows, first, L, BLOCK, tl.float32) * row_scales(table, 0, rows)[None, :]
        tl.store(out + row * width + column, values * scale, column < width)


def embed(tokens: Tensor, table: Weights | Dense, scale: float, out: Tensor) -> None:
    source, layout = (Rows.of(table.matrix), None) if isinstance(table, Dense) else (Matrix.of(*table), table[0].layout)
    width = out.shape[1]
    launch(_embed, (len(tokens), ceil_div(width, _BLOCK)), tokens, source, float(scale), out, width, layout, _BLOCK)
