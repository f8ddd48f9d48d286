"""GGUF tensors under Hugging Face's names and in its row order."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.architectures import Architecture
from stoker.checkpoint.gguf.config import ROPE_DIVISORS
from stoker.checkpoint.weight import Weight

_LAYER = re.compile(r"(?<=^blk\.)[0-9]+")


def translate_weights(
    file: File, architecture: Architecture, config: Mapping[str, Any], stored: Mapping[str, Weight]
) -> dict[str, Weight]:
    """A tensor that the table lacks keeps its name, for the model to refuse."""
    table = {
        tensor.gguf_name + suffix: (tensor.name + suffix, tensor.rotary_heads)
        for tensor in architecture.tensors
        for suffix in (("",) if tensor.gguf_name.endswith(".weight") else (".weight", ".bias"))
    }
    weights = {}
    for name, weight in stored.items():
        if name == ROPE_DIVISORS:
            continue
        layer = _LAYER.search(name)
        if known := table.get(_LAYER.sub("{}", name)):
            pattern, rotary_heads = known
            name = pattern.format(layer[0] if layer else "")
            if rotary_heads:
                weight = _separate_rotary_halves(file, weight, config[rotary_heads], config["head_dim"])
        if name in weights:
            raise file.error(f"two tensors stand for {name}")
        weights[name] = replace(weight, name=name)
    return weights


def _separate_rotary_halves(file: File, weight: Weight, heads: int, head_dim: int) -> Weight:
    """llama.cpp rotates neighbouring rows of a head; Hugging Face pairs its first half with its second."""
    if len(weight.shape) > 2 or weight.shape[0] != heads * head_dim or head_dim % 2:
        raise file.error(f"tensor {weight.name} has shape {list(weight.shape)}, unfit for {heads} heads of {head_dim}")
    order = np.arange(heads * head_dim, dtype=np.int32).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
    if len(weight.shape) == 1:
        return Weight.from_floats(weight.name, weight.floats()[order])
    return weight.take_rows(order)
