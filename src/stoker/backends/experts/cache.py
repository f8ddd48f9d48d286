"""One device's memory for experts: slots that decoding fills, and staging buffers that prefill passes through."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.experts.link import DeviceLink
from stoker.backends.experts.lookup import CacheState
from stoker.planning.experts import ExpertSizes
from stoker.system.memory import round_up

_SEGMENT = 2 << 20  # PyTorch asks the driver for multiples of this
log = logging.getLogger("stoker")
_RESIZE_STEPS = 4


class Loan:
    """`memory` has `own` bytes and then `lent` more, which may be used only between `take` and `give_back`.

    This one is for a device that stands for a GPU. It spoils what it gives back, as activations would.
    """

    def __init__(self, device: torch.device, own: int, lent: int) -> None:
        self.memory, self._own = torch.zeros([own + lent], dtype=torch.uint8, device=device), own

    def take(self) -> bool:
        """False if the memory is in other use."""
        return True

    def give_back(self) -> None:
        self.memory[self._own :] = 0xFF


class CudaLoan(Loan):
    """Slots must be one array at an address that graphs can keep, and activations come from PyTorch's allocator.

    So both parts are cut from one of its segments, and the lent part is a block that is freed and allocated again.
    """

    def __init__(self, device: torch.device, own: int, lent: int) -> None:
        self._device, self._size = device, round_up(own + lent, _SEGMENT) - own
        torch.cuda.empty_cache()
        self._allocate(own + self._size)  # freed at once, and then the best fit for each part in turn
        first = self._allocate(own).zero_()
        self._address = first.data_ptr() + own
        self._held: Tensor | None = None
        self.memory = torch.as_tensor(_Span(first, own + lent), device=device)

    def take(self) -> bool:
        torch.cuda.synchronize(self._device)  # a failed prompt may have left copies to the staging buffers running
        try:
            block = self._allocate(self._size)
        except torch.OutOfMemoryError:
            return False
        self._held = block if block.data_ptr() == self._address else None
        return self._held is not None

    def give_back(self) -> None:
        # cuBLAS takes a workspace for good when a thread first uses it, which must not be in the lent part.
        square = torch.ones(16, 16, dtype=torch.float16, device=self._device)
        functional.linear(square @ square, square, square[0])
        self._held = None

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


class _Span:
    """More bytes than `first` has, from its start. A tensor that is made from it keeps `first` alive."""

    def __init__(self, first: Tensor, size: int) -> None:
        self._first = first
        self.__cuda_array_interface__ = first.__cuda_array_interface__ | {"shape": (size,)}


def open_loan(device: torch.device, own: int, lent: int) -> Loan:
    return (CudaLoan if device.type == "cuda" and lent else Loan)(device, own, lent)


class DeviceCache:
    """The rows of `blobs` are `slots` slots, then two staging buffers. There are no slots, or enough for a layer.

    Then come `lent` rows in the memory that only prompts need. With any, every row is a slot while decoding.
    """

    blobs: Tensor
    slots: int
    _borrowing: bool

    def __init__(self, link: DeviceLink, sizes: ExpertSizes, slots: int, lent: int = 0) -> None:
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
