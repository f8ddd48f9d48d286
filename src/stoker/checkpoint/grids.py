"""The grids that the IQ1, IQ2 and IQ3 formats index, as the kernels read them. `native/weights/layout.h` says how."""

import functools

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.checkpoint.formats import FORMATS

_SIGN = 8


@functools.cache
def packed_grid(format: str) -> NDArray[np.uint8]:
    """Empty for a format that has none."""
    layout = _native.Matrix(format, 1, 256, False, False).layout
    if not layout["entry"]:
        return np.empty(0, np.uint8)
    values = _grid(FORMATS[format].name)
    magnitudes = list(layout["magnitudes"].to_bytes(8, "little").rstrip(b"\0"))
    codes = np.searchsorted(magnitudes, np.abs(values)) + _SIGN * (values < 0)
    entries = np.zeros((256 << layout["high_bits"], 4), np.uint8)
    entries[: len(codes)] = codes if layout["entry"] == 4 else codes[:, :4] | codes[:, 4:] << 4
    return entries.ravel()


def _grid(format: str) -> NDArray[np.float32]:
    """[entry, column], in whole numbers."""
    from gguf import quants  # few files need it, and it is slow to import

    decoder = getattr(quants, format)
    decoder.init_grid()
    grid: NDArray[np.float32] = decoder.grid.reshape(decoder.grid_shape)
    # IQ1 shifts its values by an eighth, up or down. An index's top bit says which.
    return np.concatenate([8 * grid + 1, 8 * grid - 1]) if format.startswith("IQ1") else grid
