"""The terms in which `architectures.py` describes each GGUF architecture."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.gguf.header import Array, Metadata
from stoker.checkpoint.gguf.transforms import Config, Transform
from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError

T = TypeVar("T")
LAYER = re.compile(r"(?<=^blk\.)[0-9]{1,9}(?=\.)")
SLIDING_LAYERS = "attention.sliding_window_pattern"
TABLE = "per_layer_token_embd.weight"  # which stays on disk
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Setting:
    """A positive number: `name` in config.json, and `key` after the architecture's prefix in GGUF.

    `default` gives llama.cpp's value for an absent key, from the settings listed earlier. Without one it is required.
    GGUF holds the value multiplied by the setting that `times` names. If it is only `in_some_layers`, a list may have
    0 for the others.
    """

    name: str
    key: str
    kind: type[int] | type[float] | type[bool]
    default: Callable[[Config], float] | None = None
    times: str | None = None
    may_be_zero: bool = False
    in_some_layers: bool = False


class Cut(NamedTuple):
    """Hugging Face keeps a matrix inside its sibling `fused`. `rows` says where, given how many that has."""

    fused: str
    rows: Callable[[Config, int], NDArray[np.intp]]


@dataclass(frozen=True)
class Tensor:
    """Names without `.weight` or `.bias`, unless they are `whole`; `{}` stands for the layer.

    `transforms` lead from Hugging Face's tensor to GGUF's. `bias_flag` names the setting that says it has a bias.
    """

    name: str
    gguf_name: str
    transforms: tuple[Transform, ...] = ()
    bias_flag: str | None = None
    whole: bool = False
    cut: Cut | None = None

    def names(self) -> list[tuple[str, str]]:
        """Hugging Face's and GGUF's, in full."""
        return [(self.name + end, self.gguf_name + end) for end in (("",) if self.whole else (".weight", ".bias"))]

    def to_gguf(self, weight: Weight, config: Config) -> Weight:
        for transform in self.transforms:
            weight = transform.to_gguf(weight, config)
        return weight

    def from_gguf(self, weight: Weight, config: Config) -> Weight:
        for transform in reversed(self.transforms):
            weight = transform.from_gguf(weight, config)
        return weight


@dataclass(frozen=True)
class ModelFile:
    """A model's keys, without their prefix, and its tensors under GGUF's names."""

    metadata: Metadata
    prefix: str
    tensors: dict[str, Weight]

    @property
    def layers(self) -> int:
        """Without the blocks that only draft."""
        if not 0 < (count := self.size("block_count") - self.get_or("nextn_predict_layers", 0)) <= _MOST_LAYERS:
            raise self.error("block_count", f"must give from 1 to {_MOST_LAYERS} layers")
        return count

    def get_or(self, key: str, default: T) -> T:
        return self.metadata.get_or(f"{self.prefix}.{key}", default)

    def size(self, key: str, default: int = 0) -> int:
        if (value := self.get_or(key, 0) or default) <= 0:
            raise self.error(key, "must be given, and positive")
        return value

    def each_layer(self, key: str) -> list[int]:
        """From a list, or one number for all."""
        if not isinstance(self.metadata.values.get(full := f"{self.prefix}.{key}"), Array):
            return [self.size(key)] * self.layers
        values: list[int] = self.metadata.numbers(full, self.size("block_count"))[: self.layers].tolist()
        return values

    def has(self, pattern: str) -> bool:
        """In any layer."""
        return any(LAYER.sub("{}", name) == pattern for name in self.tensors)

    def error(self, key: str, fault: str) -> ModelError:
        return self.metadata.file.error(f"{self.prefix}.{key} {fault}")


@dataclass(frozen=True)
class Architecture:
    """A file is read as `model_type`, or as `with_experts` if it has any. `also_stores` lists other model types.

    `implied` gives the settings that llama.cpp builds in and GGUF has no key for, from those that it has.
    `complete` adds those that only its lists and tensors tell, and may move tensors.
    `fixed_keys` are needed by llama.cpp, and always written so. `refused_keys` ask for what we do not compute,
    but at the values listed. `other_keys` are honoured by code of its own.
    `own_mtp` are the tensors of its MTP layer that other architectures lack, or store otherwise.
    """

    model_type: str
    settings: tuple[Setting, ...]
    tensors: tuple[Tensor, ...]
    implied: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    complete: Callable[[ModelFile, dict[str, Any]], None] = lambda *_: None
    fixed_keys: Mapping[str, Any] = field(default_factory=dict)
    refused_keys: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    with_experts: "Architecture | None" = None
    also_stores: tuple[str, ...] = ()
    other_keys: tuple[str, ...] = ()
    is_written: bool = True
    own_mtp: tuple[Tensor, ...] = ()
