# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, import-untyped"
"""`lookup.py` as two kernels of fixed shape, so that decoding with misses stays in one CUDA graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.experts import policy
from stoker.backends.experts.lookup import CacheState
from stoker.backends.torch.triton.launch import launch

# Reads over PCIe take microseconds each, so even one expert is spread over many programs: 512 KiB are in flight.
_GATHER_PARTS = 32
_GATHER_WORDS = 4096


@triton.jit(do_not_specialize=["uses", "layer", "slot_count"], do_not_specialize_on_alignment=["chosen", "found"])
def _look_up(
    chosen,
    found,
    places,
    owners,
    recents,
    steadies,
    in_use,
    moves,
    quotas,
    margin,
    uses,
    layer,
    slot_count,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    RECENT_GAIN: tl.constexpr,
    STEADY_GAIN: tl.constexpr,
    RECENT_SHARE: tl.constexpr,
    CYCLE_WEIGHT: tl.constexpr,
):
    """One program. Its warps may hold copies of one element, so barriers part each read from writes to it."""
    experts, run = tl.arange(0, EXPERTS), tl.arange(0, 32)
    real, own = experts < WIDTH, layer * WIDTH + experts
    used = tl.zeros([EXPERTS], tl.int32)
    for first in range(0, uses, 32):
        routed = tl.load(chosen + first + run, first + run < uses, -1)
        used = tl.maximum(used, tl.max((routed[:, None] == experts[None, :]).to(tl.int32), 0))
    recent, steady = tl.load(recents + own, real, 0.0), tl.load(steadies + own, real, 0.0)
    row = tl.load(places + own, real, -1)
    recent += RECENT_GAIN * (used.to(tl.float32) - recent)
    steady += STEADY_GAIN * (used.to(tl.float32) - steady)
    observed = tl.where(real, tl.max(used, 0), 0) > 0  # the interpreter cannot broadcast a scalar comparison
    tl.debug_barrier()
    tl.store(recents + own, recent, observed)
    tl.store(steadies + own, steady, observed)
    tl.store(in_use + experts, used, real)
    tl.debug_barrier()

    missing = (used > 0) & (row < 0)
    misses = tl.sum(missing.to(tl.int32), 0)
    moved, targets = tl.zeros([EXPERTS], tl.int32), tl.full([EXPERTS], -1, tl.int32)
    if misses > 0:
        slots = tl.arange(0, SLOTS)
        owner = tl.load(owners + slots, slots < slot_count, -1)
        taken = owner >= 0
        place = tl.maximum(owner, 0)
        chance = RECENT_SHARE * tl.load(recents + place) + (1 - RECENT_SHARE) * tl.load(steadies + place)
        ahead = ((place // WIDTH - layer - 1 + LAYERS) % LAYERS + 1).to(tl.float32) / LAYERS
        values = tl.where(taken, chance / (1 - chance + CYCLE_WEIGHT * chance * ahead), -1.0)
        needed = taken & (place // WIDTH == layer) & (tl.load(in_use + place % WIDTH) > 0)
        values = tl.where(needed | (slots >= slot_count), float("inf"), values)
        rates, quota = tl.where(missing, steady, -1.0), tl.load(quotas + misses)
        for rank in range(misses):
            expert, victim = tl.argmax(rates, 0).to(tl.int32), tl.argmin(values, 0).to(tl.int32)
            evicted = tl.load(owners + victim)
            gain = tl.max(rates, 0) - tl.where(evicted >= 0, tl.load(steadies + tl.maximum(evicted, 0)), 0.0)
            admitted = (rank < quota) | (gain > margin)
            tl.debug_barrier()
            tl.store(places + tl.maximum(evicted, 0), -1, admitted & (evicted >= 0))
            tl.store(places + layer * WIDTH + expert, victim, admitted)
            tl.store(owners + victim, layer * WIDTH + expert, admitted)
            moved = tl.where(experts == rank, expert, moved)
            targets = tl.where((experts == rank) & admitted, victim, targets)
            rates = tl.where(experts == expert, -1.0, rates)
            values = tl.where(slots == victim, float("inf"), values)
    tl.store(moves + experts, moved, real)
    tl.store(moves + WIDTH + experts, targets, real)
    tl.debug_barrier()

    for first in range(0, uses, 32):
        routed = tl.load(chosen + first + run, first + run < uses, -1)
        slot = tl.load(places + layer * WIDTH + tl.maximum(routed, 0), routed >= 0, -1)
        tl.store(found + first + run, slot, first + run < uses)


@triton.jit
def _gather(blobs, moves, source, words, source_stride, blob_stride, WIDTH: tl.constexpr, WORDS: tl.constexpr):
    move, part = tl.program_id(1), tl.program_id(0)
    expert, slot = tl.load(moves + move).to(tl.int64), tl.load(moves + WIDTH + move).to(tl.int64)
    if slot >= 0:
        for first in range(part * WORDS, words, tl.num_programs(0) * WORDS):
            at = tl.multiple_of(first, WORDS) + tl.arange(0, WORDS)
            tl.store(
                blobs + slot * blob_stride + at, tl.load(source + expert * source_stride + at, at < words), at < words
            )


def look_up(state: CacheState, layer: int, chosen: Tensor, slots: int, quotas: Tensor, margin: float) -> Tensor:
    chosen = chosen.contiguous()
    found, (layers, width) = torch.empty_like(chosen), state.slots.shape
    block = max(2, triton.next_power_of_2(len(state.owners)))
    launch(
        _look_up,
        (1,),
        chosen,
        found,
        *state,
        quotas,
        float(margin),
        chosen.numel(),
        layer,
        slots,
        LAYERS=layers,
        WIDTH=width,
        EXPERTS=max(2, triton.next_power_of_2(width)),
        SLOTS=block,
        RECENT_GAIN=policy.RECENT_GAIN,
        STEADY_GAIN=policy.STEADY_GAIN,
        RECENT_SHARE=policy.RECENT_SHARE,
        CYCLE_WEIGHT=policy.CYCLE_WEIGHT,
        num_warps=min(16, max(4, block // 256)),
    )
    return found


def gather(source: Tensor, moves: Tensor, most: int, blobs: Tensor) -> None:
    """`source` is pinned. Triton's launcher turns its address into the device's own for it."""
    source, blobs = source.view(torch.int32), blobs.view(torch.int32)
    sizes = source.shape[1], source.stride(0), blobs.stride(0), moves.shape[1], _GATHER_WORDS
    launch(_gather, (_GATHER_PARTS, most), blobs, moves, source, *sizes)
