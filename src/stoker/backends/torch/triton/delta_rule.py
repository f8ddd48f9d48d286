# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The gated delta rule: a token at a time for short runs, and in blocks on tensor cores for prompts.
The selective scan, which is the same but for recalling nothing, always goes a token at a time.

Within a block, each token's change to the state is linear in the earlier tokens' changes. One kernel solves for that
in all blocks at once, and another then carries the state through them.

fla-core's kernel would not do: it cannot save a state in mid-run for the prefix cache, and it tunes itself at run time.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import DeviceBatch
from stoker.backends.torch.triton.launch import Rows, launch, read_rows, read_run, read_stored
from stoker.graph import tiles
from stoker.graph.limits import DELTA_TOKENS, SHORT_RUN
from stoker.graph.tiles import ceil_div, power_of_two

_BLOCK = tl.constexpr(DELTA_TOKENS)
_DOUBLINGS = tl.constexpr(DELTA_TOKENS.bit_length() - 1)
_SHORT_RUN = tl.constexpr(SHORT_RUN)


@triton.jit
def _softplus(x):
    # log(1 + u) loses a small u to rounding, where the series does not.
    u = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(u < 0.03, u * (1 - u * (1 / 2 - u * (1 / 3 - u / 4))), tl.log(1 + u))


@triton.jit
def _read_token(inputs, snapshots, row, present, head, key_start, keys, columns, KEY, VALUE):
    q, k, v, a, b = inputs
    return (
        read_stored(q, row, key_start + keys, keys < tl.where(present, KEY, 0)),
        read_stored(k, row, key_start + keys, keys < tl.where(present, KEY, 0)),
        read_stored(v, row, head * VALUE + columns, columns < tl.where(present, VALUE, 0)),
        read_stored(a, row, head, present),
        read_stored(b, row, head, present),
        tl.load(snapshots + row, present, other=-1),
    )


@triton.jit
def _state_tile(KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr):
    """A program's keys and columns of one head's state, their places in a slot, and a mask."""
    keys, columns = tl.arange(0, triton.next_power_of_2(KEY)), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    at = (tl.program_id(1) * KEY + keys[:, None]) * VALUE + columns[None, :]
    return keys, columns, at, (keys[:, None] < KEY) & (columns[None, :] < VALUE)


@triton.jit(do_not_specialize=["snapshots", "runs", "longest"])
def _by_token(
    out,
    inputs,
    rates,
    biases,
    states,
    snapshots,
    runs,
    longest,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    RECALLS: tl.constexpr,
):
    """A few columns of one head's state stay in registers for a whole run. Each token is fetched a token ahead."""
    head = tl.program_id(1)
    first, tokens, position, slot, _ = read_run(runs, tl.program_id(2))
    keys, columns, at, mask = _state_tile(KEY, VALUE, COLUMNS)
    if (tokens == 0) & (longest == 1):  # in a decoding step, a padding run has a padding row
        tl.store(out + (tl.program_id(2) * HEADS + head) * VALUE + columns, 0.0, columns < VALUE)
    if (tokens == 0) | (tokens > longest):
        return
    own = states.memory + slot * states.stride + at
    state = tl.load(own, mask & (keys[:, None] < tl.where(position > 0, KEY, 0)), other=0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    row, key_start = first.to(tl.int64), head // (HEADS // KEY_HEADS) * KEY
    ahead = _read_token(inputs, snapshots, row, tokens > 0, head, key_start, keys, columns, KEY, VALUE)
    for token in range(tokens):
        q, k, v, a, b, snapshot = ahead
        ahead = _read_token(inputs, snapshots, row + 1, token + 1 < tokens, head, key_start, keys, columns, KEY, VALUE)
        key = k.to(tl.float32)[:, None]
        time = _softplus(a.to(tl.float32) + bias)
        state *= tl.exp(rate * time)
        if RECALLS:
            state += key * ((v.to(tl.float32) - tl.sum(state * key, 0)) * tl.sigmoid(b.to(tl.float32)))[None, :]
        else:
            state += key * (v.to(tl.float32) * time)[None, :]
        result = tl.sum(state * q.to(tl.float32)[:, None], 0)
        tl.store(out + (row * HEADS + head) * VALUE + columns, result, columns < VALUE)
        if snapshot >= 0:
            tl.store(states.memory + snapshot.to(tl.int64) * states.stride + at, state, mask)
        row += 1
    tl.store(own, state, mask)


@triton.jit
def _inverse(lower, i, j):
    """Of the identity plus `lower`, which is strictly lower triangular: of its 2×2 diagonal blocks, then of 4×4..."""
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i >> 1 == j >> 1, lower, 0.0)
    lower = lower.to(tl.float16)
    for level in range(1, _DOUBLINGS):  # unrolled, its masks would spill registers
        corner, known = tl.where(i >> level == (j >> level ^ 1), lower, 0.0), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(known, corner).to(tl.float16), known)
    return inverse


