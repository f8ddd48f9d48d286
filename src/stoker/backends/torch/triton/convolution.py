# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The short convolution over time, with the norm of each head that may follow it."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import DeviceBatch, Norm
from stoker.backends.torch.triton.launch import Rows, launch, read_rows, read_run
from stoker.backends.torch.triton.rowwise import inverse_rms
from stoker.graph.tiles import ceil_div

_CHANNELS, _ROWS = 128, 16


@triton.jit
def _activated(total, bias, norm, channel, width, SILU: tl.constexpr):
    """[row, channel]. With a norm, a program's channels are one head."""
    if bias is not None:
        total += tl.load(bias + channel, channel < width, other=0)
    if SILU:
        total *= tl.sigmoid(total)
    if norm is not None:
        weight, epsilon, normed = norm
        factors = inverse_rms(total, epsilon, channel.shape[1]) * tl.load(weight + channel, channel < normed, other=0)
        total *= tl.where(channel < normed, factors, 1.0)
    return total


@triton.jit
def _window(x, state, row, token, position, channel, width, TAPS: tl.constexpr):
    """[tap, channel]: the inputs up to `token` of the run that starts at `row`."""
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    source, mask = token - (TAPS - 1) + tap, (tap < TAPS) & (channel < width)
    remembered = mask & (source < 0) & (tap < tl.where(position > 0, TAPS, 0))
    old = tl.load(state + (token + tap) * width + channel, remembered, other=0)
    return read_rows(x, row + source, channel, mask & (source >= 0)) + old


@triton.jit
def _run_start(
    out, x, taps, bias, norm, states, snapshots, runs, channel, width, TAPS: tl.constexpr, SILU: tl.constexpr
):
    """Takes every row of a run that reads its old state, and then writes the new one."""
    row, tokens, position, slot, _ = read_run(runs, tl.program_id(0))
    if tokens > 0:
        tap = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        mask = (tap < TAPS) & (channel < width)
        weights = tl.load(taps + tap * width + channel, mask, other=0)
        state, kept = states.memory + slot * states.stride, (tap - 1) * width + channel
        last = _window(x, state, row, tokens - 1, position, channel, width, TAPS)
        for token in range(tl.minimum(tokens, TAPS - 1)):
            window = _window(x, state, row, token, position, channel, width, TAPS)
            result = _activated(tl.sum(window * weights, 0, keep_dims=True), bias, norm, channel, width, SILU)
            tl.store(out + (row + token).to(tl.int64) * width + channel, result, channel < width)
            snapshot = tl.load(snapshots + row + token).to(tl.int64)
            if snapshot >= 0:
                tl.store(states.memory + snapshot * states.stride + kept, window, mask & (tap > 0))
        tl.debug_barrier()
        tl.store(state + kept, last, mask & (tap > 0))


@triton.jit
def _later_rows(
    out,
    x,
    taps,
    bias,
    norm,
    states,
    snapshots,
    owners,
    row,
    rows,
    channel,
    width,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
):
    """Takes those of `row` whose whole window is in the batch, and clears those that are padding."""
    owner = tl.load(owners + row, row < rows, other=-1)
    oldest = tl.load(owners + row - (TAPS - 1), (row >= TAPS - 1) & (row < rows), other=-1)
    mask = (owner >= 0) & (owner == oldest) & (channel < width)
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(taps + tap * width + channel, channel < width, other=0)
        total += read_rows(x, row - (TAPS - 1 - tap), channel, mask) * weights
    written = mask | ((owner < 0) & (row < rows) & (channel < width))
    tl.store(out + row.to(tl.int64) * width + channel, _activated(total, bias, norm, channel, width, SILU), written)
    snapshot = tl.load(snapshots + row, row < rows, other=-1).to(tl.int64)
    if tl.max(snapshot) >= 0:
        for tap in tl.static_range(1, TAPS):
            saved = states.memory + snapshot * states.stride + (tap - 1) * width + channel
            tl.store(saved, read_rows(x, row - (TAPS - 1 - tap), channel, mask), mask & (snapshot >= 0))


@triton.jit(do_not_specialize=["owners", "snapshots", "runs", "run_count", "rows"])
def _convolve(
    out,
    x,
    taps,
    bias,
    norm,
    states,
    snapshots,
    owners,
    runs,
    run_count,
    rows,
    width,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """The first programs take a run's start each, and the others a tile of rows."""
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    if tl.program_id(0) < run_count:
        _run_start(out, x, taps, bias, norm, states, snapshots, runs, channel, width, TAPS, SILU)
    else:
        row = (tl.program_id(0) - run_count) * ROWS + tl.arange(0, ROWS)[:, None]
        _later_rows(out, x, taps, bias, norm, states, snapshots, owners, row, rows, channel, width, TAPS, SILU)


def causal_conv(
    batch: DeviceBatch,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    norm: Norm | None = None,
    head_size: int = 0,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    (rows, width), runs, channels = x.shape, len(batch.runs), head_size or _CHANNELS
    out, normed = x.new_empty(x.shape), norm and (norm.weight, float(norm.epsilon), len(norm.weight))
    operands = out, Rows.of(x), taps.contiguous(), bias, normed, Rows(states, states.stride(0))
    described = batch.snapshots, batch.owners, batch.runs.contiguous(), runs, rows
    grid = runs + ceil_div(rows, _ROWS), ceil_div(width, channels)
    launch(_convolve, grid, *operands, *described, width, len(taps), silu, _ROWS, channels, num_warps=2)
    return out
