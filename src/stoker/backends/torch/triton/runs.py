# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Reading `DeviceBatch.runs`."""

import triton
import triton.language as tl

from stoker.backends.torch.kernels import Run

_FIELDS = tl.constexpr(len(Run._fields))
_ROW, _TOKENS, _POSITION, _STATE, _CAUSAL = (
    tl.constexpr(Run._fields.index(name)) for name in ("row", "tokens", "position", "state", "causal")
)


@triton.jit
def read_run(runs, index):
    run = runs + index * _FIELDS
    state = tl.load(run + _STATE).to(tl.int64)
    return tl.load(run + _ROW), tl.load(run + _TOKENS), tl.load(run + _POSITION), state, tl.load(run + _CAUSAL)