@triton.jit(do_not_specialize=["blocks", "stops"])
def _solve_blocks(
    solved,
    decays,
    inputs,
    rates,
    biases,
    blocks,
    stops,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
):
    """A row of `solved` has the weights of its block's errors in its change, then of the changes in its result.

    `decays` are logarithms, from the block's start.
    """
    q, k, _, a, b = inputs
    head = tl.program_id(1)
    token = tl.arange(0, _BLOCK)
    i, j, key_start = token[:, None], token[None, :], head // (HEADS // KEY_HEADS) * KEY
    for index in tl.range(tl.program_id(0), tl.load(blocks), tl.num_programs(0), disable_licm=True):
        first = tl.load(blocks + 1 + index)
        row = first + token
        present = row < tl.load(stops + first)
        by_query, by_key = tl.zeros((_BLOCK, _BLOCK), tl.float32), tl.zeros((_BLOCK, _BLOCK), tl.float32)
        for first_key in range(0, KEY, 64):  # whole heads would spill registers
            keys = first_key + tl.arange(0, 64)[None, :]
            queries = read_stored(q, row[:, None], key_start + keys, present[:, None] & (keys < KEY))
            own_keys = read_stored(k, row[:, None], key_start + keys, present[:, None] & (keys < KEY))
            by_query, by_key = tl.dot(queries, own_keys.T, by_query), tl.dot(own_keys, own_keys.T, by_key)
        each = tl.load(rates + head) * _softplus(read_rows(a, row, head, present) + tl.load(biases + head))
        decay, beta = tl.cumsum(tl.where(present, each, 0.0), 0), tl.sigmoid(read_rows(b, row, head, present))
        between = tl.where(i >= j, tl.exp(decay[:, None] - decay[None, :]), 0.0)
        at = row.to(tl.int64) * HEADS + head
        tl.store(decays + at, decay, present)
        target = solved + at[:, None] * (2 * _BLOCK) + j
        tl.store(target + _BLOCK, by_query * between, present[:, None])
        lower = tl.where(i > j, by_key * between * beta[:, None], 0.0)
        tl.store(target, _inverse(lower, i, j) * beta[None, :], present[:, None])


