"""What a family's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models.module import Module
from stoker.models.settings import Settings


@dataclass(frozen=True)
class Family:
    """`defaults` are those of transformers' config class, which a saved config may leave out.

    `keys` are its other settings, beside those that every decoder has. Of the `fixed` ones, stoker runs one value.
    `aliases` maps the names that its configs may have for a setting to the usual one. `renames` does so for tensors,
    by patterns. `corrections` gives the settings that its published configs have wrong.
    """

    build: Callable[[Ops, Settings, Module], Program]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()
    causal: bool = True
    aliases: Mapping[str, str] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    corrections: Callable[[Settings], dict[str, Any]] = lambda _: {}


def shape(vocabulary: int, width: int, layers: int, heads: int, kv_heads: int | None, context: int) -> dict[str, Any]:
    """With no `kv_heads`, there are as many as `heads`."""
    settings = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }
    return {name: value for name, value in settings.items() if value}
