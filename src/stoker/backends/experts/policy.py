"""Which expert leaves a full cache: the one whose next use is expected last.

An expert's chance of being routed to is a blend of two decayed counts. Its expected wait is the steps that this chance
implies, plus the way round the layers to its own. Layers run in a cycle, so LRU evicts just those that are due next.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int32]
Rates = TypeVar("Rates", NDArray[np.floating], "Tensor")

# Tuned on Granite 3.1 1B's routes for 1,024 tokens of WikiText-2, with 16% and 40% of its experts cached.
RECENT_GAIN = 0.8
STEADY_GAIN = 0.01
RECENT_SHARE = 0.2
CYCLE_WEIGHT = 2.0
_MOST_PROMPT_GAIN = 0.25


def decayed(recent: Rates, steady: Rates, used: Rates) -> tuple[Rates, Rates]:
    """After a decoding step. `used` is 1 or 0 for each expert."""
    return recent + RECENT_GAIN * (used - recent), steady + STEADY_GAIN * (used - steady)


def after_prompt(steady: Rates, uses: Rates, rows: int) -> Rates:
    """A prompt touches nearly every expert, which says little. How often it does so hints at what decoding will use."""
    gain = min(_MOST_PROMPT_GAIN, 1 - (1 - STEADY_GAIN) ** rows)
    nudged: Rates = steady + gain * (uses / rows - steady)
    return nudged


def worth(recent: Rates, steady: Rates, ahead: Rates) -> Rates:
    """One over the expected wait. The expert's layer is `ahead` of the running one by this share of a cycle."""
    chance = RECENT_SHARE * recent + (1 - RECENT_SHARE) * steady
    value: Rates = chance / (1 - chance + CYCLE_WEIGHT * chance * ahead)
    return value


class SlotTable:
    """The policy on the host. `slots[layer, expert]` is -1 for an expert that is not cached."""

    def __init__(self, counts: Sequence[int], slots: int) -> None:
        shape = len(counts), max(counts)
        self.slots: Ints = np.full(shape, -1, np.int32)
        self._owners: Ints = np.full(slots, -1, np.int32)  # places in `slots`
        self._recent, self._steady = np.zeros((2, *shape), np.float32)

    def admit(self, layer: int, chosen: Ints, decoding: bool) -> list[tuple[int, int]]:
        """Gives a slot to every expert in `chosen`, [row, count]. Returns each (expert, slot) that must be filled."""
        if not chosen.size:
            return []
        layers, width = self.slots.shape
        uses = np.bincount(chosen[chosen >= 0], minlength=width).astype(np.float32)
        used, recent, steady = uses > 0, self._recent[layer], self._steady[layer]
        if decoding:
            recent[:], steady[:] = decayed(recent, steady, used.astype(np.float32))
        else:
            steady[:] = after_prompt(steady, uses, len(chosen))
        missing = np.flatnonzero(used & (self.slots[layer] < 0))
        if not len(missing):
            return []

        owners = self._owners
        ahead = ((owners // width - layer - 1) % layers + 1).astype(np.float32) / layers
        values = np.where(owners < 0, -1, worth(self._recent.ravel()[owners], self._steady.ravel()[owners], ahead))
        values[self.slots[layer, used & (self.slots[layer] >= 0)]] = np.inf
        victims = np.argpartition(values, len(missing) - 1)[: len(missing)]
        self.slots.ravel()[owners[victims][owners[victims] >= 0]] = -1
        self.slots[layer, missing], owners[victims] = victims, layer * width + missing
        return list(zip(missing.tolist(), victims.tolist(), strict=True))

    def revoke(self, layer: int, moves: Sequence[tuple[int, int]]) -> None:
        """Those slots could not be filled after all."""
        for expert, slot in moves:
            self.slots[layer, expert] = self._owners[slot] = -1
