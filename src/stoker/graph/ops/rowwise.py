"""Operations that take each row by itself: norms, activations, sums and gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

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
    """activation(x)"""

    activation: Activation

    @classmethod
    def of(cls, x: Value, activation: Activation) -> Self:
        return cls((x,), (x.like(),), activation)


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
class SelectWanted(Op):
    """Only the rows whose results are asked for."""

    @classmethod
    def of(cls, x: Value) -> Self:
        return cls((x,), (Value(x.width, wanted=True),))


def _fp32_steps(op: Op, step: DeviceStep) -> int:
    """A reference kernel holds two fp32 copies of its rows at once, the output being part of one."""
    return 0 if step.triton else (8 - step.itemsize) * step.rows * op.outputs[0].width