@triton.jit(do_not_specialize=["snapshots", "runs", "stops"])
def _by_block(
    out,
    inputs,
    solved,
    decays,
    states,
    snapshots,
    runs,
    stops,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    q, k, v, _, _ = inputs
    head = tl.program_id(1)
    start, tokens, position, slot, _ = read_run(runs, tl.program_id(2))
    if tokens <= _SHORT_RUN:
        return
    TYPE: tl.constexpr = solved.dtype.element_ty
    keys, columns, at, mask = _state_tile(KEY, VALUE, COLUMNS)
    own = states.memory + slot * states.stride + at
    state = tl.load(own, mask & (keys[:, None] < tl.where(position > 0, KEY, 0)), other=0)
    token, key_start, end = tl.arange(0, _BLOCK), head // (HEADS // KEY_HEADS) * KEY, start + tokens
    while start < end:
        stop = tl.load(stops + start)
        for first in tl.range(start, stop, _BLOCK, num_stages=STAGES):
            row = first + token[:, None]
            present, place = row < stop, row.to(tl.int64) * HEADS + head
            queries = read_stored(q, row, key_start + keys[None, :], present & (keys[None, :] < KEY))
            own_keys = read_stored(k, row, key_start + keys[None, :], present & (keys[None, :] < KEY))
            values = read_rows(v, row, head * VALUE + columns[None, :], present & (columns[None, :] < VALUE))
            weights = solved + place * (2 * _BLOCK) + token[None, :]
            of_errors, of_changes = tl.load(weights, present, other=0), tl.load(weights + _BLOCK, present, other=0)
            decay = tl.load(decays + place, present, other=0)
            whole = tl.load(decays + (tl.minimum(first + _BLOCK, stop) - 1).to(tl.int64) * HEADS + head)
            known, kept = state.to(TYPE), tl.exp(decay)
            changes = tl.dot(of_errors, (values - tl.dot(own_keys, known) * kept).to(TYPE))
            state = tl.dot(own_keys.T, (changes * tl.exp(whole - decay)).to(TYPE), state * tl.exp(whole))
            result = tl.dot(of_changes, changes.to(TYPE), tl.dot(queries, known) * kept)
            tl.store(out + place * VALUE + columns[None, :], result, present & (columns[None, :] < VALUE))
        snapshot = tl.load(snapshots + stop - 1).to(tl.int64)
        if snapshot >= 0:
            tl.store(states.memory + snapshot * states.stride + at, state, mask)
        start = stop
    tl.store(own, state, mask)


def delta_rule(
    batch: DeviceBatch,
    inputs: Sequence[Tensor],
    key_size: int,
    rates: Tensor,
    biases: Tensor,
    states: Tensor,
    card: tiles.Card,
) -> Tensor:
    q, k, v, a, *b = inputs
    heads, rows, runs = len(rates), len(v), batch.runs.contiguous()
    padded = batch.most_tokens > 1 and sum(run.tokens for run in batch.host_runs) < rows
    out, value_size = v.new_zeros(v.shape) if padded else v.new_empty(v.shape), v.shape[1] // heads
    given, shape = tuple(map(Rows.of, (q, k, v, a, *(b or [a])))), (heads, k.shape[1] // key_size, key_size)
    saved = Rows(states, states.stride(0)), batch.snapshots, runs
    in_blocks = bool(b) and tiles.delta_in_blocks(batch.most_tokens, key_size, card)

    columns, warps = tiles.DELTA_TOKEN_TILE
    grid = ceil_div(value_size, columns), heads, len(runs)
    longest = SHORT_RUN if in_blocks else batch.most_tokens
    warps = max(warps * power_of_two(key_size) // 128, 1)
    sizes = *shape, value_size, columns
    launch(_by_token, grid, out, given, rates, biases, *saved, longest, *sizes, bool(b), num_warps=warps)
    if in_blocks:
        solved, decays = v.new_empty((rows, heads, 2 * DELTA_TOKENS)), v.new_empty((rows, heads), dtype=torch.float32)
        blocks = rows // DELTA_TOKENS + min(rows // SHORT_RUN, 16)  # its programs go round again if there are more
        arguments = solved, decays, given, rates, biases, batch.blocks, batch.stops, *shape
        launch(_solve_blocks, (blocks, heads), *arguments, num_stages=1)
        columns, warps, stages = tiles.delta_block_tile(card)
        operands = out, given, solved, decays, *saved, batch.stops, *shape, value_size, columns, stages
        launch(_by_block, (ceil_div(value_size, columns), heads, len(runs)), *operands, num_warps=warps)
    return out
