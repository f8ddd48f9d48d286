"""The terms in which `architectures.py` describes each GGUF architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.checkpoint.gguf.transforms import Config, Transform
from stoker.checkpoint.weight import Weight


@dataclass(frozen=True)
class Setting:
    """A positive number: `name` in config.json, and `key` after the architecture's prefix in GGUF.

    `default` gives llama.cpp's value for an absent key, from the settings listed earlier. Without one it is required.
    GGUF holds the value multiplied by the setting that `times` names.
    """

    name: str
    key: str
    kind: type[int] | type[float]
    default: Callable[[Config], float] | None = None
    times: str | None = None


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
class Architecture:
    """A file is read as `model_type`, or as `with_experts` if it has any. `also_stores` lists other model types.

    `implied` gives the settings that llama.cpp builds in and GGUF has no key for, from those that it has.
    `fixed_keys` are needed by llama.cpp, and always written so. `refused_keys` ask for what we do not compute,
    but at the values listed. `other_keys` are honoured by code of its own.
    """

    model_type: str
    settings: tuple[Setting, ...]
    tensors: tuple[Tensor, ...]
    implied: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    fixed_keys: Mapping[str, Any] = field(default_factory=dict)
    refused_keys: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    with_experts: "Architecture | None" = None
    also_stores: tuple[str, ...] = ()
    other_keys: tuple[str, ...] = ()
