"""A checkpoint's tensors, by their place in the model. Every shape is checked here, before a kernel sees it."""

import itertools
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.checkpoint import OTHER_MODELS
from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ModelError
from stoker.graph.program import Projection

_KNOWN_EXTRAS = re.compile(
    rf"{OTHER_MODELS.pattern}"
    r"|\.self_attn\.(\w+\.)?(k|v|q|kv|prob)_(scale|zero_point)$"  # for an 8-bit KV cache
    r"|rotary_emb\.inv_freq$"  # which the config determines
)


class Transposer:
    """A row is spread over its whole stored matrix, so each thread keeps the last matrix that it read, and no other."""

    def __init__(self) -> None:
        self._last = threading.local()

    def __call__(self, stack: Weight) -> Weight:
        if stack.format.quantized or stack.row_scales is not None or stack.column_order is not None:
            raise ModelError(f"the tensor {stack.name} is stored transposed, so it must be plain floats")
        count, columns, rows = stack.shape

        def read(start: int, stop: int) -> Bytes:
            out = np.empty((stop - start, columns), f"u{stack.format.block_bytes}")
            for index in range(start // rows, -(-stop // rows)):
                first, last = max(start, index * rows), min(stop, (index + 1) * rows)
                stored = self._matrix(stack, index).view(out.dtype)[:, first - index * rows : last - index * rows]
                out[first - start : last - start] = np.ascontiguousarray(stored).T
            return out.view(np.uint8)

        return Weight(stack.name, stack.format, (count, rows, columns), read)

    def _matrix(self, stack: Weight, index: int) -> Bytes:
        last = self._last
        if getattr(last, "key", None) != (stack, index):
            last.key = last.matrix = None
            last.matrix = stack.read(index * stack.shape[1], (index + 1) * stack.shape[1])
            last.key = stack, index
        matrix: Bytes = last.matrix
        return matrix


@dataclass(frozen=True)
class _Shared:
    used: set[str] = field(default_factory=set)
    transpose: Transposer = field(default_factory=Transposer)
    # Every layer's experts take views of the same row numbers: copies would be 240 MiB for 10,000 experts.
    row_numbers: dict[int, NDArray[np.intp]] = field(default_factory=dict)


class Module:
    """`root / "model" / "layers" / 0` holds the tensors whose names start with `model.layers.0.`."""

    def __init__(self, weights: Mapping[str, Weight], name: str = "", shared: _Shared | None = None) -> None:
        self.name = name
        self._weights = weights
        self._shared = shared or _Shared()

    def __truediv__(self, part: str | int) -> "Module":
        return Module(self._weights, self._path(str(part)), self._shared)

    def __contains__(self, part: str) -> bool:
        return self._path(part) in self._weights

    def weight(self, part: str, *shape: int) -> Weight:
        name = self._path(part)
        if part not in self:
            raise ModelError(f"the tensor {name} is missing")
        weight = self._weights[name]
        if weight.shape != shape:
            raise ModelError(f"the tensor {name} has shape {list(weight.shape)}, but the config implies {list(shape)}")
        self._shared.used.add(name)
        return weight

    def floats(self, part: str, *shape: int) -> Floats:
        return self.weight(part, *shape).floats()

    def integers(self, part: str, count: int) -> NDArray[np.int64]:
        if (weight := self.weight(part, count)).format.name != "I64":
            raise ModelError(f"the tensor {weight.name} must have type I64, not {weight.format.name}")
        return weight.read(0, 1).view(np.int64).ravel()

    def shards(self, columns: int) -> list[Weight]:
        """A table of any length, stored whole or as `shard_0`, `shard_1` and so on."""
        parts = list(
            itertools.takewhile(self.__contains__, (f"shard_{index}.weight" for index in itertools.count()))
        ) or ["weight"]
        lengths = (self._weights[self._path(part)].shape[0] if part in self else 0 for part in parts)
        return [self.weight(part, length, columns) for part, length in zip(parts, lengths, strict=True)]

    def ignore(self) -> None:
        """Its tensors, if it has any, are known to play no part."""
        self._shared.used.update(name for name in self._weights if name.startswith(f"{self.name}."))

    def projection(self, rows: int, columns: int, *, bias: bool = False, sensitive: bool = False) -> Projection:
        weight = self.weight("weight", rows, columns)
        return Projection(self.name, weight, self.floats("bias", rows) if bias else None, sensitive=sensitive)

    def stack(
        self,
        part: str,
        count: int,
        rows: int,
        columns: int,
        *,
        bias: str | None = None,
        pieces: int = 1,
        transposed: bool = False,
    ) -> list[Projection]:
        """A tensor of `count` matrices, such as experts, one by one, each cut into `pieces` runs of rows."""
        if transposed:
            whole = self._shared.transpose(self.weight(part, count, columns, rows))
        else:
            whole = self.weight(part, count, rows, columns)
        biases = self.floats(bias, count, rows).ravel() if bias else None
        numbers = self._shared.row_numbers.setdefault(whole.rows, np.arange(whole.rows))
        name, size = self._path(part), rows // pieces
        return [
            Projection(
                name,
                whole.slice_rows(first, size),
                None if biases is None else biases[first : first + size],
                numbers[first : first + size],
            )
            for first in range(0, whole.rows, size)
        ]

    def refuse_unused(self) -> None:
        unused = [name for name in self._weights if name not in self._shared.used and not _KNOWN_EXTRAS.search(name)]
        if unused:
            more = f", nor have {len(unused) - 1} others" if len(unused) > 1 else ""
            raise ModelError(f"the tensor {unused[0]} has no place in this architecture{more}")

    def _path(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part
