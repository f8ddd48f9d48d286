"""The processes that train together, as accelerate finds them."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, reduce

from stoker.errors import ConfigError

T = TypeVar("T")


class Team:
    """Each holds the whole model and takes a share of every step, so their number changes no result but by rounding."""

    def __init__(self, device: str, threads: int | None) -> None:
        state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available())
        if threads:
            torch.set_num_threads(threads)
        self.size: int = state.num_processes
        self.index: int = state.process_index
        self.device: torch.device = state.device if device in ("auto", "cuda") else torch.device(device)
        if self.size > 1 and ":" in device:
            raise ConfigError(f"several processes cannot share {device}; choose their GPUs with CUDA_VISIBLE_DEVICES")
        wanted, found = device.partition(":")[0], torch.accelerator.current_accelerator(check_available=True)
        if wanted not in ("auto", "cpu", found and found.type):
            raise ConfigError(f"device is {device}, but PyTorch finds none; `stoker doctor` says why")

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index * len(items) // self.size : (self.index + 1) * len(items) // self.size]

    def add_up(self, values: torch.Tensor) -> None:
        if self.size > 1:
            values.copy_(reduce(values, "sum"))

    def gather(self, items: list[T]) -> list[T]:
        return list(gather_object(items)) if self.size > 1 else items

    def from_leader(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            broadcast_object_list(values)
        return values[0]
