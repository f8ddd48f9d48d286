"""How each tensor is stored: copied, repacked without loss, rounded, or as floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.formats import FORMATS, GGUF_FORMATS, Format
from stoker.checkpoint.quantize import nvfp4_scale, quantized
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.graph.policy import shrinks
from stoker.tools.quantize.tensors import Part

_F32, _NVFP4 = FORMATS["F32"], FORMATS["NVFP4"]
# GGUF's format for the same values, and how many share a scale.
_REPACKED = {"MXFP4_PAIRS": (FORMATS["MXFP4"], 32), "NVFP4_PAIRS": (_NVFP4, 16)}


@dataclass(frozen=True)
class Encoding:
    """`scaled`: a `.scale` tensor goes with it. `exact`: its blocks are the source's."""

    format: Format
    scaled: bool = False
    exact: bool = False

    def apply(self, weight: Weight, importance: Floats | None) -> Weight:
        """The result's row scales, if any, are all equal."""
        if self.exact:
            return _repacked(weight)
        if self.format == _F32:
            return Weight(weight.name, _F32, weight.shape, lambda *run: _bytes(weight.float_rows(*run)))
        return quantized(weight, self.format, importance, nvfp4_scale(weight) if self.scaled else None)


def choose_encoding(parts: Sequence[Part], formats: Mapping[str, Format], takes_scale: bool) -> Encoding:
    """`formats` is the policy's choice. `takes_scale`: llama.cpp would apply a `.scale` to this tensor."""
    if (format := formats.get(parts[0].name)) is None:
        return Encoding(_F32)
    weights = [_repacked(part.weight) for part in parts]
    kept = weights[0].format
    scaled = any(weight.row_scales is not None for weight in weights)
    storable = all(weight.format == kept and _storable(weight) for weight in weights) and (takes_scale or not scaled)
    if storable and not shrinks(weights[0], format):
        return Encoding(kept, scaled, exact=True)
    return Encoding(format, scaled=takes_scale and format == _NVFP4)


def _storable(weight: Weight) -> bool:
    scales = weight.row_scales
    one_scale = scales is None or (weight.format == _NVFP4 and bool((scales == scales[0]).all()))
    return weight.format.name in GGUF_FORMATS and weight.column_order is None and one_scale


def _bytes(values: Floats) -> Bytes:
    return np.ascontiguousarray(values).view(np.uint8)


def _repacked(weight: Weight) -> Weight:
    """Safetensors pairs neighbouring four-bit codes. GGUF pairs each with the one half a group on."""
    format, group = _REPACKED.get(weight.format.name, (None, 0))
    if format is None or weight.columns % format.block_size:
        return weight

    def read(start: int, stop: int) -> Bytes:
        blocks = weight.read(start, stop).reshape(-1, weight.format.block_bytes)
        scales, pairs = np.split(blocks, [weight.format.block_size // group], axis=1)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, group // 2)
        fields = (
            scales.reshape(-1, format.block_size // group),
            (codes[:, 0] | codes[:, 1] << 4).reshape(-1, format.block_size // 2),
        )
        return np.concatenate(fields, axis=1).reshape(stop - start, -1)

    return replace(weight, format=format, read=read)
