"""Products with matrices of weights. `shard.py` cuts these by rows or by columns, as the values around them ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Weight
from stoker.graph import limits, tiles
from stoker.graph.ops.rowwise import Gate
from stoker.graph.program import DeviceStep, Gating, Op, Projection, Value, Weighted


@dataclass(frozen=True, eq=False)
class Embed(Weighted):
    """Each token's row of a table, times `scale`."""

    scale: float

    precision = "fp32"

    @classmethod
    def of(cls, table: Projection, scale: float = 1.0) -> Self:
        return cls((), (Value(table.weight.columns),), (table,), scale)

    @property
    def used_share(self) -> float:
        return 0.0

    def device_scratch(self, step: DeviceStep) -> int:
        return 0 if step.triton else 9 * min(16 * step.rows * self.outputs[0].width, limits.UNPACKED_WEIGHTS)


@dataclass(frozen=True, eq=False)
class Linear(Weighted):
    """Each projection of one input."""

    @classmethod
    def of(cls, x: Value, *projections: Projection) -> Self:
        return cls((x,), tuple(x.like(each.weight.rows) for each in projections), projections)

    def device_scratch(self, step: DeviceStep) -> int:
        if step.triton:
            return _reordered_input(self, step) + _triton_scratch(self, step, gated=False)
        return _reordered_input(self, step) + max(reference_scratch(each.weight, step) for each in self.projections)


@dataclass(frozen=True, eq=False)
class GatedLinear(Weighted):
    """activation(gate(x)) * up(x)"""

    gating: Gating

    @classmethod
    def of(cls, x: Value, gate: Projection, up: Projection, gating: Gating) -> Self:
        return cls((x,), (x.like(gate.weight.rows),), (gate, up), gating)

    def unfused(self) -> tuple[Linear, Gate]:
        halves = self.outputs[0].like(), self.outputs[0].like()
        return Linear(self.inputs, halves, self.projections), Gate(halves, self.outputs, self.gating)

    def device_scratch(self, step: DeviceStep) -> int:
        gate, values = self.projections[0].weight, step.rows * self.outputs[0].width
        dense = is_dense(gate, step.itemsize)  # then it runs unfused, and holds both halves
        held = _reordered_input(self, step) or dense * 2 * values * step.itemsize
        if step.triton:
            return held + _triton_scratch(self, step, gated=True)
        return held + ((8 - step.itemsize) * values if dense else gated_reference_scratch(gate, step))


@dataclass(frozen=True, eq=False)
class HeadLinear(Weighted):
    """Each head of the input, through a projection of its own. A device holds them as one stack of floats."""

    @classmethod
    def of(cls, x: Value, projections: Sequence[Projection]) -> Self:
        return cls((x,), (x.like(sum(each.weight.rows for each in projections)),), tuple(projections))

    def device_scratch(self, step: DeviceStep) -> int:
        return step.rows * step.itemsize * (self.inputs[0].width + self.outputs[0].width)


@dataclass(frozen=True, eq=False)
class LowRank(Op):
    """Adds `up @ down @ inputs[0]` to `inputs[1]` in place, with the `(down, up)` of each row's own adapter."""

    adapters: tuple[tuple[Projection, Projection] | None, ...]

    precision = "activations"

    @property
    def adapter_matrices(self) -> list[Projection]:
        return [each for pair in self.adapters if pair for each in pair]

    def device_scratch(self, step: DeviceStep) -> int:
        ranks = sum(pair[0].weight.rows for pair in self.adapters if pair)
        held = step.rows * step.itemsize * (self.outputs[0].width + 2 * ranks)
        weights = [each.weight for each in self.adapter_matrices] if step.triton else []
        return held + max((linear_scratch(step, each.rows, each.columns, gated=False) for each in weights), default=0)


@dataclass(frozen=True, eq=False)
class Tally(Op):
    """For calibration. Counts its input's rows in `sums[0]`, and adds each column's squares to the rest."""

    sums: NDArray[np.float64]


def is_dense(weight: Weight, itemsize: int) -> bool:
    """Whether cuBLAS can multiply it as it is stored, with activations of that size."""
    return itemsize == 2 and weight.format.name in ("F16", "BF16") and weight.row_scales is None


def linear_scratch(step: DeviceStep, outputs: int, columns: int, gated: bool) -> int:
    """Of Triton's product with a packed matrix."""
    if tiles.by_row(step.rows, step.tensor_cores, routed=False):
        return 0
    if step.tensor_cores:
        splits = tiles.dot_tile(step.rows, outputs, columns, gated, routed=False).splits
        return 4 * step.rows * splits * outputs if splits > 1 else 0
    _, run = tiles.unpacked_run(1, step.rows, outputs, columns)
    return run * (columns * step.itemsize + 4 * step.rows * (1 + gated))


def reference_scratch(weight: Weight, step: DeviceStep) -> int:
    """A run of panels as codes and twice as floats, or once beside its sums."""
    return _unpacked_rows(weight) * max(9 * weight.columns, 4 * weight.columns + 4 * step.rows)


def gated_reference_scratch(weight: Weight, step: DeviceStep) -> int:
    """A run's gates beside the second product, or both beside two fp32 steps of the activation."""
    values = _unpacked_rows(weight) * step.rows
    return max(step.itemsize * values + reference_scratch(weight, step), (2 * step.itemsize + 8) * values)


def _unpacked_rows(weight: Weight) -> int:
    return min(weight.rows, max(16, limits.UNPACKED_WEIGHTS // weight.columns))


def _triton_scratch(op: Weighted, step: DeviceStep, gated: bool) -> int:
    packed = [each.weight for each in op.projections if not is_dense(each.weight, step.itemsize)]
    return max((linear_scratch(step, each.rows, each.columns, gated) for each in packed), default=0)


def _reordered_input(op: Weighted, step: DeviceStep) -> int:
    return 0 if op.projections[0].weight.column_order is None else step.rows * op.inputs[0].width * step.itemsize
