"""Converting a weight to a quantised format, a few rows at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker import _native
from stoker.checkpoint.formats import FORMATS, Format
from stoker.checkpoint.rounding import ROUNDED_FORMATS, round_rows
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ConfigError, ModelError

_OWN_MIXES = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "NVFP4")
# Each with the format of most of its matrices.
_LLAMA_CPP_MIXES = {
    **{name: name[:4] for name in ("Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S")},
    **{name: name for name in ("Q2_K", "Q5_1", "Q5_0", "Q4_1", "IQ4_NL", "IQ4_XS", "F16", "BF16", "F32")},
    "MXFP4_MOE": "MXFP4",
}
# mistral.rs leaves out the underscore of a K-quant, and on a CPU means these by a number of bits.
_ALIASES = {"Q6K": "Q6_K", "Q5K": "Q5_K", "Q4K": "Q4_K", "8": "Q8_0", "6": "Q6_K", "5": "Q5_K", "4": "Q4_K"}
_ALIASES["Q3_K"] = "Q3_K_M"  # as in llama.cpp
_READ_ONLY = re.compile(r"IQ[123]_(XXS|XS|S|M)|TQ[12]_0|Q[12]_0|Q2_K_S")
_RUN_WEIGHTS = 1 << 19
# E4M3's largest scale times 4, not E2M1's largest code of 6, which leaves the search room.
_NVFP4_RANGE = 448 * 4


@dataclass(frozen=True)
class Target:
    """What `--to` or `--quant` names: a mix of formats, in which most matrices take `format`."""

    name: str
    format: Format
    calibrated: bool = False  # llama.cpp's mixes depend on it

    @property
    def follows_llama_cpp(self) -> bool:
        return self.name in _LLAMA_CPP_MIXES

    @property
    def uses_importance(self) -> bool:
        return self.format.quantized and self.format.name not in ("Q8_0", "MXFP4")


def target_format(name: str) -> Target:
    known = _ALIASES.get(name.upper(), name.upper())
    if known in (names := (*_OWN_MIXES, *_LLAMA_CPP_MIXES)):
        return Target(known, FORMATS[_LLAMA_CPP_MIXES.get(known, known)])
    cause = ", which llama-quantize writes and stoker does not" if _READ_ONLY.fullmatch(known) else ""
    choices = f"{', '.join(names).lower()}, or 8, 6, 5 or 4 bits"
    raise ConfigError(f"cannot quantise to {name!r}{cause}; choose from {choices}")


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
        values = weight.float_rows(start, stop)
        try:
            if format.name in ROUNDED_FORMATS:
                return round_rows(format, values, importance)
            out = np.empty((stop - start, format.row_bytes(weight.columns)), np.uint8)
            _native.quantize(format.name, values / np.float32(scale) if scale else values, importance, out)
        except ValueError as error:
            raise ModelError(f"cannot quantise {weight.name}: {error}") from None
        return out

    row_scales = np.broadcast_to(np.float32(scale), weight.rows) if scale else None
    return Weight(weight.name, format, weight.shape, read, row_scales)
