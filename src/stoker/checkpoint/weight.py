"""A tensor that is read only when a back end asks for its rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.checkpoint.formats import FLOAT_FORMATS, FORMATS, Format
from stoker.checkpoint.grids import packed_grid

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16}


@dataclass(frozen=True, eq=False)
class Weight:
    """Rows of blocks. The last axis is the columns; all the others, flattened, are the rows.

    `read(start, stop)` returns those rows as contiguous bytes, `[stop - start, format.row_bytes(columns)]`,
    and may be called from several threads at once. Each row is multiplied by its entry in `row_scales`.
    Stored column j is column `column_order[j]` of the weight.
    """

    name: str
    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]
    row_scales: Floats | None = None
    column_order: NDArray[np.int32] | None = None

    @classmethod
    def from_floats(cls, name: str, values: NDArray[np.floating]) -> "Weight":
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
        return cls(name, FORMATS["F32"], values.shape, lambda start, stop: rows[start:stop])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def slice_rows(self, first: int, count: int) -> "Weight":
        return replace(
            self,
            shape=(count, self.columns),
            read=lambda start, stop: self.read(first + start, first + stop),
            row_scales=None if self.row_scales is None else self.row_scales[first : first + count],
        )

    def take_rows(self, order: NDArray[np.integer]) -> "Weight":
        """Row i of the result is row `order[i]`. Meant for orders that move long runs, or rows a short way."""

        def read(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            breaks = np.flatnonzero(np.diff(wanted) != 1) + 1
            if len(breaks) * 16 < len(wanted):
                return np.concatenate([self.read(int(run[0]), int(run[-1]) + 1) for run in np.split(wanted, breaks)])
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        scales = None if self.row_scales is None else self.row_scales[order]
        return replace(self, shape=(len(order), self.columns), read=read, row_scales=scales)

    def read_rows(self, rows: NDArray[np.integer]) -> "Weight":
        """As `take_rows`, for a few that lie far apart. They are read now, one by one."""
        stored = np.concatenate([self.read(row, row + 1) for row in rows.tolist()])
        return replace(self.take_rows(rows), read=lambda start, stop: stored[start:stop])

    def slice_columns(self, first: int, count: int) -> "Weight":
        """Those stored columns, which must be whole blocks. They keep the order that they have in the weight."""
        if first % self.format.block_size or count % self.format.block_size:
            raise ValueError(f"columns {first} to {first + count} of {self.name} are not whole blocks")
        span = slice(self.format.row_bytes(first), self.format.row_bytes(first + count))
        order = self.column_order
        return replace(
            self,
            shape=(*self.shape[:-1], count),
            read=lambda start, stop: np.ascontiguousarray(self.read(start, stop)[:, span]),
            column_order=None if order is None else order[first : first + count].argsort().argsort().astype(np.int32),
        )

    def transposed(self) -> "Weight":
        """Of a small matrix, which each read takes whole. Blocks cannot be turned, so quantised ones become floats."""
        plain = self.format.name in FLOAT_FORMATS and self.row_scales is None and self.column_order is None
        format = self.format if plain else FORMATS["F32"]

        def read(start: int, stop: int) -> Bytes:
            whole = self.read(0, self.rows).view(f"u{format.block_bytes}") if plain else self.floats()
            return np.ascontiguousarray(whole.T[start:stop]).view(np.uint8)

        return Weight(self.name, format, (self.columns, self.rows), read)

    def equals(self, other: "Weight") -> bool:
        runs = ((start, min(start + 256, self.rows)) for start in range(0, self.rows, 256))
        alike = (self.format, self.shape) == (other.format, other.shape)
        return alike and all(np.array_equal(self.read(*run), other.read(*run)) for run in runs)

    def float_rows(self, start: int, stop: int) -> Floats:
        values = _decode(self.format, self.read(start, stop))
        if self.row_scales is not None:
            values = values * self.row_scales[start:stop, None]
        return values if self.column_order is None else values[:, np.argsort(self.column_order)]

    def floats(self) -> Floats:
        return self.float_rows(0, self.rows).reshape(self.shape)


def _decode(format: Format, data: Bytes) -> Floats:
    if format.name == "BF16":  # by hand, as ml_dtypes takes 0.7 s to import
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if format.name in _FLOAT_TYPES:
        return np.asarray(data.view(_FLOAT_TYPES[format.name]), np.float32)
    values = np.empty((len(data), data.shape[1] // format.block_bytes * format.block_size), np.float32)
    _native.decode(format.name, packed_grid(format.name), data, values)
    return values
