# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The short convolution and the gated delta rule."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import DeviceBatch
from stoker.backends.torch.triton.launch import aligned, launch
from stoker.backends.torch.triton.runs import read_run
from stoker.backends.torch.triton.sizes import ceil_div, power_of_two

_CHANNELS = 512
# With 16 columns of a 128-row state, a program is one warp, and its sums need no shared memory.
_STATE_COLUMNS = 16


@triton.jit
def _window(x, state, row, token, position, channel, width, TAPS: tl.constexpr):
    """[tap, channel]: the inputs up to `token` of the run that starts at `row`."""
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    source, mask = token - (TAPS - 1) + tap, (tap < TAPS) & (channel < width)
    new = tl.load(x + (row + source).to(tl.int64) * width + channel, mask & (source >= 0), other=0)
    old = tl.load(
        state + (token + tap) * width + channel, mask & (source < 0) & (tap < tl.where(position > 0, TAPS, 0)), other=0
    )
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["owners", "snapshots", "runs"])
def _convolve(x, taps, states, out, owners, snapshots, runs, stride, width, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    """The program of a run's first row takes every row that reads the old state, and then writes the new one."""
    own_row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    run = tl.load(owners + own_row)
    if run < 0:
        tl.store(out + own_row.to(tl.int64) * width + channel, 0.0, channel < width)
        return
    row, tokens, position, slot, _ = read_run(runs, run)
    first = own_row - row
    if (first > 0) & (first < TAPS - 1):
        return
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    mask = (tap < TAPS) & (channel < width)
    weights = tl.load(taps + tap * width + channel, mask, other=0)
    state, kept = states + slot * stride, (tap - 1) * width + channel
    for token in range(first, tl.maximum(first + 1, tl.minimum(tokens, TAPS - 1))):
        window = _window(x, state, row, token, position, channel, width, TAPS)
        total = tl.sum(window * weights, 0, keep_dims=True)
        tl.store(out + (row + token).to(tl.int64) * width + channel, total * tl.sigmoid(total), channel < width)
        snapshot = tl.load(snapshots + row + token).to(tl.int64)
        if snapshot >= 0:
            tl.store(states + snapshot * stride + kept, window, mask & (tap > 0))
    if first == 0:
        last = _window(x, state, row, tokens - 1, position, channel, width, TAPS)
        tl.debug_barrier()
        tl.store(state + kept, last, mask & (tap > 0))


def causal_conv(batch: DeviceBatch, x: Tensor, taps: Tensor, states: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    arguments = aligned(x), taps.contiguous(), states, out, batch.owners, batch.snapshots, batch.runs.contiguous()
    launch(
        _convolve,
        (rows, ceil_div(width, _CHANNELS)),
        *arguments,
        states.stride(0),
        width,
        len(taps),
        _CHANNELS,
        num_warps=2,
    )
    return out


@triton.jit
def _read_token(inputs, snapshots, row, present, head, keys, columns, HEADS, KEY_HEADS, KEY, VALUE):
    q, k, v, a, b = inputs
    key_at = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY + keys
    return (
        tl.load(q + key_at, keys < tl.where(present, KEY, 0), other=0),
        tl.load(k + key_at, keys < tl.where(present, KEY, 0), other=0),
        tl.load(v + (row * HEADS + head) * VALUE + columns, columns < tl.where(present, VALUE, 0), other=0),
        tl.load(a + row * HEADS + head, present, other=0),
        tl.load(b + row * HEADS + head, present, other=0),
        tl.load(snapshots + row, present, other=-1),
    )


@triton.jit
def _softplus(x):
    # log(1 + u) loses a small u to rounding, where the series does not.
    u = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(u < 0.03, u * (1 - u * (1 / 2 - u * (1 / 3 - u / 4))), tl.log(1 + u))


@triton.jit(do_not_specialize=["snapshots", "runs"])
def _delta_rule(
    out,
    inputs,
    rates,
    biases,
    states,
    snapshots,
    runs,
    stride,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A few columns of one head's state stay in registers for a whole run. Each token is fetched a token ahead."""
    head = tl.program_id(1)
    first, tokens, position, slot, _ = read_run(runs, tl.program_id(2))
    if tokens == 0:
        return
    keys, columns = tl.arange(0, triton.next_power_of_2(KEY)), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    at = (head * KEY + keys[:, None]) * VALUE + columns[None, :]
    mask = (keys[:, None] < KEY) & (columns[None, :] < VALUE)
    state = tl.load(states + slot * stride + at, mask & (keys[:, None] < tl.where(position > 0, KEY, 0)), other=0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    row = first.to(tl.int64)
    ahead = _read_token(inputs, snapshots, row, tokens > 0, head, keys, columns, HEADS, KEY_HEADS, KEY, VALUE)
    for token in range(tokens):
        q, k, v, a, b, snapshot = ahead
        more = token + 1 < tokens
        ahead = _read_token(inputs, snapshots, row + 1, more, head, keys, columns, HEADS, KEY_HEADS, KEY, VALUE)
        key = k.to(tl.float32)[:, None]
        state *= tl.exp(rate * _softplus(a.to(tl.float32) + bias))
        state += key * ((v.to(tl.float32) - tl.sum(state * key, 0)) * tl.sigmoid(b.to(tl.float32)))[None, :]
        result = tl.sum(state * q.to(tl.float32)[:, None], 0)
        tl.store(out + (row * HEADS + head) * VALUE + columns, result, columns < VALUE)
        if snapshot >= 0:
            tl.store(states + snapshot.to(tl.int64) * stride + at, state, mask)
        row += 1
    tl.store(states + slot * stride + at, state, mask)


def delta_rule(
    batch: DeviceBatch, inputs: Sequence[Tensor], key_size: int, rates: Tensor, biases: Tensor, states: Tensor
) -> Tensor:
    _, k, v, _, _ = inputs = tuple(map(aligned, inputs))
    heads, out = len(rates), torch.zeros_like(v)
    value_size = v.shape[1] // heads
    grid = ceil_div(value_size, _STATE_COLUMNS), heads, len(batch.runs)
    arguments = out, inputs, rates, biases, states, batch.snapshots, batch.runs.contiguous(), states.stride(0)
    sizes = heads, k.shape[1] // key_size, key_size, value_size, _STATE_COLUMNS
    launch(_delta_rule, grid, *arguments, *sizes, num_warps=max(power_of_two(key_size) // 128, 1))
    return out
