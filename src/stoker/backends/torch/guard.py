"""Kernels that are compared with their references as a model calls them, and replaced by those if they differ."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from stoker.backends.torch.device import is_out_of_memory
from stoker.backends.torch.kernels import DeviceBatch, ExpertWeights, Kernels, Pages
from stoker.backends.torch.reference import ReferenceKernels

log = logging.getLogger("stoker")

KERNELS = tuple(name for name, member in vars(Kernels).items() if callable(member) and not name.startswith("_"))
# Of a row's length. Rounding stays under a quarter of these, and a fault gives about 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The argument that each changes.
_WRITTEN = {"embed": 3, "attention": 4, "causal_conv": 3, "delta_rule": 5, "selective_scan": 5, "adjust": 0}


class GuardedKernels:
    """It stands for `Kernels`. `wrong` names those that references have replaced; no graph can hold a reference."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.wrong: set[str] = set()
        self._kernels, self._dtype = kernels, dtype
        self._bind()

    @property
    def kernels(self) -> Kernels:
        return cast(Kernels, self)

    @property
    def capturable(self) -> bool:
        return self._kernels.capturable and not self.wrong

    def replace(self, names: set[str]) -> None:
        self.wrong |= names.intersection(KERNELS)
        self._bind()

    @contextmanager
    def comparing(self, pages: int, states: int) -> Iterator[None]:
        """Meanwhile each new kind of call is compared. Batches must keep to the first `pages` and `states`."""
        seen: set[object] = set()
        for name in KERNELS:
            setattr(self, name, partial(self._compare, name, seen, pages, states))
        try:
            yield
        finally:
            self._bind()

    def _bind(self) -> None:
        for name in KERNELS:
            setattr(self, name, getattr(ReferenceKernels(self._dtype) if name in self.wrong else self._kernels, name))

    def _compare(self, name: str, seen: set[object], pages: int, states: int, *arguments: Any) -> Any:
        own, fallback = getattr(self._kernels, name), getattr(ReferenceKernels(self._dtype), name)
        if name in self.wrong:
            return fallback(*arguments)
        if (kind := (name, _kind(arguments))) in seen:
            return own(*arguments)
        seen.add(kind)
        theirs, written, copies = _widened(arguments), list[Tensor](), list[Tensor]()
        if (place := _WRITTEN.get(name)) is not None:
            target = arguments[place]
            if isinstance(target, Pages):
                written = [target.keys[:pages], target.values[:pages]]
            else:
                written = [target if name in ("embed", "adjust") else target[:states]]
            copies = [each.clone() for each in written]
            theirs[place] = Pages(copies[0], copies[1], target.group) if isinstance(target, Pages) else copies[0]
        expected, before = getattr(ReferenceKernels(torch.float32), name)(*theirs), [each.clone() for each in written]
        try:
            found = own(*arguments)
            pairs = zip([*_listed(found), *written], [*_listed(expected), *copies], strict=True)
            if all(row_error(*pair) <= TOLERANCES[self._dtype] for pair in pairs):
                return found
        except Exception as error:  # Triton's compiler and launcher have many ways to refuse a kernel
            if is_out_of_memory(error):
                raise
            log.debug("The kernel %s failed to run.", name, exc_info=True)
        self.wrong.add(name)
        for target, old in zip(written, before, strict=True):
            target.copy_(old)
        return fallback(*arguments)


def row_error(found: Tensor, expected: Tensor) -> float:
    """The worst row's, as a share of its length or, if that is small, of a usual row's. Integers must be equal."""
    if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
        return float("inf")
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else float("inf")
    found, expected = (each.float().nan_to_num(0, 0, 0).flatten(1) for each in (found, expected))
    lengths = expected.norm(dim=1)
    return float(((found - expected).norm(dim=1) / (lengths + lengths.mean() / 8).clamp(min=1e-30)).max())


def _listed(result: Tensor | tuple[Tensor, ...] | None) -> list[Tensor]:
    return [] if result is None else [result] if isinstance(result, Tensor) else [*result]


def _kind(argument: Any) -> object:
    """All that may choose a kernel's code."""
    match argument:
        case Tensor():
            return argument.shape, argument.stride(), argument.dtype
        case DeviceBatch():
            return argument.runs.shape, argument.most_tokens
        case ExpertWeights():
            return argument[:3]
        case tuple() | list():
            return tuple(map(_kind, argument))
    return argument if argument is None or argument.__hash__ else None


def _widened(arguments: Any) -> list[Any]:
    """Activations become fp32."""

    def widen(each: Any) -> Any:
        if isinstance(each, Tensor):
            return each.float() if each.is_floating_point() else each
        return _widened(each) if type(each) in (tuple, list) else each

    return [*map(widen, arguments)]
