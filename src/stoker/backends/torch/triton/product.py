# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""What a matrix product is given, and how its sums become results. Plain and routed products share every kernel.

A product has one result for each use. A plain one has a use for each row of its input. In a routed one, each use names
the slot of its expert, and `share` consecutive uses read the same row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.kernels import Weights
from stoker.backends.torch.triton.panels import Matrix, row_biases
from stoker.backends.torch.triton.rowwise import activate
from stoker.graph.program import Gating


class Product(NamedTuple):
    x: Tensor
    weights: Weights
    up: Weights | None = None
    gating: Gating | None = None
    share: int = 1
    input_scales: Tensor | None = None  # [use]

    @property
    def matrices(self) -> tuple[Matrix, Matrix | None]:
        return Matrix.of(*self.weights), self.up and Matrix.of(*self.up)

    @property
    def constants(self) -> dict[str, object]:
        return {"L": self.weights.packed.layout, "UP_L": self.up and self.up.packed.layout, "GATING": self.gating}


class Groups(NamedTuple):
    """Uses in order of their slots. A group is the first few, from its start, that have the same slot."""

    slots: Tensor
    uses: Tensor
    starts: Tensor  # -1 for a group that is not needed


@triton.jit
def members(groups, start, total, first, ROWS: tl.constexpr):
    """A group's slot, its uses from the `first`, and which of those exist."""
    place = start + first + tl.arange(0, ROWS)
    slot = tl.load(groups.slots + start)
    present = tl.load(groups.slots + place, place < total, other=-1) == slot
    return slot.to(tl.int64), tl.load(groups.uses + place, present, other=0), present


@triton.jit
def finish(sums, ups, matrix, up, slot, outputs, input_scales, uses, present, biased, GATING: tl.constexpr):
    """Sums are [use, output], and have their rows' scales."""
    if input_scales is not None:
        factors = tl.load(input_scales + uses, present, other=0)[:, None]
        sums *= factors
        ups *= factors
    sums += tl.where(biased, row_biases(matrix, slot, outputs), 0.0)[None, :]
    if up is not None:
        sums = activate(sums, ups + row_biases(up, slot, outputs)[None, :], GATING)
    return sums
