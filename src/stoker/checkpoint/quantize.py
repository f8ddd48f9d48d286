"""Converting a weight to a quantised format, a few rows at a time."""

import math
from collections.abc import Iterator

import numpy as np

from stoker import _native
from stoker.checkpoint.formats import FORMATS, Format
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ConfigError, ModelError

_TARGETS = ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "nvfp4")
# mistral.rs leaves out the underscore of a K-quant, and on a CPU means these by a number of bits.
_ALIASES = {"q6k": "q6_k", "q5k": "q5_k", "q4k": "q4_k", "8": "q8_0", "6": "q6_k", "5": "q5_k", "4": "q4_k"}
_SPELLINGS = {name: name for name in _TARGETS} | _ALIASES
_RUN_WEIGHTS = 1 << 19
# E4M3's largest scale times 4, not E2M1's largest code of 6, which leaves the search room.
_NVFP4_RANGE = 448 * 4


def target_format(name: str) -> Format:
    if name.lower() not in _SPELLINGS:
        raise ConfigError(f"cannot quantise to {name!r}; choose from {', '.join(_TARGETS)}, or 8, 6, 5 or 4 bits")
    return FORMATS[_SPELLINGS[name.lower()].upper()]


def row_runs(weight: Weight) -> Iterator[tuple[int, int]]:
    """Each is small enough to stay in cache as floats."""
    run = max(1, _RUN_WEIGHTS // weight.columns)
    return ((start, min(start + run, weight.rows)) for start in range(0, weight.rows, run))


def nvfp4_scale(weight: Weight) -> float:
    """The power of two that brings the groups' scales into the top of their range. Reads the whole weight."""
    largest = max(float(np.abs(weight.float_rows(*run)).max()) for run in row_runs(weight))
    return math.ldexp(1, max(-100, math.frexp(largest / _NVFP4_RANGE)[1]))


def quantized(weight: Weight, format: Format, importance: Floats | None = None, scale: float | None = None) -> Weight:
    """`importance` weighs each column's squared error. Blocks hold the values divided by `scale`."""

    def read(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start, format.row_bytes(weight.columns)), np.uint8)
        values = weight.float_rows(start, stop)
        try:
            _native.quantize(format.name, values / np.float32(scale) if scale else values, importance, out)
        except ValueError as error:
            raise ModelError(f"cannot quantise {weight.name}: {error}") from None
        return out

    row_scales = np.broadcast_to(np.float32(scale), weight.rows) if scale else None
    return Weight(weight.name, format, weight.shape, read, row_scales)
