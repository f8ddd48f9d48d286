# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Starting a kernel, and reading a batch in one: its runs, and its rows of activations."""

from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Run

_FIELDS = tl.constexpr(len(Run._fields))
_ROW, _TOKENS, _POSITION, _STATE, _CAUSAL = (
    tl.constexpr(Run._fields.index(name)) for name in ("row", "tokens", "position", "state", "causal")
)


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


@triton.jit
def read_run(runs, index):
    run = runs + index * _FIELDS
    state = tl.load(run + _STATE).to(tl.int64)
    return tl.load(run + _ROW), tl.load(run + _TOKENS), tl.load(run + _POSITION), state, tl.load(run + _CAUSAL)


class Rows(NamedTuple):
    """A kernel's argument: activations that may be some columns of a wider tensor."""

    memory: Tensor
    stride: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        if x.stride(1) == 1 and x.stride(0) % 16 == 0 and x.storage_offset() * x.element_size() % 16 == 0:
            return cls(x, x.stride(0))
        return cls(aligned(x), x.shape[1])


@triton.jit
def read_stored(x, row, column, mask):
    return tl.load(x.memory + row.to(tl.int64) * x.stride + column, mask, other=0)


@triton.jit
def read_rows(x, row, column, mask):
    return read_stored(x, row, column, mask).to(tl.float32)
