# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Penalties, masks and the draw.

One pass over the logits gives each run of tokens its maximum and its weight. The maxima bound what a filter can keep,
so the draw reads only the few runs that reach that bound, and sorts nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Draws, Edits
from stoker.backends.torch.triton.launch import launch
from stoker.graph.limits import DRAWN_TOKENS
from stoker.graph.tiles import ceil_div, power_of_two

_RUN, _RUNS_AT_ONCE, _BLOCK = tl.constexpr(DRAWN_TOKENS), tl.constexpr(16), tl.constexpr(2048)
_INFINITY, _LARGEST = tl.constexpr(float("inf")), tl.constexpr(3.4028234e38)


@triton.jit
def _adjust(logits, counts, slots, penalties, masks, masked, VOCABULARY: tl.constexpr):
    row, token = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    own, inside = logits + row.to(tl.int64) * VOCABULARY + token, token < VOCABULARY
    slot, mask = tl.load(slots + row).to(tl.int64), tl.load(masked + row).to(tl.int64)
    if slot >= 0:
        count = tl.load(counts + slot * VOCABULARY + token, inside, other=0)
        if tl.max(count) > 0:
            terms = penalties + 3 * row
            presence, frequency, repetition = tl.load(terms), tl.load(terms + 1), tl.load(terms + 2)
            value = tl.load(own, count > 0, other=0)
            lowered = tl.where(value > 0, value / repetition, value * repetition)
            value = tl.where(tl.abs(value) < _INFINITY, tl.minimum(tl.maximum(lowered, -_LARGEST), _LARGEST), value)
            tl.store(own, value - tl.where(count > 1, presence + frequency * (count >> 1), 0.0), count > 0)
    if mask >= 0:
        tl.debug_barrier()
        word = tl.load(masks + mask * tl.cdiv(VOCABULARY, 32) + token // 32, inside, other=-1)
        tl.store(own, -_INFINITY, word >> token % 32 & 1 == 0)


def adjust(logits: Tensor, edits: Edits) -> None:
    rows, vocabulary = logits.shape
    launch(_adjust, (rows, ceil_div(vocabulary, _BLOCK.value)), logits, *edits, vocabulary)


@triton.jit
def _read_runs(logits, run, present, VOCABULARY: tl.constexpr):
    token = run[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    return token, tl.load(logits + token, present[:, None] & (token < VOCABULARY), other=-_INFINITY)


@triton.jit
def _summarise(logits, settings, summaries, VOCABULARY: tl.constexpr, RUNS: tl.constexpr):
    """A row's summary is its runs' maxima, then their weights relative to those. A NaN counts as infinite."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * _RUNS_AT_ONCE + tl.arange(0, _RUNS_AT_ONCE)
    _, values = _read_runs(logits + row * VOCABULARY, run, run < RUNS, VOCABULARY)
    maxima = tl.max(tl.where(values == values, values, _INFINITY), 1)
    weights = tl.sum(tl.exp((values - maxima[:, None]) * tl.load(settings + 5 * row)), 1)
    tl.store(summaries + row * 2 * RUNS + run, maxima)
    tl.store(summaries + row * 2 * RUNS + RUNS + run, tl.where(maxima > -_INFINITY, weights, 0.0))


@triton.jit
def _weigh(values, count, floor, largest, scale):
    """The weight of the values at or over `floor`, the least of those, and the greatest of the rest.

    With a scale of 0, the weight is their number.
    """
    total = tl.zeros((_BLOCK,), tl.float32)
    least, greatest = total + _INFINITY, total - _INFINITY
    for first in range(0, count, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        value = tl.load(values + at, at < count, other=-_INFINITY)
        total += tl.where(value >= floor, tl.exp(tl.maximum(value - largest, -_LARGEST) * scale), 0.0)
        least = tl.minimum(least, tl.where(value >= floor, value, _INFINITY))
        greatest = tl.maximum(greatest, tl.where(value >= floor, -_INFINITY, value))
    return tl.sum(total), tl.min(least), tl.max(greatest)


@triton.jit
def _raise_floor(values, count, floor, largest, scale, needed):
    """To the greatest value that has the `needed` weight at or over it, by bisection. If none has, it stays."""
    total, low, _ = _weigh(values, count, floor, largest, scale)
    high = tl.where(total >= needed, largest, low)
    while low < high:
        middle = low / 2 + high / 2
        weight, above, below = _weigh(values, count, tl.where(middle > low, middle, high), largest, scale)
        low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, below)
    return tl.where(total >= needed, low, floor)


@triton.jit
def _gather(logits, reaching, floor, values, tokens, VOCABULARY: tl.constexpr):
    """Lists the logits at or over `floor` in token order, and counts them. They lie in the runs that are `reaching`."""
    runs, listed = tokens + VOCABULARY, reaching.to(tl.int32)
    tl.store(runs + tl.cumsum(listed, 0) - 1, tl.arange(0, reaching.shape[0]), reaching)
    tl.debug_barrier()
    count, run_count = 0, tl.sum(listed)
    for first in range(0, run_count, _RUNS_AT_ONCE):
        at = first + tl.arange(0, _RUNS_AT_ONCE)
        token, value = _read_runs(logits, tl.load(runs + at, at < run_count, other=0), at < run_count, VOCABULARY)
        kept = (value >= floor).to(tl.int32)
        each = tl.sum(kept, 1)
        place = count + (tl.cumsum(each, 0) - each)[:, None] + tl.cumsum(kept, 1) - 1
        tl.store(values + place, value, kept > 0)
        tl.store(tokens + place, token, kept > 0)
        count += tl.sum(each)
    tl.debug_barrier()
    return count


@triton.jit
def _pick(weights, target):
    """Where the running total passes `target`, which is never at a weight of zero; and what is left of the target."""
    place, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    chosen = tl.max(tl.where((weights > 0) & (before <= target), place, -1))
    return chosen, tl.maximum(target - tl.sum(tl.where(place == chosen, before, 0.0)), 0.0)


@triton.jit
def _kept_weights(values, first, count, floor, least, largest, scale):
    at = first + tl.arange(0, _BLOCK)
    value = tl.load(values + at, at < count, other=-_INFINITY)
    weights = tl.exp((value - largest) * scale)
    return tl.where((value >= floor) & (weights >= least), weights, 0.0)


@triton.jit
def _pick_listed(values, count, floor, least, largest, scale, uniform):
    total = 0.0
    for first in range(0, count, _BLOCK):
        total += tl.sum(_kept_weights(values, first, count, floor, least, largest, scale))
    chosen, target = 0, uniform * total
    for first in range(0, count, _BLOCK):
        weights = _kept_weights(values, first, count, floor, least, largest, scale)
        if target >= 0:
            place, _ = _pick(weights, target)
            chosen = tl.where(place >= 0, first + place, chosen)
        target -= tl.sum(weights)
    return chosen


@triton.jit
def _draw(drawn, logits, settings, summaries, values, tokens, VOCABULARY: tl.constexpr, RUNS: tl.constexpr):
    row, run, inside = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS), tl.arange(0, _RUN)
    logits, summaries, settings = logits + row * VOCABULARY, summaries + row * 2 * RUNS, settings + 5 * row
    values, tokens = values + row * VOCABULARY, tokens + row * (VOCABULARY + RUNS)
    scale, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    min_p, uniform = tl.load(settings + 3), tl.load(settings + 4)
    maxima = tl.load(summaries + run)
    largest = tl.max(maxima)
    weights = tl.load(summaries + RUNS + run) * tl.exp((maxima - largest) * scale)
    total, token = tl.sum(weights), -1
    if tl.abs(largest) < _INFINITY:
        if scale == 0:
            first = tl.min(tl.where(maxima == largest, run, RUNS)) * _RUN
            own = tl.load(logits + first + inside, first + inside < VOCABULARY, other=-_INFINITY)
            token = first + tl.min(tl.where(own == largest, inside, _RUN))
        elif (top_k == 0) & (top_p >= 1) & (min_p == 0):
            chosen, left = _pick(weights, uniform * total)
            own = tl.load(logits + chosen * _RUN + inside, chosen * _RUN + inside < VOCABULARY, other=-_INFINITY)
            place, _ = _pick(tl.exp((own - largest) * scale), left)
            token = chosen * _RUN + place
        else:
            # Tokens under the second bound cannot weigh 1 - top_p between them.
            bound = largest + tl.log(tl.maximum(min_p, (1 - top_p) * total / VOCABULARY) / 2) / scale
            floor = tl.where(top_k > 0, -_LARGEST, tl.maximum(bound, -_LARGEST))
            if (top_k > 0) | (top_p < 1):
                unit, needed = tl.where(top_k > 0, 0.0, scale), tl.where(top_k > 0, top_k, top_p * total)
                floor = _raise_floor(summaries, RUNS, floor, largest, unit, needed)
            count = _gather(logits, maxima >= floor, floor, values, tokens, VOCABULARY)
            if top_k > 0:
                floor = _raise_floor(values, count, floor, largest, 0.0, top_k)
                total, _above, _below = _weigh(values, count, floor, largest, scale)
            if top_p < 1:  # tokens of equal weight stand or fall together
                edge = _raise_floor(values, count, floor, largest, scale, top_p * total)
                min_p = tl.maximum(min_p, tl.exp((edge - largest) * scale))
            token = tl.load(tokens + _pick_listed(values, count, floor, min_p, largest, scale, uniform))
    tl.store(drawn + row, token)


def draw(logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    runs = max(power_of_two(ceil_div(vocabulary, DRAWN_TOKENS)), _RUNS_AT_ONCE.value)
    summaries, drawn = logits.new_empty((rows, 2, runs)), logits.new_empty(rows, dtype=torch.int32)
    launch(_summarise, (rows, runs // _RUNS_AT_ONCE.value), logits, draws.settings, summaries, vocabulary, runs)
    listed = rows if draws.filtered else 1
    values, tokens = logits.new_empty((listed, vocabulary)), drawn.new_empty((listed, vocabulary + runs))
    launch(_draw, (rows,), drawn, logits, draws.settings, summaries, values, tokens, vocabulary, runs, num_warps=8)
    return drawn
