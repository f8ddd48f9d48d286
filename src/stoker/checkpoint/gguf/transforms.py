"""How GGUF's copy of a tensor differs from Hugging Face's. Each goes both ways, and raises ValueError at a misfit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Floats, Weight

Config = Mapping[str, Any]


class Transform(Protocol):
    def to_gguf(self, weight: Weight, config: Config) -> Weight: ...
    def from_gguf(self, weight: Weight, config: Config) -> Weight: ...


@dataclass(frozen=True)
class Values:
    """For small tensors only: they are read at once."""

    forward: Callable[[Floats], Floats]
    backward: Callable[[Floats], Floats]

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        return Weight.from_floats(weight.name, self.forward(weight.floats()))

    def from_gguf(self, weight: Weight, config: Config) -> Weight:
        return Weight.from_floats(weight.name, self.backward(weight.floats()))


@dataclass(frozen=True)
class Folded:
    """A small vector, which GGUF stores in as many rows as the setting says."""

    setting: str

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        return Weight.from_floats(weight.name, weight.floats().reshape(config[self.setting], -1))

    def from_gguf(self, weight: Weight, config: Config) -> Weight:
        return Weight.from_floats(weight.name, weight.floats().ravel())


@dataclass(frozen=True)
class Regrouping:
    """After the first `skipped`, the rows form a grid of `shape`, whose middle two axes GGUF swaps."""

    shape: tuple[int, int, int, int]
    skipped: int = 0

    def order(self, weight: Weight, axis: int) -> NDArray[np.int32]:
        """For each of GGUF's places, Hugging Face's."""
        size = self.skipped + math.prod(self.shape)
        if len(weight.shape) > 2 or weight.shape[axis] != size:
            raise ValueError(f"has shape {list(weight.shape)}, unfit for heads that take {size}")
        order = np.arange(size, dtype=np.int32)
        order[self.skipped :] = order[self.skipped :].reshape(self.shape).swapaxes(1, 2).ravel()
        return order


@dataclass(frozen=True)
class Rows:
    regrouping: Callable[[Config], Regrouping]

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        return _take(weight, self.regrouping(config).order(weight, 0))

    def from_gguf(self, weight: Weight, config: Config) -> Weight:
        return _take(weight, _inverse(self.regrouping(config).order(weight, 0)))


@dataclass(frozen=True)
class Columns:
    """Quantised blocks run along the columns, so only `column_order` changes."""

    regrouping: Callable[[Config], Regrouping]

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        return _renumber_columns(weight, _inverse(self.regrouping(config).order(weight, -1)))

    def from_gguf(self, weight: Weight, config: Config) -> Weight:
        return _renumber_columns(weight, self.regrouping(config).order(weight, -1))


class _SwappedAxes:
    """The first two of three axes change places."""

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        first, second, columns = weight.shape
        order = np.arange(weight.rows).reshape(first, second).T.ravel()
        return replace(weight.take_rows(order), shape=(second, first, columns))

    from_gguf = to_gguf


def _inverse(order: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.argsort(order).astype(np.int32)


def _moves_nothing(order: NDArray[np.int32]) -> bool:
    return np.array_equal(order, np.arange(len(order)))


def _take(weight: Weight, order: NDArray[np.int32]) -> Weight:
    if _moves_nothing(order):
        return weight
    if len(weight.shape) == 1:
        return Weight.from_floats(weight.name, weight.floats()[order])
    return weight.take_rows(order)


def _renumber_columns(weight: Weight, numbers: NDArray[np.int32]) -> Weight:
    order = numbers if weight.column_order is None else numbers[weight.column_order]
    return replace(weight, column_order=None if _moves_nothing(order) else order)


def rotary_pairs(heads: str) -> Rows:
    """llama.cpp's Llama rotates neighbouring rows of a head; Hugging Face pairs its first half with its second."""
    return Rows(lambda config: Regrouping((config[heads], 2, config["head_dim"] // 2, 1)))


def value_heads(*, wide: bool, after_keys: bool = False) -> Callable[[Config], Regrouping]:
    """Hugging Face groups DeltaNet's value heads by key head; GGUF cycles through the key heads.

    A head is one row or, if `wide`, one for each of its values. `after_keys`: all queries and keys come first.
    """

    def regrouping(config: Config) -> Regrouping:
        keys, size = config["linear_num_key_heads"], config["linear_value_head_dim"] if wide else 1
        skipped = 2 * keys * config["linear_key_head_dim"] if after_keys else 0
        return Regrouping((1, keys, config["linear_num_value_heads"] // keys, size), skipped)

    return regrouping


def _log_of_negated(rates: Floats) -> Floats:
    if not (rates <= 0).all():
        raise ValueError("must hold negative numbers")
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(-rates, dtype=np.float64), np.float32)


SWAPPED_AXES = _SwappedAxes()
PLUS_ONE = Values(lambda values: values + 1, lambda values: values - 1)
# In float64, so that converting a GGUF file again gives the same rates.
NEGATED_EXP = Values(lambda logs: -np.exp(logs, dtype=np.float64).astype(np.float32), _log_of_negated)
SQUEEZED = Values(lambda taps: taps[:, 0], lambda taps: taps[:, None])
