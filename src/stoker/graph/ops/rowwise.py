"""Operations that take each row by itself: norms, activations, sums and gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.graph.program import Activation, Columns, DeviceStep, Elementwise, Gating, Op, Value


@dataclass(frozen=True, eq=False)
class RmsNorm(Op):
    """Normalises each run of `len(weight)` values by itself, so a short weight gives a norm for each head."""

    weight: Floats
    epsilon: float

    precision = "activations"

    @classmethod
    def of(cls, x: Value, weight: Floats, epsilon: float) -> Self:
        return cls((x,), (x.like(),), weight, epsilon)

    def device_scratch(self, step: DeviceStep) -> int:
        return _fp32_steps(self, step)

    @property
    def split_alike(self) -> tuple[Value, ...]:
        return self.inputs[0], self.outputs[0]

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        columns, run = own[self.outputs[0]], len(self.weight)
        return self if columns[0] % run == len(columns) % run == 0 else None


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    """(x - mean) / deviation * weight + bias"""

    weight: Floats
    bias: Floats
    epsilon: float

    precision = "fp32"  # in most encoders it is the residual stream

    @classmethod
    def of(cls, x: Value, weight: Floats, bias: Floats, epsilon: float) -> Self:
        return cls((x,), (x.like(),), weight, bias, epsilon)


@dataclass(frozen=True, eq=False)
class Activate(Elementwise):
    """activation(x). `tanh` is a soft cap: limit * tanh(x / limit)."""

    activation: Activation
    limit: float

    @classmethod
    def of(cls, x: Value, activation: Activation, limit: float = 0.0) -> Self:
        return cls((x,), (x.like(),), activation, limit)


@dataclass(frozen=True, eq=False)
class Scale(Elementwise):
    """Each column times its factor."""

    factors: Floats

    @classmethod
    def of(cls, x: Value, factors: Floats | float) -> Self:
        return cls((x,), (x.like(),), np.full(x.width, factors, np.float32))

    def device_scratch(self, step: DeviceStep) -> int:
        return 4 * step.rows * self.outputs[0].width

    def on_rank(self, own: Mapping[Value, Columns]) -> Self:
        return replace(self, factors=self.factors[own[self.outputs[0]]])


@dataclass(frozen=True, eq=False)
class Clamp(Elementwise):
    """min(max(x, least), most)"""

    least: float
    most: float

    @classmethod
    def of(cls, x: Value, least: float, most: float) -> Self:
        return cls((x,), (x.like(),), least, most)


@dataclass(frozen=True, eq=False)
class ClipLength(Op):
    """Shortens each run of `size` values that is longer than `limit`."""

    size: int
    limit: float

    @classmethod
    def of(cls, x: Value, size: int, limit: float) -> Self:
        return cls((x,), (x.like(),), size, limit)

    def device_scratch(self, step: DeviceStep) -> int:
        return 8 * step.rows * self.outputs[0].width


@dataclass(frozen=True, eq=False)
class Add(Op):
    """a + b * scale"""

    scale: float

    precision = "fp32"

    @classmethod
    def of(cls, a: Value, b: Value, scale: float = 1.0) -> Self:
        return cls((a, b), (a.like(),), scale)

    def keeps_partial(self, partial: Sequence[bool]) -> bool:
        return all(partial)


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """activation(gates) * x. One gate may serve a whole row."""

    gating: Gating

    precision = "activations"

    @classmethod
    def of(cls, gates: Value, x: Value, gating: Gating) -> Self:
        return cls((gates, x), (x.like(),), gating)

    def device_scratch(self, step: DeviceStep) -> int:
        return _fp32_steps(self, step)

    @property
    def split_alike(self) -> tuple[Value, ...]:
        return tuple(value for value in (*self.inputs, *self.outputs) if value.width == self.outputs[0].width)

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        return self

    def keeps_partial(self, partial: Sequence[bool]) -> bool:
        return list(partial) == [False, True] and self.gating.is_linear


@dataclass(frozen=True, eq=False)
class Dot(Op):
    """The product of each of `count` runs of a with the same run of b."""

    precision = "fp32"

    @classmethod
    def of(cls, a: Value, b: Value, count: int) -> Self:
        return cls((a, b), (a.like(count),))

    def device_scratch(self, step: DeviceStep) -> int:
        return 8 * step.rows * self.inputs[0].width


@dataclass(frozen=True, eq=False)
class SumParts(Op):
    """The sum of the `count` equal parts of a row."""

    @classmethod
    def of(cls, x: Value, count: int) -> Self:
        return cls((x,), (x.like(x.width // count),))


@dataclass(frozen=True, eq=False)
class SoftmaxMix(Op):
    """The mean of its inputs, weighted by the softmax of their products with `query`."""

    query: Floats

    precision = "fp32"

    @classmethod
    def of(cls, inputs: Sequence[Value], query: Floats) -> Self:
        return cls(tuple(inputs), (inputs[0].like(),), query)

    def device_scratch(self, step: DeviceStep) -> int:
        return (4 + step.itemsize) * step.rows * sum(value.width for value in self.inputs)


@dataclass(frozen=True, eq=False)
class Arrange(Op):
    """Column i is column `order[i]` of the inputs, side by side. So it slices, joins and repeats."""

    order: Columns

    @classmethod
    def of(cls, *inputs: Value, order: Columns | None = None) -> Self:
        order = np.arange(sum(value.width for value in inputs)) if order is None else order.ravel()
        return cls(inputs, (inputs[0].like(len(order)),), order)

    def device_scratch(self, step: DeviceStep) -> int:
        return 4 * step.rows * sum(value.width for value in self.inputs) * (len(self.inputs) > 1)


@dataclass(frozen=True, eq=False)
class SelectWanted(Op):
    """Only the rows whose results are asked for."""

    @classmethod
    def of(cls, x: Value) -> Self:
        return cls((x,), (Value(x.width, wanted=True),))


def _fp32_steps(op: Op, step: DeviceStep) -> int:
    """A reference kernel holds two fp32 copies of its rows at once, the output being part of one."""
    return 0 if step.triton else (8 - step.itemsize) * step.rows * op.outputs[0].width
