"""Where the parts of a packed matrix lie. `native/weights/layout.h` describes the bytes, which every back end reads."""

from dataclasses import dataclass
from typing import Literal, Self

from stoker import _native


@dataclass(frozen=True)
class MatrixLayout:
    element: Literal["integer", "f32", "f16", "bf16", "f8"]
    bits: int
    bias: int
    codebook: Literal["none", "fp4", "non_linear", "grid"]
    block: int
    group: int
    scales: Literal["none", "half", "half_offset", "half_zero", "signed", "nibbles", "six_bit", "e8m0", "e4m3", "odd"]
    offsets: bool
    halves: int
    bytes: int
    entry: int
    high_bits: int
    magnitudes: int
    divisor: int
    plain_strips: int
    trits: bool = False

    @property
    def low_bits(self) -> int:
        return 8 if self.bits == 8 else 4 if self.bits >= 4 else min(self.bits, 2)

    @property
    def scale_bytes(self) -> int:
        """Of a grid layout's byte fields, those before the indices' high bits."""
        return self.block // self.group // 2

    @property
    def grid_bytes(self) -> int:
        return 1024 << self.high_bits if self.entry else 0

    @property
    def header_bytes(self) -> int:
        return _native.PANEL_ROWS * (2 * self.halves + self.bytes)

    @property
    def block_bytes(self) -> int:
        bits = self.block * self.bits + 32 * self.plain_strips * (4 - self.bits)
        return self.header_bytes + _native.PANEL_ROWS * bits // 8


@dataclass(frozen=True)
class Packed:
    """Places are in bytes, from the start of the memory or blob that holds it. Row scales and biases are floats."""

    layout: MatrixLayout
    rows: int
    columns: int
    panels_at: int
    scales_at: int | None
    biases_at: int | None

    @classmethod
    def of(cls, matrix: _native.Matrix, rows: int, columns: int, at: int = 0) -> Self:
        scales_at = at + matrix.scales_at if matrix.biases_at > matrix.scales_at else None
        biases_at = at + matrix.biases_at if matrix.nbytes > matrix.biases_at else None
        return cls(MatrixLayout(**matrix.layout), rows, columns, at, scales_at, biases_at)

    @property
    def panel_bytes(self) -> int:
        return self.columns // self.layout.block * self.layout.block_bytes

    @property
    def grid_at(self) -> int:
        """Where the panels end."""
        return self.panels_at + -(-self.rows // _native.PANEL_ROWS) * self.panel_bytes
