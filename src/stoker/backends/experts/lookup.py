"""The cache's policy on a device, in plain torch. `triton_kernels.py` has a kernel for each function."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from stoker.backends.experts.policy import decayed, worth


class CacheState(NamedTuple):
    """It lives on the device, so that a lookup need not involve the host. Its tensors never move."""

    slots: Tensor  # int32 [layer, expert]; -1 if not cached
    owners: Tensor  # int32 [slot]: a place in `slots`, or -1
    recent: Tensor  # [layer, expert]
    steady: Tensor
    used: Tensor  # int32 [expert], by the last lookup
    moves: Tensor  # int32 [2, expert]: the experts that the last lookup admitted, and their slots or -1

    @classmethod
    def empty(cls, counts: Sequence[int], slots: int, device: torch.device) -> Self:
        shape = len(counts), max(counts)
        places, owners, used, moves = (
            torch.full(size, -1, dtype=torch.int32, device=device)
            for size in (shape, (slots,), shape[1:], (2, shape[1]))
        )
        recent, steady = (torch.zeros(shape, dtype=torch.float32, device=device) for _ in range(2))
        return cls(places, owners, recent, steady, used, moves)

    def clear(self) -> None:
        self.evict_from(0)

    def evict_from(self, first: int) -> None:
        self.slots.masked_fill_(self.slots >= first, -1)
        self.owners[first:].fill_(-1)


def look_up(state: CacheState, layer: int, chosen: Tensor, slots: int, quotas: Tensor, margin: float) -> Tensor:
    """The slot of each expert in `chosen`, or -1. Only the first `slots` are in service.

    Of m misses, the `quotas[m]` with the highest steady rates are admitted, and so is any other whose rate is above
    its victim's by more than `margin`.
    """
    layers, width = state.slots.shape
    order = torch.arange(width, device=chosen.device)
    used = (chosen.reshape(-1, 1) == order).any(0)
    recent, steady = state.recent[layer], state.steady[layer]
    for rates, new in zip((recent, steady), decayed(recent, steady, used.float()), strict=True):
        rates.copy_(torch.where(used.any(), new, rates))

    missing = used & (state.slots[layer] < 0)
    rates, experts = torch.where(missing, steady, -1).sort(descending=True, stable=True)
    owners = state.owners[:slots].long()
    ahead = ((owners // width - layer - 1) % layers + 1).float() / layers
    values = torch.where(owners < 0, -1, worth(state.recent.flatten()[owners], state.steady.flatten()[owners], ahead))
    values = torch.where((owners // width == layer) & used[owners % width], torch.inf, values)
    victims = values.argsort(stable=True)[:width]
    evicted = owners[victims]
    gains = rates - torch.where(evicted < 0, 0, state.steady.flatten()[evicted])
    misses = missing.sum(0, keepdim=True)
    admitted = (order < misses) & ((order < quotas[misses]) | (gains > margin))

    # Masked writes would wait for the count of their mask, so each entry adds its change, which may be nothing.
    places = state.slots.view(-1)
    places.index_add_(0, evicted.clamp(min=0), torch.where(admitted & (evicted >= 0), -1 - victims, 0).int())
    places.index_add_(0, layer * width + experts, torch.where(admitted, victims + 1, 0).int())
    state.owners[victims] = torch.where(admitted, layer * width + experts, evicted).int()
    state.moves.copy_(torch.stack([experts, torch.where(admitted, victims, -1)]))
    return torch.where(chosen < 0, -1, state.slots[layer][chosen.long()])


def gather(source: Tensor, moves: Tensor, most: int, blobs: Tensor) -> None:
    """Copies the first `most` of `moves` from `source`, [expert, byte] on the host, to `blobs`."""
    for expert, slot in moves[:, :most].T.tolist():
        if slot >= 0:
            blobs[slot, : source.shape[1]].copy_(source[expert])
