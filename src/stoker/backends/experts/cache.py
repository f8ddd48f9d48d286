"""One device's memory for experts: slots that decoding fills, and staging buffers that prefill passes through."""

import logging

import torch
from torch import Tensor

from stoker.backends.experts.link import Link
from stoker.backends.experts.loan import open_loan
from stoker.backends.experts.lookup import CacheState
from stoker.planning.experts import ExpertSizes

log = logging.getLogger("stoker")

_RESIZE_STEPS = 4


class DeviceCache:
    """The rows of `blobs` are `slots` slots, then two staging buffers. There are no slots, or enough for a layer.

    Then come `lent` rows in the memory that only prompts need. With any, every row is a slot while decoding.
    """

    blobs: Tensor
    slots: int
    _borrowing: bool

    def __init__(self, link: Link, sizes: ExpertSizes, slots: int, lent: int = 0) -> None:
        self._link, self._sizes, self._planned, self._lent = link, sizes, slots, lent
        self.allocations = 0
        self._allocate(slots)
        self.state = CacheState.empty(sizes.counts, self.decoding_slots, link.device)

    @property
    def decoding_slots(self) -> int:
        return len(self.blobs) if self._lent else self.slots

    def begin_step(self, decoding: bool) -> None:
        if not self._lent or decoding == self._borrowing:
            return
        if not decoding:
            self.state.evict_from(self.slots)
            self._loan.give_back()
        elif not self._loan.take():
            log.warning("The memory for prompts cannot be lent to expert slots, so decoding will be a little slower.")
            self.blobs, self._lent, self.allocations = self.blobs[: -self._lent], 0, self.allocations + 1
        self._borrowing = decoding

    def staging(self, wave: int) -> range:
        first = self.slots + wave % 2 * self._sizes.wave_slots
        return range(first, first + self._sizes.wave_slots)

    def shed(self) -> int:
        """Returns the bytes freed."""
        return -self._resize(min(self.slots, max(self._sizes.least_slots, self.slots - self._step)))

    def regain(self) -> int:
        """Returns the bytes taken."""
        return self._resize(min(self._planned, self.slots + self._step))

    @property
    def _step(self) -> int:
        return -(-self._planned // _RESIZE_STEPS)

    def _resize(self, slots: int) -> int:
        """There is no room for two pools at once, so the contents are lost. The rates stay, and steer the refilling."""
        before = self.slots
        if slots == before:
            return 0
        self.state.clear()
        del self.blobs, self._loan
        self._link.release()
        for size in (slots, min(slots, before)):
            try:
                self._allocate(size)
                break
            except torch.OutOfMemoryError:
                continue
        else:
            self._allocate(self._sizes.least_slots)
        return (self.slots - before) * self._sizes.slot_bytes

    def _allocate(self, slots: int) -> None:
        size = self._sizes.slot_bytes
        self._loan = open_loan(self._link.device, (slots + 2 * self._sizes.wave_slots) * size, self._lent * size)
        self.blobs = self._loan.memory.view(-1, size)
        self._borrowing = False
        self.slots, self.allocations = slots, self.allocations + 1
