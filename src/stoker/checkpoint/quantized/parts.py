"""A quantization_config, and the tensors that together make one quantised matrix."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ModelError

T = TypeVar("T")
# The kernels' scales are F16. Times this, every BF16 from 2^-25 to 255 is one exactly.
BF16_BOOST = 256
E8M0_TYPES = ("U8", "F8_E8M0")


class Parts:
    """The tensors whose names start with `module`. Taking one removes it from `weights`."""

    def __init__(self, weights: dict[str, Weight], module: str) -> None:
        self._weights = weights
        self._module = module

    def __contains__(self, part: str) -> bool:
        return self.name(part) in self._weights

    def name(self, part: str = "weight") -> str:
        return f"{self._module}.{part}"

    def peek(self, part: str) -> Weight:
        if part not in self:
            raise ModelError(f"the tensor {self.name(part)} is missing")
        return self._weights[self.name(part)]

    def take(self, part: str, types: Collection[str], *shape: int) -> Weight:
        weight = self.peek(part)
        if weight.format.name not in types:
            raise ModelError(f"the tensor {weight.name} has type {weight.format.name}; supported: {', '.join(types)}")
        if shape and weight.shape != shape:
            raise misshapen(weight, str(list(shape)))
        return self._weights.pop(weight.name)

    def take_matrix(self, part: str, type: str) -> Weight:
        weight = self.take(part, [type])
        if len(weight.shape) != 2:
            raise misshapen(weight, "a matrix")
        return weight

    def take_stack(self, part: str, type: str) -> Weight:
        weight = self.take(part, [type])
        if len(weight.shape) != 3:
            raise misshapen(weight, "a matrix for each expert")
        return weight

    def take_tensor_scale(self, part: str) -> float:
        weight = self.take(part, FLOAT_FORMATS)
        if math.prod(weight.shape) != 1:
            raise misshapen(weight, "one number")
        scale: float = weight.float_rows(0, 1).item()
        if not math.isfinite(scale):
            raise ModelError(f"the tensor {weight.name} is {scale}, which is not a scale")
        return scale

    def take_divisor(self, part: str) -> float:
        if not (divisor := self.take_tensor_scale(part)):
            raise ModelError(f"the tensor {self.name(part)} is a divisor, but is zero")
        return divisor


# By the last part of the name of the tensor that holds the codes, and its type.
Joiners = Mapping[tuple[str, str], Callable[[Parts], Weight]]


def misshapen(weight: Weight, wanted: str) -> ModelError:
    return ModelError(f"the tensor {weight.name} has shape {list(weight.shape)}, but its quantisation implies {wanted}")


def require_whole_blocks(name: str, columns: int, block: int) -> None:
    if columns % block:
        raise ModelError(f"the tensor {name} has {columns} columns; its format needs a multiple of {block}")


def every_row(scale: float, rows: int) -> Floats:
    """Takes no memory for each row."""
    return np.broadcast_to(np.float32(scale), rows)


def as_halves(bits: NDArray[np.generic], scales: Weight) -> NDArray[np.generic]:
    """Some of the bits of `scales`, as those of F16. BF16 is multiplied by `BF16_BOOST`."""
    if scales.format.name != "BF16":
        return bits
    values = (bits.astype(np.uint32) << 16).view(np.float32)
    if not np.abs(values).max() < 65536 / BF16_BOOST:
        raise ModelError(f"the tensor {scales.name} holds a scale of {np.abs(values).max():g}; supported: up to 255")
    return (values * BF16_BOOST).astype(np.float16).view(np.uint16)


def join_blocks(rows: int, blocks: int, *fields: NDArray[np.generic]) -> Bytes:
    """`[rows, bytes]`, where each block is its share of every field in turn."""
    sizes = [field.nbytes // (rows * blocks) for field in fields]
    joined = np.empty((rows * blocks, sum(sizes)), np.uint8)
    at = 0
    for field, size in zip(fields, sizes, strict=True):
        # Copied as opaque items: as bytes, numpy would start a loop for every block.
        joined[:, at : at + size].view(f"V{size}")[:, 0] = np.ravel(field).view(f"V{size}")
        at += size
    return joined.reshape(rows, -1)


class Options:
    """An option that is absent or null takes its default."""

    def __init__(self, values: object, name: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{name} must be an object, not {values!r:.80}")
        self._values: Mapping[str, Any] = values

    def get(self, name: str, default: object = None) -> Any:
        return default if self._values.get(name) is None else self._values[name]

    def choice(self, name: str, supported: Sequence[T], default: T | None = None) -> T:
        value = self.get(name, default)
        for option in supported:
            if str(option).lower() == str(value).lower():
                return option
        raise unsupported(name, value, ", ".join(map(str, supported)))

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                raise unsupported(name, self.get(name), "none")

    def section(self, name: str) -> "Options":
        return Options(self.get(name, {}), name)

    def sections(self, name: str) -> list["Options"]:
        section = self.section(name)
        return [section.section(key) for key in section._values]

    def group_size(self) -> int:
        """-1 means a whole row."""
        size = self.get("group_size", 128)
        if type(size) is not int or not (size == -1 or (0 < size < 2**31 and size % 32 == 0)):
            raise unsupported("group_size", size, "multiples of 32, and -1")
        return size

    def block(self, name: str) -> tuple[int, int]:
        match value := self.get(name, [128, 128]):
            case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31 and columns % 128 == 0:
                return rows, columns
        raise unsupported(name, value, "[any rows, a multiple of 128 columns]")


def unsupported(name: str, value: object, supported: str) -> ModelError:
    return ModelError(f"the quantisation's {name} {value!r:.80} is not supported; supported: {supported}")
