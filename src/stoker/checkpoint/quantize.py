"""Converting a weight to a quantised format, a few rows at a time."""

import numpy as np

from stoker import _native
from stoker.checkpoint.formats import FORMATS, Format
from stoker.checkpoint.weight import Bytes, Weight
from stoker.errors import ConfigError, ModelError

_TARGETS = ("q8_0", "q4_0")


def target_format(name: str) -> Format:
    if name.lower() not in _TARGETS:
        raise ConfigError(f"cannot quantise to {name!r}; choose from {', '.join(_TARGETS)}")
    return FORMATS[name.upper()]


def quantized(weight: Weight, format: Format) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start, format.row_bytes(weight.columns)), np.uint8)
        values = weight.float_rows(start, stop)
        try:
            _native.quantize(format.name, values, None, out)
        except ValueError as error:
            raise ModelError(f"cannot quantise {weight.name}: {error}") from None
        return out

    return Weight(weight.name, format, weight.shape, read)
