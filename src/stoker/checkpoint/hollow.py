"""Tensors with their true shapes and made-up values, so that a model can be traced and sized from its headers."""

from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from stoker.checkpoint.weight import Bytes, Weight

_FILLER = 0x3C  # repeated, it is a small positive number in every float type


def decides_structure(name: str, names: Container[str]) -> bool:
    """GPTQ marks a bias that the architecture lacks only by filling it with zeros."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in names


def hollow(stored: Mapping[str, Weight], group_size: object = None) -> dict[str, Weight]:
    """`group_size` is GPTQ's, as the config has it."""
    return {
        name: each if decides_structure(name, stored) else _stand_in(each, stored, group_size)
        for name, each in stored.items()
    }


def _stand_in(weight: Weight, stored: Mapping[str, Weight], group_size: object) -> Weight:
    row_bytes, (module, _, part) = weight.format.row_bytes(weight.columns), weight.name.rpartition(".")

    def read(start: int, stop: int) -> Bytes:
        if part == "weight_shape" and (codes := stored.get(f"{module}.weight_packed")):
            return np.array([[codes.rows, 8 * codes.columns]], f"<i{weight.format.block_bytes}").view(np.uint8)
        if part == "g_idx":
            return _groups(weight.columns, group_size if type(group_size) is int and group_size > 0 else weight.columns)
        if part == "weight_g_idx" and (scales := stored.get(f"{module}.weight_scale")):
            return _groups(weight.columns, max(1, weight.columns // scales.columns))
        filler = _FILLER | 0x80 if part == "ssm_a" else _FILLER  # GGUF's decay rates are negative
        return np.full((stop - start, row_bytes), filler, np.uint8)

    return replace(weight, read=read)


def _groups(columns: int, size: int) -> Bytes:
    return (np.arange(columns, dtype=np.int32) // size)[None].view(np.uint8)
