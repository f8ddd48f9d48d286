"""One device: copies to and from it, and what its failures mean."""

import logging
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import EngineError
from stoker.system.memory import round_up, untouched

log = logging.getLogger("stoker")

Words = NDArray[np.int32] | NDArray[np.float32]

_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")
_MOST_PINNED_WORDS = 1 << 22  # torch never gives pinned memory back
_ALIGNED_WORDS = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class Parcel:
    """Arrays of four-byte numbers, joined so that they cross in one copy."""

    def __init__(self, arrays: Sequence[Words]) -> None:
        self._arrays = arrays
        *self._starts, self.size = accumulate((round_up(each.size, _ALIGNED_WORDS) for each in arrays), initial=0)

    def write(self, words: NDArray[np.int32]) -> None:
        for start, array in zip(self._starts, self._arrays, strict=True):
            words[start : start + array.size] = array.reshape(-1).view(np.int32)

    def open(self, words: Tensor) -> list[Tensor]:
        floats = words.view(torch.float32)
        return [
            (floats if array.dtype == np.float32 else words)[start : start + array.size].view(array.shape)
            for start, array in zip(self._starts, self._arrays, strict=True)
        ]


class Device:
    def __init__(self, name: str) -> None:
        self.place = torch.device("cuda:0" if name == "cuda" else name)
        self.is_cuda = self.place.type == "cuda"
        self._pins = self.is_cuda
        if self.is_cuda:  # by default, cuBLAS may keep partial sums in 16 bits
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.place)

    def reserve(self, shape: Sequence[int]) -> Tensor:
        """Bytes. On a GPU they are written now, so that a driver that pages has to find them."""
        if self.place.type == "cpu":
            return torch.from_numpy(untouched(math.prod(shape))).view(*shape)
        return self.empty(shape, torch.uint8).zero_()

    def constant(self, array: NDArray[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(dtype).to(self.place)

    def send(self, parcel: Parcel) -> list[Tensor]:
        words = self.empty([parcel.size], torch.int32)
        self.write(parcel, words)
        return parcel.open(words)

    def write(self, parcel: Parcel, words: Tensor) -> None:
        """Does not wait. Torch hands out the same pinned buffer again once the copy from it is done."""
        staging = self._staging(parcel.size)
        parcel.write(staging.numpy())
        words[: parcel.size].copy_(staging, non_blocking=self._pins)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy of four-byte numbers, and returns what waits for it, but not for any later work."""
        if not self._pins or tensor.numel() > _MOST_PINNED_WORDS:
            array = self.fetch(tensor)
            return lambda: array
        host = self._staging(tensor.numel()).view(tensor.dtype).view(tensor.shape)
        host.copy_(tensor, non_blocking=self._pins)
        arrived = self.mark()

        def wait() -> NDArray[Any]:
            arrived()
            return host.numpy().copy()

        return wait

    def mark(self) -> Callable[[], None]:
        """Returns what waits for all that the device has been given so far."""
        if not self.is_cuda:
            return self.synchronize
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.cpu().numpy()

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.place)
        elif self.place.type == "mps":
            torch.mps.synchronize()

    def empty_cache(self) -> int:
        """Returns the bytes that went back to the driver."""
        if self.place.type == "cpu":
            return 0
        held: Callable[[], int] = (
            (lambda: torch.cuda.memory_reserved(self.place)) if self.is_cuda else torch.mps.driver_allocated_memory
        )
        before = held()
        (torch.cuda if self.is_cuda else torch.mps).empty_cache()
        return before - held()

    def current(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs launch on the thread's current device, wherever their tensors are."""
        return torch.cuda.device(self.place) if self.is_cuda else nullcontext()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Makes it current. Raises `MemoryError` if it is full, and `EngineError` if it can run nothing more."""
        try:
            with self.current():
                yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            try:
                self.synchronize()
            except RuntimeError:
                raise EngineError(f"{self.place} has failed, and needs a new process: {cause}") from error
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            raise MemoryError(f"{self.place} is out of memory: {cause}") from None

    def _staging(self, size: int) -> Tensor:
        if self._pins:
            try:
                return torch.empty(size, dtype=torch.int32, pin_memory=True)
            except RuntimeError:
                self.synchronize()  # a failed device is not a refusal
                self._pins = False
                log.warning(
                    "No more memory can be pinned, so copies to %s will wait; lower --pinned-memory.", self.place
                )
        return torch.empty(size, dtype=torch.int32)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)
