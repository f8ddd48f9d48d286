# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention. One kernel serves prefill and decode, on a grid that does not depend on the contexts' lengths.

A program takes a tile of one run's queries for one KV head, over one span of the keys that they see. Where there are
several spans, a second kernel folds their results. Long runs go to FlashAttention instead, where it can take them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch import flash
from stoker.backends.torch.kernels import DeviceBatch, Pages
from stoker.backends.torch.triton.launch import Rows, launch, read_rows, read_run
from stoker.graph.limits import LONG_RUN
from stoker.graph.program import Reach
from stoker.graph.tiles import LEAST_SPAN, MOST_SPANS, Card, ceil_div, query_tile, span_count, suits_flash

_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(float("-inf"))
_LEAST_SPAN = tl.constexpr(LEAST_SPAN)
_BLOCK = 1024
_FOLDED = 32


@triton.jit
def _cached(cache, page, head, position, dimension):
    memory, page_stride, head_stride, token_stride = cache
    return memory + (page.to(tl.int64) * page_stride + (head * head_stride + position * token_stride)) + dimension


@triton.jit(do_not_specialize=["owners", "positions", "tables", "run_stride", "page_stride"])
def _store(
    out,
    k,
    v,
    keys,
    values,
    owners,
    positions,
    tables,
    run_stride,
    page_stride,
    KV_WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Also clears the results of padding rows, which no other kernel visits."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    run = tl.load(owners + row)
    if run < 0:
        for part in range(EACH):
            tl.store(out + (row * EACH + part) * KV_WIDTH + column, 0.0, column < KV_WIDTH)
    else:
        position = tl.load(positions + row)
        page = tl.load(tables + run * run_stride + position // PAGE * page_stride)
        mask = column < tl.where(page >= 0, KV_WIDTH, 0)
        key, value = read_rows(k, row, column, mask), read_rows(v, row, column, mask)
        tl.store(_cached(keys, page, column // HEAD, position % PAGE, column % HEAD), key, mask)
        tl.store(_cached(values, page, column // HEAD, position % PAGE, column % HEAD), value, mask)


@triton.jit
def _first_key(position, window, chunked):
    start = tl.where(chunked != 0, position - position % tl.maximum(window, 1), position - window + 1)
    return tl.where(window > 0, tl.maximum(start, 0), 0)


@triton.jit
def _find_tile(owners, runs, run_count, EACH: tl.constexpr, ROWS: tl.constexpr):
    """A run, or -1, and the first of its queries to take.

    The first programs take each run's first tile. The others stand at even intervals along the batch's queries, and
    take the next tile to start in the run that they find themselves in.
    """
    run, first = tl.program_id(0), 0
    if run >= run_count:
        standing = (run - run_count + 1) * ROWS
        run = tl.load(owners + standing // EACH)
        row, _, _, _, _ = read_run(runs, tl.maximum(run, 0))
        first = tl.cdiv(standing - row * EACH, ROWS) * ROWS
        run = tl.where(first > 0, run, -1)
    return run, first


@triton.jit(
    do_not_specialize=[
        "owners",
        "runs",
        "run_count",
        "tables",
        "run_stride",
        "page_stride",
        "window",
        "chunked",
        "long",
    ]
)
def _attend(
    out,
    q,
    keys,
    values,
    sinks,
    partials,
    log_sums,
    owners,
    runs,
    run_count,
    tables,
    run_stride,
    page_stride,
    scale,
    window,
    chunked,
    long,
    EACH: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    run, first_query = _find_tile(owners, runs, run_count, EACH, ROWS)
    if run < 0:
        return
    row, tokens, position, _, causal = read_run(runs, run)
    if (first_query >= tokens * EACH) | (tokens >= long):
        return
    kv_head, span, spans = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    query = first_query + tl.arange(0, ROWS)
    present = query < tokens * EACH
    token, head = tl.minimum(query // EACH, tokens - 1), kv_head * EACH + query % EACH
    index = (row + token).to(tl.int64) * (tl.num_programs(1) * EACH) + head
    firsts = _first_key(position + token, window, chunked)
    ends = position + tl.where(causal != 0, token + 1, tokens)
    first, end = tl.min(firsts), tl.max(ends)
    length = tl.maximum(tl.cdiv(end - first // KEYS * KEYS, spans * KEYS) * KEYS, _LEAST_SPAN)
    start = first // KEYS * KEYS + span * length
    if start >= end:
        tl.store(log_sums + index * spans + span, _NOTHING, present)
        return

    dimension = tl.arange(0, WIDTH)[None, :]
    mask = present[:, None] & (dimension < HEAD)
    TYPE: tl.constexpr = keys[0].dtype.element_ty
    queries = read_rows(q, (row + token)[:, None], head[:, None] * HEAD + dimension, mask).to(TYPE)
    # Logits are in units of log 2. The largest starts finite, as a query may see nothing in a pass.
    largest, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        largest = tl.where(span == 0, tl.load(sinks + head) * _LOG2_E, largest)
        total = tl.where(span == 0, 1.0, total)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first_key in range(start, tl.minimum(start + length, end), KEYS):
        key = first_key + tl.arange(0, KEYS)
        # Other places may hold anything, NaN included.
        written = (key >= first) & (key < end)
        page = tl.load(tables + run * run_stride + key // PAGE * page_stride, written, other=-1)[:, None]
        readable = (page >= 0) & (dimension < HEAD)
        k = tl.load(_cached(keys, page, kv_head, (key % PAGE)[:, None], dimension), readable, other=0)
        v = tl.load(_cached(values, page, kv_head, (key % PAGE)[:, None], dimension), readable, other=0)
        logits = tl.dot(queries, k.T, input_precision="ieee") * (scale * _LOG2_E)
        logits = tl.where((key[None, :] >= firsts[:, None]) & (key[None, :] < ends[:, None]), logits, _NOTHING)
        larger = tl.maximum(largest, tl.max(logits, 1))
        weights, kept = tl.exp2(logits - larger[:, None]), tl.exp2(largest - larger)
        sums = tl.dot(weights.to(TYPE), v, sums * kept[:, None], input_precision="ieee")
        largest, total = larger, total * kept + tl.sum(weights, 1)

    divisor = tl.where(total == 0, 1.0, total)
    sums *= (1 / divisor)[:, None]
    if spans == 1:
        tl.store(out + index[:, None] * HEAD + dimension, sums, mask)
    else:
        tl.store(partials + (index * spans + span)[:, None] * HEAD + dimension, sums, mask)
        tl.store(log_sums + index * spans + span, tl.where(total == 0, _NOTHING, largest + tl.log2(divisor)), present)


@triton.jit(do_not_specialize=["owners", "spans"])
def _fold(out, partials, log_sums, owners, spans, HEAD: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(owners + row) < 0:
        return
    index = row * tl.num_programs(1) + tl.program_id(1)
    logs = tl.load(log_sums + index * spans + tl.arange(0, MOST), tl.arange(0, MOST) < spans, other=_NOTHING)
    largest = tl.max(logs)
    dimension = tl.arange(0, triton.next_power_of_2(HEAD))[None, :]
    sums = tl.zeros((BLOCK, dimension.shape[1]), tl.float32)
    for first in range(0, spans, BLOCK):
        span = first + tl.arange(0, BLOCK)[:, None]
        own = tl.load(log_sums + index * spans + span, span < spans, other=_NOTHING)
        mask = (own != _NOTHING) & (dimension < HEAD)
        sums += tl.load(partials + (index * spans + span) * HEAD + dimension, mask, other=0) * tl.exp2(own - largest)
    result = tl.sum(sums, 0, keep_dims=True) / tl.sum(tl.exp2(logs - largest))
    tl.store(out + index * HEAD + dimension, result, dimension < HEAD)


def attention(
    batch: DeviceBatch,
    inputs: tuple[Tensor, Tensor, Tensor],
    pages: Pages,
    scale: float,
    reach: Reach,
    sinks: Tensor | None,
    card: Card,
) -> Tensor:
    q, k, v = inputs
    _, kv_heads, page, size = pages.keys.shape
    rows, heads, run_count = len(q), q.shape[1] // size, len(batch.runs)
    each, out = heads // kv_heads, q.new_empty(q.shape)
    cache = [(part, *part.stride()[:3]) for part in (pages.keys, pages.values)]
    table = batch.tables[pages.group]
    arguments = out, Rows.of(k), Rows.of(v), *cache, batch.owners, batch.positions, table, *table.stride()
    launch(_store, (rows, ceil_div(k.shape[1], _BLOCK)), *arguments, k.shape[1], each, size, page, _BLOCK)

    card = card if pages.keys.element_size() == 2 else Card()
    flashes = batch.most_tokens >= LONG_RUN and suits_flash(size, reach, sinks is not None, card)
    long = [(index, run) for index, run in enumerate(batch.host_runs) if run.tokens >= LONG_RUN] if flashes else []
    if len(long) < run_count:
        most = max(run.tokens for run in batch.host_runs if run.tokens < LONG_RUN) if long else batch.most_tokens
        tile = query_tile(most, each, size, card)
        later_tiles = (rows * each - 1) // tile.rows if most * each > tile.rows else 0
        # A mixed step in a graph has many more runs than are in use.
        tiles = ceil_div(rows * each, tile.rows) if later_tiles or long else run_count
        spans = span_count(tiles * kv_heads, reach.window + most if reach.window else table.shape[1] * page)
        count = rows * heads * spans if spans > 1 else 1
        partials, log_sums = (q.new_empty((count, width), dtype=torch.float32) for width in (size, 1))
        operands = out, Rows.of(q), *cache, sinks, partials, log_sums, batch.owners, batch.runs.contiguous(), run_count
        settings = table, *table.stride(), float(scale), reach.window, int(reach.chunked), most + 1
        shape, grid = (each, size, page, *tile[:3]), (run_count + later_tiles, kv_heads, spans)
        launch(_attend, grid, *operands, *settings, *shape, num_warps=tile.warps, num_stages=tile.stages)
        if spans > 1:
            launch(_fold, (rows, heads), out, partials, log_sums, batch.owners, spans, size, MOST_SPANS, _FOLDED)
    for index, run in long:
        flash.attend(out, inputs, run, table[index], pages, scale)
    return out
