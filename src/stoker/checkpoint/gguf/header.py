"""The GGUF container: metadata and the table of tensors."""

# Parsed here because gguf.GGUFReader makes numpy views of every token: on a file with 49,000 tokens
# it took 2.8 s and 160 MiB, where this takes 14 ms.
import math
import mmap
import struct
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.files import File
from stoker.checkpoint.formats import GGUF_FORMATS
from stoker.checkpoint.tensors import TensorEntry

T = TypeVar("T")
LENGTH = struct.Struct("<Q")
# Supported or not, so that a refusal can name the type.
TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 142: "PQ2_0",
}  # fmt: skip
SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_FLOAT32, STRING, ARRAY = 6, 8, 9
_MOST_ENTRIES = 1 << 20
_MOST_STRINGS = 1 << 24
_LONGEST_STRING = 1 << 27
_MOST_AXES = 4


@dataclass(frozen=True)
class Array:
    """Where an array lies; it is read only when wanted. `dtype` is None for strings."""

    dtype: str | None
    count: int
    offset: int
    size: int


@dataclass(frozen=True)
class Metadata:
    file: File
    values: dict[str, object]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is None or type(value) is kind:
            return value
        raise self.file.error(f"{key} must be of type {kind.__name__}, not {type(value).__name__}")

    def get_or(self, key: str, default: T) -> T:
        value = self.get(key, type(default))
        return default if value is None else value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise self.file.error(f"lacks {key}")
        return value

    def json(self, key: str, kind: type[T]) -> T | None:
        if (text := self.get(key, str)) is None:
            return None
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.file.error(f"{key} cannot be read: {error}") from None

    def numbers(self, key: str, count: int) -> NDArray[np.number]:
        array = self.require(key, Array)
        if array.dtype is None or array.count != count:
            raise self.file.error(f"{key} must hold {count} numbers")
        return self.file.read(array.offset, array.size).view(array.dtype)

    def strings(self, key: str) -> list[str]:
        array = self.require(key, Array)
        if array.dtype is not None:
            raise self.file.error(f"{key} must hold strings")
        data = self.file.read(array.offset, array.size).tobytes()
        strings, end, unpack = [], 0, LENGTH.unpack_from
        try:
            for _ in range(array.count):
                start = end + 8
                end = start + unpack(data, end)[0]
                strings.append(data[start:end].decode())
        except (UnicodeDecodeError, struct.error, OverflowError) as error:
            raise self.file.error(f"entry {len(strings)} of {key} is not a UTF-8 string") from error
        return strings


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorEntry]
    has_tower: bool = False  # whose tensors are in the file, but not listed


def read_header(file: File) -> Header:
    # The header's length is unknown until it is parsed. The mapping ends here, so none of it stays resident.
    with mmap.mmap(file.descriptor, file.size, access=mmap.ACCESS_READ) as data:
        return _Parser(file, data).header()


def _with_early_q2_0(tensors: list[TensorEntry], size: int) -> list[TensorEntry]:
    """Early files have PQ2_0's blocks under Q2_0's number. Only the room between tensors tells them apart."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    ends = [*(tensor.offset for tensor in ordered[1:]), size]
    rooms = [
        (end - each.offset, math.prod(each.shape))
        for each, end in zip(ordered, ends, strict=False)
        if each.type == "Q2_0"
    ]
    usual, early = GGUF_FORMATS["Q2_0"], GGUF_FORMATS["PQ2_0"]
    if all(early.row_bytes(weights) <= room < usual.row_bytes(weights) for room, weights in rooms):
        return [replace(tensor, type=early.name) if tensor.type == usual.name else tensor for tensor in tensors]
    return tensors


class _Parser:
    def __init__(self, file: File, data: mmap.mmap) -> None:
        self._file = file
        self._data = data
        self._position = 0

    def header(self) -> Header:
        if self._data[self._skip(4) : 4] != b"GGUF":
            raise self._file.error("is not a GGUF file")
        version = self._number("<I")
        if version not in (2, 3):
            raise self._file.error(f"has unsupported GGUF version {version}; supported: 2 and 3, little-endian")
        tensor_count, key_count = self._count("tensors", _MOST_ENTRIES), self._count("keys", _MOST_ENTRIES)
        metadata = Metadata(self._file, {})
        for _ in range(key_count):
            key = self._string()
            if key in metadata.values:
                raise self._file.error(f"key {key} appears twice")
            metadata.values[key] = self._value(key)
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get_or("general.alignment", 32)
        if alignment <= 0 or alignment.bit_count() != 1:
            raise self._file.error(f"general.alignment is {alignment}, not a power of two")
        for tensor in tensors:
            if tensor.offset % alignment:
                raise self._file.error(f"tensor {tensor.name} is not aligned to {alignment} bytes")
        data_start = self._position + -self._position % alignment
        tensors = [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]
        return Header(metadata, _with_early_q2_0(tensors, self._file.size))

    def _tensor(self) -> TensorEntry:
        name, axes = self._string(), self._number("<I")
        if axes > _MOST_AXES:
            raise self._file.error(f"tensor {name} claims {axes} axes")
        shape = tuple(reversed([self._number("<Q") for _ in range(axes)]))
        code = self._number("<I")
        return TensorEntry(name, TENSOR_TYPES.get(code, f"number {code}"), shape, self._number("<Q"))

    def _value(self, key: str) -> object:
        code = self._number("<I")
        if code == STRING:
            return self._string()
        if code == ARRAY:
            return self._array(key)
        value = self._number(self._scalar_type(key, code))
        return float(str(np.float32(value))) if code == _FLOAT32 else value  # 0.22 as written, not 0.2199999988

    def _array(self, key: str) -> Array:
        code = self._number("<I")
        if code != STRING:
            dtype, count = self._scalar_type(key, code), self._number("<Q")
            size = count * struct.calcsize(dtype)
            return Array(dtype, count, self._skip(size), size)
        count = self._count(f"strings in {key}", _MOST_STRINGS)
        data, end, unpack = self._data, self._position, LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            end = self._file.size + 1
        size = end - self._position
        return Array(None, count, self._skip(size), size)

    def _scalar_type(self, key: str, code: int) -> str:
        if code not in SCALARS:
            raise self._file.error(f"key {key} has unsupported value type {code}")
        return SCALARS[code]

    def _string(self) -> str:
        start = self._skip(self._count("bytes in a string", _LONGEST_STRING))
        return self._data[start : self._position].decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("<Q")
        if count > most:
            raise self._file.error(f"is corrupt: it claims {count} {what}")
        return count

    def _number(self, layout: str) -> Any:
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))[0]

    def _skip(self, size: int) -> int:
        start = self._position
        self._position += size
        self._file.require(self._position, "the header")
        return start
