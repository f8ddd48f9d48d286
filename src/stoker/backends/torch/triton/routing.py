# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Choosing experts, and grouping their uses on the device, in shapes that the host knows beforehand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.triton.launch import aligned, launch
from stoker.backends.torch.triton.product import Groups
from stoker.graph.program import Routing
from stoker.graph.tiles import group_count


@triton.jit
def _route(logits, chosen, shares, EXPERTS: tl.constexpr, COUNT: tl.constexpr, ROUTING: tl.constexpr):
    """The lower expert wins a tie. The experts are real and distinct, whatever NaNs there are."""
    row = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(COUNT))
    free = expert < EXPERTS
    scores = tl.load(logits + row * EXPERTS + expert, free, other=float("-inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("-inf"))
    winners, best = tl.zeros(rank.shape, tl.int32), tl.full(rank.shape, float("-inf"), tl.float32)
    for place in range(COUNT):
        score = tl.max(tl.where(free, scores, float("-inf")))
        winner = tl.min(tl.where(free & (scores == score), expert, EXPERTS))
        free &= expert != winner
        winners, best = tl.where(rank == place, winner, winners), tl.where(rank == place, score, best)
    if ROUTING == "sigmoid":
        weights = tl.sigmoid(best)
    else:
        top = tl.max(best)
        weights = tl.exp(best - top)
        weights /= tl.sum(tl.exp(scores - top)) if ROUTING == "softmax_of_all" else tl.sum(weights)
    tl.store(chosen + row * COUNT + rank, winners, rank < COUNT)
    tl.store(shares + row * COUNT + rank, weights, rank < COUNT)


def route(logits: Tensor, count: int, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen, shares = (logits.new_empty((rows, count), dtype=dtype) for dtype in (torch.int32, torch.float32))
    launch(_route, (rows,), aligned(logits), chosen, shares, experts, count, routing, num_warps=1)
    return chosen, shares


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["uses", "size", "most"])
def _find_starts(slots, starts, uses, size, most, BLOCK: tl.constexpr):
    """`slots` are sorted. A group starts at each slot's first use, and after every `size` more."""
    found, latest = 0, 0
    for first in range(0, uses, BLOCK):
        place = first + tl.arange(0, BLOCK)
        slot = tl.load(slots + place, place < uses, other=-1)
        before = tl.load(slots + place - 1, (place > 0) & (place < uses), other=-1)
        slot_start = tl.associative_scan(tl.where(slot != before, place, latest), 0, _larger)
        starting = (slot >= 0) & ((place - slot_start) % size == 0)
        index = found + tl.cumsum(starting.to(tl.int32), 0) - 1
        tl.store(starts + index, place, starting & (index < most))
        found += tl.sum(starting.to(tl.int32))
        latest = tl.max(slot_start)
    for first in range(found, most, BLOCK):
        spare = first + tl.arange(0, BLOCK)
        tl.store(starts + spare, -1, spare < most)


def group(slots: Tensor, experts: int, size: int) -> Groups:
    """`slots` has one entry for each use, and names at most `experts` different slots."""
    ordered, uses = torch.sort(slots, stable=True)
    starts = slots.new_empty(group_count(len(slots), experts, size))
    launch(_find_starts, (1,), ordered, starts, len(slots), size, len(starts), 1024, num_warps=8)
    return Groups(ordered, uses, starts)


def without_spares(groups: Groups) -> Groups:
    """Drops the groups that are not needed, unless a graph is being captured. It waits for the device."""
    if groups.starts.is_meta or (groups.starts.is_cuda and torch.cuda.is_current_stream_capturing()):
        return groups
    return groups._replace(starts=groups.starts[: max(int((groups.starts >= 0).sum()), 1)])
