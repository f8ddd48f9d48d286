"""A mixture of experts: the choice of some for each row, and their weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Floats, Weight
from stoker.graph import tiles
from stoker.graph.ops.products import gated_reference_scratch, reference_scratch
from stoker.graph.program import DeviceStep, Gating, Op, Projection, Routing, Value, Weighted


class Balance(NamedTuple):
    """Experts are chosen by sigmoid + bias, within the `kept_groups` whose two best sum highest.

    Their weights have no bias. Unless `epsilon` is None, they are divided by it plus their sum.
    """

    biases: Floats
    groups: int = 1
    kept_groups: int = 1
    epsilon: float | None = 1e-20


@dataclass(frozen=True, eq=False)
class Route(Op):
    """The experts with the highest logits, best first, and then their weights, each times its expert's scale."""

    routing: Routing
    balance: Balance | None
    scales: Floats | None

    precision = "fp32"

    @classmethod
    def of(cls, logits: Value, count: int, routing: Routing | Balance, scales: Floats | None = None) -> Self:
        if isinstance(routing, Balance):
            return cls((logits,), (logits.like(2 * count),), "sigmoid", routing, scales)
        return cls((logits,), (logits.like(2 * count),), routing, None, scales)

    def device_scratch(self, step: DeviceStep) -> int:
        return (24 * (not step.triton) + 16 * bool(self.balance)) * step.rows * self.inputs[0].width


@dataclass(frozen=True, eq=False)
class Experts(Weighted):
    """The weighted sum of the routed gated MLPs, in router order. `projections` is each one's gate, up and down.

    An expert may have its up as its gate, which is then held and multiplied once: under `relu`, that is relu².
    A row of `tallies` is an expert's `Tally.sums` for its inputs, then for its down projection's.
    """

    gating: Gating
    weigh_inputs: bool
    tallies: NDArray[np.float64] | None = None

    precision = "fp32"

    @classmethod
    def of(
        cls,
        x: Value,
        routes: Value,
        experts: Sequence[Sequence[Projection]],
        gating: Gating,
        weigh_inputs: bool = False,
    ) -> Self:
        return cls((x, routes), (x.like(),), tuple(each for expert in experts for each in expert), gating, weigh_inputs)

    @property
    def first_weight(self) -> Weight:
        """It stands for them all. A layer that runs several times has the same one each time."""
        return self.projections[0].weight

    @property
    def count(self) -> int:
        return len(self.projections) // 3

    @property
    def routed(self) -> int:
        """How many experts each row uses."""
        return self.inputs[1].width // 2

    @property
    def used_share(self) -> float:
        return self.routed / self.count

    def cpu_scratch(self) -> int:
        return self.routed * (6 * self.projections[0].weight.rows + 4 * self.outputs[0].width)

    def device_scratch(self, step: DeviceStep) -> int:
        gate, _, down = (each.weight for each in self.projections[:3])
        if step.triton:
            return experts_scratch(step, self.routed, self.count, gate.columns, gate.rows)
        held = step.rows * ((step.itemsize + 8) * self.outputs[0].width + step.itemsize * gate.rows)
        return held + max(gated_reference_scratch(gate, step), reference_scratch(down, step))  # all go to one expert


def experts_scratch(step: DeviceStep, routed: int, experts: int, hidden: int, inner: int) -> int:
    """Of Triton's grouped products."""
    uses = step.rows * routed
    activated, parts = uses * inner * step.itemsize, 4 * uses * hidden
    if tiles.by_row(step.rows, step.tensor_cores, routed=True):
        return activated + parts
    order = 12 * uses
    if step.tensor_cores:
        return order + activated + parts
    size = tiles.unpacked_group_size(uses, experts)

    def unpacking(outputs: int, columns: int, matrices: int) -> int:
        groups, run = tiles.unpacked_run(tiles.group_count(uses, experts, size), size, outputs, columns)
        return groups * ((run + size) * columns * step.itemsize + 4 * size * run * matrices)

    return order + activated + max(unpacking(inner, hidden, 2), parts + unpacking(hidden, inner, 1))
