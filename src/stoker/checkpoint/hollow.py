"""Tensors with their true shapes and made-up values, so that a model can be traced and sized from its headers."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.weight import Bytes, Weight

_FILLER = 0x3C  # repeated, it is a small positive number in every float type


def decides_structure(name: str, names: Container[str]) -> bool:
    """GPTQ marks a bias that the architecture lacks only by filling it with zeros."""
    return name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in names


def hollow(stored: Mapping[str, Weight], settings: Mapping[str, Any] | None = None) -> dict[str, Weight]:
    """`settings` are the config's for quantisation, already checked."""
    return {
        name: each if decides_structure(name, stored) else _stand_in(each, stored, settings or {})
        for name, each in stored.items()
    }


def _stand_in(weight: Weight, stored: Mapping[str, Weight], settings: Mapping[str, Any]) -> Weight:
    row_bytes, (module, _, part) = weight.format.row_bytes(weight.columns), weight.name.rpartition(".")

    def read(start: int, stop: int) -> Bytes:
        if part == "weight_shape" and (codes := stored.get(f"{module}.weight_packed")):
            columns = _packed_columns(codes.columns, stored.get(f"{module}.weight_scale", codes).columns, settings)
            return np.array([[codes.rows, columns]], f"<i{weight.format.block_bytes}").view(np.uint8)
        if part == "g_idx":
            group_size = settings.get("group_size")
            return _groups(weight.columns, group_size if type(group_size) is int and group_size > 0 else weight.columns)
        if part == "weight_g_idx" and (scales := stored.get(f"{module}.weight_scale")):
            return _groups(weight.columns, max(1, weight.columns // scales.columns))
        filler = _FILLER | 0x80 if part == "ssm_a" else _FILLER  # GGUF's decay rates are negative
        return np.full((stop - start, row_bytes), filler, np.uint8)

    return replace(weight, read=read)


def _packed_columns(words: int, scales: int, settings: Mapping[str, Any]) -> int:
    """By the bits of the compressed-tensors group that would give a row of `words` that many `scales`."""
    for group in (settings.get("config_groups") or {}).values():
        weights = (group or {}).get("weights") or {}
        if weights and (weights.get("type") or "int") == "int":
            columns = words * 32 // int(weights.get("num_bits") or 8)
            size = weights.get("group_size")
            if scales == (columns // size if type(size) is int and size > 0 else 1):
                return columns
    return 8 * words


def _groups(columns: int, size: int) -> Bytes:
    return (np.arange(columns, dtype=np.int32) // size)[None].view(np.uint8)
