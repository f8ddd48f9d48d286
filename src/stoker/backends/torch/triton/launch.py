"""Starting a kernel."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **constants: object) -> None:
    """Runs on its first argument's device. By itself, Triton takes the current device, wherever the tensors are."""
    if 0 in grid:
        return
    first = arguments[0]
    elsewhere = first.is_cuda and first.device.index != torch.cuda.current_device()
    with torch.cuda.device(first.device) if elsewhere else nullcontext():
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # off by default from Triton 3.10


def aligned(x: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as Triton would compile anew for a slice that is not."""
    if x.is_contiguous() and x.storage_offset() * x.element_size() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
