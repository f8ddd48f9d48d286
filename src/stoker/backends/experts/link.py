"""The way from host memory to one device: its streams, events and pinned memory."""

import time
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from stoker.backends.experts import lookup
from stoker.checkpoint.weight import Bytes

Copies = Sequence[tuple[Tensor, Tensor]]
"""Each a target and its source."""
Mark = Any
"""A point in a stream's work. Only the link that made it can read it."""

_PORTABLE_AND_MAPPED = 3


class _Deferred:
    def __init__(self, time: float, copies: Copies = ()) -> None:
        self.time, self.copies = time, copies


class DeviceLink:
    """For a device with no streams, such as the CPU standing for a GPU.

    A copy that a GPU would make in the background is put off until it is waited for, so a missing wait shows here too.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.gathers = self.device.type == "cpu"  # whether the device can read pinned memory by itself
        self.look_up, self.gather = lookup.look_up, lookup.gather

    def selected(self) -> AbstractContextManager[object]:
        """Everything else is called within it."""
        return nullcontext()

    def now(self) -> float:
        return time.perf_counter()

    def pin(self, memory: Bytes) -> bool:
        """False if the system refuses."""
        return True

    def unpin(self, memory: Bytes) -> None:
        pass

    def buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Host memory for transfers."""
        return torch.zeros(size, dtype=dtype, device="cpu")

    def mark(self) -> Mark:
        """After all that the device has been given to compute."""
        return _Deferred(self.now())

    def copy(self, copies: Copies) -> None:
        """To the device, in turn with its computing."""
        for target, source in copies:
            target.copy_(source)

    def send(self, copies: Copies, after: Mark) -> Mark:
        """To the device, beside its computing."""
        return _Deferred(self.now(), copies)

    def download(self, copies: Copies) -> Mark:
        return _Deferred(self.now(), [(target, source.clone()) for target, source in copies])

    def device_waits(self, mark: Mark) -> None:
        DeviceLink.copy(self, mark.copies)
        mark.copies = ()

    def host_waits(self, mark: Mark) -> None:
        DeviceLink.device_waits(self, mark)

    def seconds(self, start: Mark, end: Mark) -> float | None:
        """None until the device has reached `end`. It never waits."""
        return float(end.time - start.time)

    def release(self) -> None:
        """Waits for the device, and gives the system what tensors have freed."""


class CudaLink(DeviceLink):
    def __init__(self, device: str, triton: bool) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(self.device)
        self._pinned: dict[int, weakref.finalize[..., CudaLink]] = {}
        if triton:
            from stoker.backends.experts import triton_kernels

            self.gathers, self.look_up, self.gather = True, triton_kernels.look_up, triton_kernels.gather

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def pin(self, memory: Bytes) -> bool:
        if int(_runtime().cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE_AND_MAPPED)):
            self._forget_error()
            return False
        # The finaliser keeps the memory mapped for as long as the driver knows of it.
        unpin = self._pinned[memory.ctypes.data] = weakref.finalize(self, _unregister, memory)
        unpin.atexit = False
        return True

    def unpin(self, memory: Bytes) -> None:
        self._pinned.pop(memory.ctypes.data)()

    def buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        try:
            return torch.zeros(size, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError:  # copies then wait, but are still right
            self._forget_error()
            return super().buffer(size, dtype)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def copy(self, copies: Copies) -> None:
        for target, source in copies:
            target.copy_(source, non_blocking=True)

    def send(self, copies: Copies, after: Mark) -> Mark:
        self._side.wait_event(after)
        with torch.cuda.stream(self._side):
            return self.download(copies)

    def download(self, copies: Copies) -> Mark:
        self.copy(copies)
        return self.mark()

    def device_waits(self, mark: Mark) -> None:
        torch.cuda.current_stream(self.device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float | None:
        return start.elapsed_time(end) / 1000 if end.query() else None

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def _forget_error(self) -> None:
        """The runtime keeps a refusal as its last error, and torch would raise it at the next launch."""
        with suppress(RuntimeError):
            torch.ones(1, device=self.device).add_(1)


def _runtime() -> Any:
    return torch.cuda.cudart()


def _unregister(memory: Bytes) -> None:
    _runtime().cudaHostUnregister(memory.ctypes.data)


def open_link(device: str, triton: bool) -> DeviceLink:
    return CudaLink(device, triton) if device.startswith("cuda") else DeviceLink(device)
