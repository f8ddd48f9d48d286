"""A GGUF file's header, and where each tensor follows it."""

# gguf.GGUFWriter takes tensors only whole and in order, and refuses an empty list, such as no merges.

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.header import ARRAY, LENGTH, SCALARS, STRING, TENSOR_TYPES
from stoker.checkpoint.weight import Weight

Keys = dict[str, Any]
"""Each value is a string, a number, a list of strings, or a numpy array. A plain int is written as a uint32."""

_ALIGNMENT = 32
_TYPE = struct.Struct("<I")
_SCALAR_TYPES = {np.dtype(code): number for number, code in SCALARS.items()}
_TENSOR_TYPES = {name: number for number, name in TENSOR_TYPES.items()}


@dataclass(frozen=True)
class FileLayout:
    header: bytes
    offsets: Mapping[str, int]
    size: int


def lay_out(keys: Keys, tensors: Mapping[str, Weight]) -> FileLayout:
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))]
    parts += (_string(key) + _value(value) for key, value in keys.items())
    offsets, end = {}, 0
    for name, weight in tensors.items():
        axes, kind = weight.shape[::-1], _TENSOR_TYPES[weight.format.name]
        parts.append(_string(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, end))
        offsets[name], end = end, _aligned(end + weight.nbytes)
    header = b"".join(parts)
    start = _aligned(len(header))
    return FileLayout(header, {name: start + offset for name, offset in offsets.items()}, start + end)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return LENGTH.pack(len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return _TYPE.pack(STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _SCALAR_TYPES[value.dtype], len(value)) + value.tobytes()
    if type(value) is int:
        value = np.uint32(value) if 0 <= value < 2**32 else np.int64(value)
    number = np.asarray(value, np.float32 if type(value) is float else None)
    return _TYPE.pack(_SCALAR_TYPES[number.dtype]) + number.tobytes()
