"""The safetensors container."""

# Parsed here because the library reads through a mapping: reading every tensor of SmolLM2-135M
# left 257 MiB resident with `safe_open`, and 2 MiB this way.

import json
from collections.abc import Mapping
from typing import Any

from stoker.checkpoint.files import File
from stoker.checkpoint.formats import FLOAT_FORMATS, Format
from stoker.checkpoint.tensors import TensorEntry, checked_weights
from stoker.checkpoint.weight import Weight

_LARGEST_HEADER = 100_000_000  # the format's own limit
_MOST_AXES = 8


def read_safetensors(file: File, types: Mapping[str, Format] = FLOAT_FORMATS) -> dict[str, Weight]:
    return checked_weights(file, read_entries(file), types)


def read_entries(file: File) -> list[TensorEntry]:
    file.require(8, "the header")
    size = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if size > _LARGEST_HEADER:
        raise file.error(f"is not a safetensors file: it claims a header of {size} bytes")
    file.require(8 + size, "the header")
    try:
        header = json.loads(str(file.read(8, size).data, "utf-8"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise file.error(f"has a corrupt header: {error}") from error
    if not isinstance(header, dict):
        raise file.error("has a corrupt header: it is not a JSON object")
    header.pop("__metadata__", None)
    return [_entry(file, name, fields, 8 + size) for name, fields in header.items()]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key} appears twice")
        fields[key] = value
    return fields


def _entry(file: File, name: str, fields: object, data_start: int) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if len(shape) <= _MOST_AXES:
            if all(type(number) is int and 0 <= number < 2**64 for number in (*shape, start, stop)):
                return TensorEntry(name, dtype, tuple(shape), data_start + start, stop - start)
    raise file.error(f"tensor {name} lacks a valid dtype, shape or data_offsets")
