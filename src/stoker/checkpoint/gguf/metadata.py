"""A GGUF file's keys and values, checked as they are asked for."""

import struct
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.files import File

T = TypeVar("T")

LENGTH = struct.Struct("<Q")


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
