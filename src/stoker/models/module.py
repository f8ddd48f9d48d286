"""A checkpoint's tensors, by their place in the model. Every shape is checked here, before a kernel sees it."""

import re
from collections.abc import Mapping

import numpy as np

from stoker.backends.program import Projection
from stoker.checkpoint.weight import Floats, Weight
from stoker.errors import ModelError

# Older checkpoints store rope's frequencies, which the config determines.
_KNOWN_EXTRAS = re.compile(r"rotary_emb\.inv_freq$")


class Module:
    """`root / "model" / "layers" / 0` holds the tensors whose names start with `model.layers.0.`."""

    def __init__(self, weights: Mapping[str, Weight], name: str = "", used: set[str] | None = None) -> None:
        self.name = name
        self._weights = weights
        self._used = set() if used is None else used

    def __truediv__(self, part: str | int) -> "Module":
        return Module(self._weights, self._path(str(part)), self._used)

    def __contains__(self, part: str) -> bool:
        return self._path(part) in self._weights

    def weight(self, part: str, *shape: int) -> Weight:
        name = self._path(part)
        if part not in self:
            raise ModelError(f"the tensor {name} is missing")
        weight = self._weights[name]
        if weight.shape != shape:
            raise ModelError(f"the tensor {name} has shape {list(weight.shape)}, but the config implies {list(shape)}")
        self._used.add(name)
        return weight

    def floats(self, part: str, *shape: int) -> Floats:
        return self.weight(part, *shape).floats()

    def projection(self, rows: int, columns: int, *, bias: bool = False, sensitive: bool = False) -> Projection:
        weight = self.weight("weight", rows, columns)
        return Projection(self.name, weight, self.floats("bias", rows) if bias else None, sensitive=sensitive)

    def stack(self, part: str, count: int, rows: int, columns: int, bias: Floats | None = None) -> list[Projection]:
        """A tensor of `count` matrices, such as experts, one by one."""
        whole = Projection(
            self._path(part), self.weight(part, count, rows, columns), None if bias is None else bias.ravel()
        )
        return [whole.take(np.arange(index * rows, (index + 1) * rows)) for index in range(count)]

    def refuse_unused(self) -> None:
        unused = [name for name in self._weights if name not in self._used and not _KNOWN_EXTRAS.search(name)]
        if unused:
            more = f", nor have {len(unused) - 1} others" if len(unused) > 1 else ""
            raise ModelError(f"the tensor {unused[0]} has no place in this architecture{more}")

    def _path(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part
