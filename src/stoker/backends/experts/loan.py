"""Memory that holds expert slots while replies are decoded, and a prompt's activations at other times."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.system.memory import round_up

_SEGMENT = 2 << 20  # PyTorch asks the driver for multiples of this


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
