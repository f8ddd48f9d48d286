"""Operations that depend on each token's position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from stoker.checkpoint.weight import Floats
from stoker.graph.program import Columns, DeviceStep, Elementwise, Op, Value


@dataclass(frozen=True, eq=False)
class AddPositions(Op):
    """x + table[position along `axis`]. The last row serves every later position."""

    table: Floats
    axis: int

    precision = "fp32"

    @classmethod
    def of(cls, x: Value, table: Floats, axis: int = 0) -> Self:
        return cls((x,), (x.like(),), table, axis)


@dataclass(frozen=True, eq=False)
class RopeAngles(Op):
    """Cosines, then sines, times `scale`. Frequency i turns with the position along `axes[i]`."""

    frequencies: Floats
    axes: tuple[int, ...]
    scale: float

    precision = "fp32"

    @classmethod
    def of(cls, frequencies: Floats, scale: float = 1.0, axes: Sequence[int] | None = None) -> Self:
        return cls((), (Value(2 * len(frequencies)),), frequencies, tuple(axes or [0] * len(frequencies)), scale)


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotates the first `angles.width` values of each head: half against half, or neighbours if `interleaved`."""

    head_size: int
    interleaved: bool

    precision = "activations"

    @classmethod
    def of(cls, x: Value, angles: Value, head_size: int, interleaved: bool = False) -> Self:
        return cls((x, angles), (x.like(),), head_size, interleaved)

    def device_scratch(self, step: DeviceStep) -> int:
        return 0 if step.triton else 4 * step.rows * self.outputs[0].width

    @property
    def split_alike(self) -> tuple[Value, ...]:
        return self.inputs[0], self.outputs[0]

    def on_rank(self, own: Mapping[Value, Columns]) -> Self | None:
        columns = own[self.outputs[0]]
        return self if columns[0] % self.head_size == len(columns) % self.head_size == 0 else None


@dataclass(frozen=True, eq=False)
class ScaleByPosition(Elementwise):
    """x * (1 + strength * log(n)), where n is 1 + (position + shift) // period.

    If it is `smooth`, n is max(1, (position + shift) / period).
    """

    strength: float
    period: int
    shift: int
    smooth: bool

    precision = "activations"

    @classmethod
    def of(cls, x: Value, strength: float, period: int, shift: int, smooth: bool = False) -> Self:
        return cls((x,), (x.like(),), strength, period, shift, smooth)

    def device_scratch(self, step: DeviceStep) -> int:
        return 4 * step.rows * self.outputs[0].width
