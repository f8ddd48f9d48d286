"""One device's memory for experts: slots that decoding fills, and staging buffers that prefill passes through."""

import torch
from torch import Tensor

from stoker.placement.experts.link import Link
from stoker.placement.experts.lookup import CacheState
from stoker.placement.experts.sizes import ExpertSizes

_RESIZE_STEPS = 4


class DeviceCache:
    """The rows of `blobs` are `slots` slots, then two staging buffers. There are no slots, or enough for a layer."""

    def __init__(self, link: Link, sizes: ExpertSizes, slots: int) -> None:
        self._link, self._sizes, self._planned = link, sizes, slots
        self.state = CacheState.empty(sizes.counts, slots, link.device)
        self.allocations = 0
        self._allocate(slots)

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
        del self.blobs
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
        shape = slots + 2 * self._sizes.wave_slots, self._sizes.slot_bytes
        self.blobs: Tensor = torch.zeros(shape, dtype=torch.uint8, device=self._link.device)
        self.slots, self.allocations = slots, self.allocations + 1
