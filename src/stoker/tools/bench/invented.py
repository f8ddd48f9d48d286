"""Models of real shapes with random weights, made in memory as they are read."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.quantize import quantized
from stoker.checkpoint.weight import Bytes, Weight
from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models import FAMILIES
from stoker.models.module import Module
from stoker.models.settings import Settings

_PATTERN_ROWS = 509  # a prime, so that no two experts of a layer are alike
# Means and spreads. With small taps and a short memory, DeltaNet would magnify rounding.
_VECTORS = {"linear_attn.norm.weight": (0.3, 0.03), "conv1d.weight": (0, 1), "A_log": (-3, 0.5)}


@dataclass(frozen=True)
class Shape:
    """`format_of` takes a matrix's name. `settings` are those of a config.json."""

    name: str
    settings: Mapping[str, Any] = field(repr=False)
    format_of: Callable[[str], str] = lambda _: "BF16"

    def having(self, **settings: Any) -> "Shape":
        return replace(self, settings={**self.settings, **settings})

    def program(self, made: dict[str, Weight] | None = None) -> Program:
        """`made` gets its tensors, by name."""
        family = FAMILIES[self.settings["model_type"]]
        config = Settings(self.settings).with_defaults(**family.defaults)
        return family.build(Ops(), config, _Invented("", self.format_of, {} if made is None else made))


def _mixed_nvfp4(name: str) -> str:
    if "expert" in name.replace("shared_expert_gate", "") or name.startswith("lm_head"):
        return "NVFP4"
    return "F8_E4M3" if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")) else "BF16"


_QWEN = {"vocab_size": 248320, "hidden_size": 2048, "num_key_value_heads": 2, "max_position_embeddings": 262144}
QWEN_2B = Shape(
    "Qwen3.5-2B",
    _QWEN
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 24, "num_attention_heads": 8, "intermediate_size": 6144}
    | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
)
QWEN_9B = Shape("Qwen3.5-9B", {"model_type": "qwen3_5_text", "max_position_embeddings": 262144})
QWEN_35B = Shape(
    "Qwen3.6-35B-A3B-NVFP4",
    _QWEN | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "num_attention_heads": 16},
    _mixed_nvfp4,
)


def miniature(shape: Shape) -> Shape:
    """With the same kinds of layer and formats."""
    heads = {"num_attention_heads": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "hidden_size": 128, "intermediate_size": 128}
    experts = {"num_local_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    rest = {"vocab_size": 512, "num_hidden_layers": 4, "shared_expert_intermediate_size": 64}
    return replace(shape, name=f"{shape.name} in miniature").having(**heads, **sizes, **experts, **rest)


class _Invented(Module):
    """Has whichever tensor a family asks for, and none of those that it only looks for."""

    def __init__(self, name: str, format_of: Callable[[str], str], made: dict[str, Weight]) -> None:
        super().__init__({}, name)
        self._format_of, self._made = format_of, made

    def __truediv__(self, part: str | int) -> Module:
        return _Invented(self._path(str(part)), self._format_of, self._made)

    def weight(self, part: str, *shape: int) -> Weight:
        name = self._path(part)
        self._made[name] = self._invent(name, shape)
        return self._made[name]

    def _invent(self, name: str, shape: tuple[int, ...]) -> Weight:
        seed = zlib.crc32(name.encode())
        if len(shape) != 2:
            mean, spread = next((each for end, each in _VECTORS.items() if name.endswith(end)), (0, 0.1))
            return Weight.from_floats(name, np.random.default_rng(seed).normal(mean, spread, shape))
        format, (rows, columns) = self._format_of(name), shape

        def read(start: int, stop: int) -> Bytes:
            return _pattern(format, columns)[(np.arange(start, stop) + seed) % _PATTERN_ROWS]

        if format == "BF16":
            return Weight(name, FORMATS[format], shape, read)
        return Weight(name, FORMATS[format], shape, read, np.broadcast_to(np.float32(columns**-0.5), rows))


@cache
def _pattern(format: str, columns: int) -> Bytes:
    """Quantised rows have unit variance, and their scale apart."""
    random = np.random.default_rng(columns)
    if format == "F8_E4M3":
        sign, magnitude = (random.integers(*span, (_PATTERN_ROWS, columns), np.uint8) for span in ((0, 2), (40, 64)))
        return np.asarray(sign << 7 | magnitude, np.uint8)
    values = random.standard_normal((_PATTERN_ROWS, columns), np.float32)
    if format == "BF16":
        return ((values * np.float32(columns**-0.5)).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return quantized(Weight.from_floats("pattern", values), FORMATS[format]).read(0, _PATTERN_ROWS)
