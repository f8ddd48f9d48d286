# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Reading a batch in a kernel: its runs, and its rows of activations."""

from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Run
from stoker.backends.torch.triton.launch import aligned

_FIELDS = tl.constexpr(len(Run._fields))
_ROW, _TOKENS, _POSITION, _STATE, _CAUSAL = (
    tl.constexpr(Run._fields.index(name)) for name in ("row", "tokens", "position", "state", "causal")
)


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
